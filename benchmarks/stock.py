"""Other libraries' agents with their default settings, to a real score.

    python -m benchmarks.stock
    python -m benchmarks.stock --sets dmsd --agents PPO --seeds 100
    python -m benchmarks.stock --agents d3rlpy torchrl --sets hopper-medium-expert

Stable-baselines3's train in a build's guided env, and the examples of d3rlpy and TorchRL on its
dataset. The builds are those of `benchmarks.walkers` and `benchmarks.field`.
"""

import runpy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gymnasium
import stable_baselines3
import tyro
from stable_baselines3.common.utils import set_random_seed

import lease_envs
from benchmarks import walkers
from benchmarks.field import job
from benchmarks.field.figures import by_set, each, mean
from benchmarks.field.table import SETS
from benchmarks.records import RESULTS, ROOT, Results, Row
from lease_envs import Build

STEPS = {"PPO": 80_000, "SAC": 10_000, "TD3": 10_000}
EXAMPLES = {"d3rlpy": "d3rlpy's IQL", "torchrl": "TorchRL's IQL"}
MEASURED = (*walkers.MEDIUM, "hopper-medium-expert", "dmsd", "pipe")
EPISODES = 100
"""Where a robot can fall, fewer episodes cannot show a difference of 2 points."""


def policies(build: Build, agent: str, seed: int) -> dict[str, Any]:
    """Train, and return the policy that a user gets, and also the agent without the safeguard."""
    if agent in EXAMPLES:
        set_random_seed(seed)
        with patch.object(sys, "argv", ["example", build.name]):
            return {"score": runpy.run_path(str(ROOT / f"examples/with_{agent}.py"))["policy"]}
    env = gymnasium.make(f"LEASE-{build.name}-v0", guided=True)
    learner = getattr(stable_baselines3, agent)("MlpPolicy", env, seed=seed, device="cpu")
    learner.learn(STEPS[agent])
    return {
        "score": lease_envs.to_policy(build, learner),
        "unguarded": lease_envs.to_policy(build, learner, safeguard=False),
        "guide": build.guide,
    }


def run(name: str, agent: str, seed: int, runs: Path) -> dict[str, Any]:
    score: Callable[[Any], float]
    if walker := walkers.WALKERS.get(name):
        build = walker.build(name, seed)
        logged = walkers.logged_score(build)
        episodes = EPISODES if build.data.terminations.any() else walkers.EPISODES
        score = partial(walkers.real_score, walker.task, seed=seed, episodes=episodes)
    else:
        logs = SETS[name].logs()
        build = job.make_build(name, SETS[name], logs, seed, runs / f"{name}-{seed}")
        logged = SETS[name].logged_score(logs)
        score = partial(SETS[name].real_score, seed=job.scoring_seed(seed))
    scores = {title: score(policy) for title, policy in policies(build, agent, seed).items()}
    return {"agent": agent, "logs": logged, **scores}


def stock() -> Iterator[Row]:
    yield "Set", "Logs", "Guide", *STEPS
    sets = by_set("stock")
    for name in MEASURED:
        if runs := [run for run in sets.get(name, ()) if run["agent"] in STEPS]:
            guides = {run["seed"]: run["guide"] for run in runs}
            cells = (
                ", ".join(
                    f"{r['score']:.1f} ({r['unguarded']:.1f})" for r in runs if r["agent"] == a
                )
                for a in STEPS
            )
            logs = mean([run["logs"] for run in runs])
            yield name, logs, each([*guides.values()]), *(cell or "not run" for cell in cells)


def examples() -> Iterator[Row]:
    yield "Example", "Set", "Logs", "Score, by seed"
    for (name, runs), (agent, title) in product(by_set("stock").items(), EXAMPLES.items()):
        if own := [run for run in runs if run["agent"] == agent]:
            yield title, name, mean([r["logs"] for r in own]), each([r["score"] for r in own])


def main(
    sets: tuple[str, ...] = MEASURED,
    agents: tuple[str, ...] = tuple(STEPS),
    seeds: tuple[int, ...] = walkers.SEEDS,
    runs: Path = Path("runs/field"),
    output: Path = RESULTS,
) -> None:
    results = Results("stock", output)
    for seed, name, agent in product(seeds, sets, agents):
        if (key := f"{name}/{seed}/{agent}") not in results:
            results.add(key, **run(name, agent, seed, runs))


if __name__ == "__main__":
    tyro.cli(main)
