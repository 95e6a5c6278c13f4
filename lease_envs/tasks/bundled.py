"""The `bundled` source: episodes recorded on the spot from the policies in `policies/`."""

import io
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from lease_envs.base.console import progress
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint, home, write_atomically
from lease_envs.data.loading import load_dataset
from lease_envs.data.transitions import Act, Transitions
from lease_envs.tasks.simulation import make_simulator, with_noise
from lease_envs.tasks.table import Task

POLICIES = Path(__file__).parent / "policies"
ACTION_NOISE = 0.1
_COLUMNS = ("observations", "actions", "next_observations", "rewards", "terminals", "timeouts")


def load_bundled(
    task: Task, load_policy: Callable[[Path], Act], steps_per_policy: int
) -> Transitions:
    """Record the episodes of the task's policies, one policy after the other. Recordings are
    cached."""
    if not task.bundled_policies:
        raise LeaseError(f"{task.name} has no bundled data. Use --source d4rl or --dataset.")
    parts = [
        _recording(task, load_policy, name, steps_per_policy) for name in task.bundled_policies
    ]
    return load_dataset({key: np.concatenate([part[key] for part in parts]) for key in _COLUMNS})


def _recording(
    task: Task, load_policy: Callable[[Path], Act], policy: str, steps: int
) -> dict[str, np.ndarray]:
    weights = POLICIES / f"{policy}.safetensors"
    key = fingerprint(np.fromfile(weights, np.uint8), ACTION_NOISE, steps)
    path = home() / "recordings" / f"{policy}-{key[:12]}.npz"
    if not path.exists():
        content = io.BytesIO()
        np.savez(content, allow_pickle=False, **_record(task, load_policy(weights), policy, steps))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content.getvalue())
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise LeaseError(f"{path} is damaged ({error}). Delete it to record it again.") from error


def _record(task: Task, policy: Act, name: str, steps: int) -> dict[str, np.ndarray]:
    """Record whole episodes, until there are at least `steps` steps."""
    rng = np.random.default_rng(list(name.encode()))
    act = with_noise(policy, ACTION_NOISE, rng)
    rows: list[tuple] = []
    bar = progress(None, f"Recording {name}", total=steps)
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
