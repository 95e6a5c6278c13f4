"""What `improve` scores on the walkers, with every default.

    python -m benchmarks.walkers
    python -m benchmarks.walkers --sets hopper-medium --seeds 100 --minutes 60

Every build has 100 scripted labels, 15% of them wrong. The simulator runs only after the choice.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tyro

import lease_envs
from benchmarks.field import job
from benchmarks.field.figures import SCORE_COLUMNS, by_set, score_cells
from benchmarks.field.sets import Arrays, Controller, record
from benchmarks.records import RESULTS, SHARED, Results, Row
from lease_envs import TASKS, Build

SEEDS = (51, 52, 53)
EPISODES = 20
POLICY_EPISODES = {"hopper": 450, "halfcheetah": 200}
"""About 200,000 steps of each."""
MEDIUM = ("hopper-medium", "walker2d-medium", "halfcheetah-medium")
MEASURED = (*MEDIUM, "hopper-d4rl-policy", "halfcheetah-d4rl-policy")


def d4rl_policy(robot: str) -> Arrays:
    """Logs of the policy behind D4RL's medium file, with its own action noise."""
    with h5py.File(SHARED / f"d4rl-slices/{robot}_medium-v2.hdf5") as file:
        stored = file["metadata/policy"]
        layers = {k: (v["weight"][()].T, v["bias"][()]) for k, v in stored.items() if "fc" in k}

    def act(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
        for name in ("fc0", "fc1"):
            x = np.maximum(x @ layers[name][0] + layers[name][1], 0)
        mean, log_std = (x @ layers[k][0] + layers[k][1] for k in ("last_fc", "last_fc_log_std"))
        return np.tanh(rng.normal(mean, np.exp(log_std.clip(-20, 2))))

    def controller(rng: np.random.Generator) -> Controller:
        return partial(act, rng)

    return record(lease_envs.make_simulator(f"{robot}-medium"), controller, POLICY_EPISODES[robot])


def real_score(task: str, policy: Any, seed: int, episodes: int = EPISODES) -> float:
    envs = [lease_envs.make_simulator(task) for _ in range(episodes)]
    returns = lease_envs.episode_returns(policy, envs, job.scoring_seed(seed))
    return TASKS[task].robot.score(float(returns.mean()))


def logged_score(build: Build) -> float:
    assert build.task and build.true_rewards is not None
    mean_return = build.true_rewards.sum(dtype=float) / len(build.data.episode_lengths)
    return build.task.robot.score(mean_return)


@dataclass(frozen=True)
class Walker:
    task: str
    logs: Callable[[], Arrays] | None = None
    """None for the task's bundled data."""

    def build(self, name: str, seed: int) -> Build:
        """A build that exists is reused."""
        logs = self.logs() if self.logs else None
        title = f"bench-{name}-{seed}"
        return lease_envs.build(title, logs, task=self.task, seed=seed, mistake_rate=0.15)


WALKERS = {name: Walker(name) for name, task in TASKS.items() if task.bundled_policies} | {
    f"{robot}-d4rl-policy": Walker(f"{robot}-medium", partial(d4rl_policy, robot))
    for robot in POLICY_EPISODES
}


def run(name: str, seed: int, folder: Path, minutes: float) -> dict[str, Any]:
    walker = WALKERS[name]
    build = walker.build(name, seed)
    outcome = job.outcome(
        build, folder, lambda policy: {"score": real_score(walker.task, policy, seed)}, minutes
    )
    return {"logs": logged_score(build), **outcome}


def walkers() -> Iterator[Row]:
    yield "Set", *SCORE_COLUMNS
    sets = by_set("walkers")
    for name, title in product(WALKERS, sorted(sets)):
        if title.partition(" ")[0] == name:
            yield title, *score_cells(sets[title])


def main(
    sets: tuple[str, ...] = MEASURED,
    seeds: tuple[int, ...] = SEEDS,
    minutes: float = job.MINUTES,
    runs: Path = Path("runs/walkers"),
    output: Path = RESULTS,
) -> None:
    results = Results("walkers", output)
    for seed, name in product(seeds, sets):
        title = name if minutes == job.MINUTES else f"{name} in {minutes:g} minutes"
        if (key := f"{title}/{seed}") not in results:
            results.add(key, **run(name, seed, runs / f"{title}-{seed}", minutes))


if __name__ == "__main__":
    tyro.cli(main)
