"""Stable-baselines3's agents, with their default settings, in a build's guided env.

    python -m benchmarks.stock
    python -m benchmarks.stock --sets dmsd --agents PPO --seeds 100

The builds are those of `benchmarks.walkers` and `benchmarks.field`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import tyro

import lease_envs
from benchmarks import walkers
from benchmarks.field import job
from benchmarks.field.figures import by_set, each, mean
from benchmarks.field.table import SETS
from benchmarks.records import RESULTS, SEEDS, Results, Row
from lease_envs import Build

STEPS = {"PPO": 80_000, "SAC": 10_000}
MEASURED = (*walkers.MEDIUM, "hopper-medium-expert", "dmsd", "pipe")


def trained(build: Build, agent: str, seed: int) -> lease_envs.Remembering:
    env = gymnasium.make(f"LEASE-{build.name}-v0", guided=True)
    learner = getattr(stable_baselines3, agent)("MlpPolicy", env, seed=seed, device="cpu")
    learner.learn(STEPS[agent])

    def act(observations: np.ndarray) -> np.ndarray:
        return build.guide(observations, learner.predict(observations, deterministic=True)[0])

    return lease_envs.Remembering(act, build.channels)


def run(name: str, agent: str, seed: int, runs: Path) -> dict[str, Any]:
    score: Callable[[Any], float]
    if walker := walkers.WALKERS.get(name):
        build = walker.build(name, seed)
        logged = walkers.logged_score(build)
        score = partial(walkers.real_score, walker.task, seed=seed)
    else:
        logs = SETS[name].logs()
        build = job.make_build(name, SETS[name], logs, seed, runs / f"{name}-{seed}")
        logged = SETS[name].logged_score(logs)
        score = partial(SETS[name].real_score, seed=job.scoring_seed(seed))
    policy = trained(build, agent, seed)
    return {"agent": agent, "logs": logged, "guide": score(build.guide), "score": score(policy)}


def stock() -> Iterator[Row]:
    yield "Set", "Logs", "Guide, by seed", *(f"{agent}, by seed" for agent in STEPS)
    sets = by_set("stock")
    for name in MEASURED:
        if runs := sets.get(name):
            guides = {run["seed"]: run["guide"] for run in runs}
            scores = ([run["score"] for run in runs if run["agent"] == agent] for agent in STEPS)
            logs = mean([run["logs"] for run in runs])
            yield name, logs, each([*guides.values()]), *map(each, scores)


def main(
    sets: tuple[str, ...] = MEASURED,
    agents: tuple[str, ...] = tuple(STEPS),
    seeds: tuple[int, ...] = SEEDS,
    runs: Path = Path("runs/field"),
    output: Path = RESULTS,
) -> None:
    results = Results("stock", output)
    for seed, name, agent in product(seeds, sets, agents):
        if (key := f"{name}/{seed}/{agent}") not in results:
            results.add(key, **run(name, agent, seed, runs))


if __name__ == "__main__":
    tyro.cli(main)
