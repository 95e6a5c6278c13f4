"""The `bundled` source: episodes recorded on the spot from the policies in `policies/`."""

import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Parallel, delayed

from lease_envs.base.console import progress
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint, home, write_atomically
from lease_envs.data.loading import load_dataset
from lease_envs.data.transitions import Act, Transitions
from lease_envs.tasks.simulation import make_simulator, with_noise
from lease_envs.tasks.table import Task

POLICIES = Path(__file__).parent / "policies"
ACTION_NOISE = 0.1
LONG_RECORDING = 30_000
"""From this many steps on, a second process saves more time than it takes to start."""
_COLUMNS = ("observations", "actions", "next_observations", "rewards", "terminals", "timeouts")


def load_bundled(
    task: Task, load_policy: Callable[[Path], Act], steps_per_policy: int
) -> Transitions:
    """Record the episodes of the task's policies, or read them from the cache.

    `load_policy` gives a function of a batch of float32 observations. The first policy is recorded
    in this process, which shows the progress, and any other in a second process meanwhile.
    """
    if not task.bundled_policies:
        raise LeaseError(f"{task.name} has no bundled data. Use --source d4rl or --dataset.")
    paths = {name: _cache_path(name, steps_per_policy) for name in task.bundled_policies}
    missing = [name for name, path in paths.items() if not path.exists()]

    def record(name: str) -> None:
        policy = load_policy(POLICIES / f"{name}.safetensors")
        arrays = _record(task, policy, name, steps_per_policy, quiet=name != missing[0])
        np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
        paths[name].parent.mkdir(parents=True, exist_ok=True)
        write_atomically(paths[name], content.getvalue())

    if missing:
        processes = len(missing) if steps_per_policy >= LONG_RECORDING else 1
        others = Parallel(processes, return_as="generator")(map(delayed(record), missing[1:]))
        record(missing[0])
        list(others)
    parts = [*map(_read, paths.values())]
    return load_dataset({key: np.concatenate([part[key] for part in parts]) for key in _COLUMNS})


def _cache_path(policy: str, steps: int) -> Path:
    weights = np.fromfile(POLICIES / f"{policy}.safetensors", np.uint8)
    return home() / "recordings" / f"{policy}-{fingerprint(weights, ACTION_NOISE, steps)[:12]}.npz"


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise LeaseError(f"{path} is damaged ({error}). Delete it to record it again.") from error


def _record(task: Task, policy: Act, name: str, steps: int, quiet: bool) -> dict[str, np.ndarray]:
    """Record whole episodes, until there are at least `steps` steps."""
    rng = np.random.default_rng(list(name.encode()))
    act = with_noise(lambda seen: policy(seen.astype(np.float32)[None])[0], ACTION_NOISE, rng)
    rows: list[tuple] = []
    options: dict[str, Any] = {"disable": True} if quiet else {}
    bar = progress(None, f"Recording {task.name}", total=steps, **options)
    with make_simulator(task.name) as env, bar:
        while len(rows) < steps:
            observation, _ = env.reset(seed=int(rng.integers(2**31)))
            terminated = truncated = False
            while not (terminated or truncated):
                action = act(observation)
                successor, reward, terminated, truncated, _ = env.step(action)
                rows.append((observation, action, successor, reward, terminated, truncated))
                observation = successor
            bar.update(min(len(rows), steps) - bar.n)
    columns = zip(_COLUMNS, zip(*rows, strict=True), strict=True)
    return {key: np.array(column, np.float32) for key, column in columns}
