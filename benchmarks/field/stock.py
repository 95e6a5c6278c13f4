"""Stable-baselines3's PPO, with its default settings, in the guided env of a field build.

python -m benchmarks.field.stock
"""

from itertools import product
from pathlib import Path

import gymnasium
import numpy as np
import tyro
from stable_baselines3 import PPO

import lease_envs
from benchmarks.field import job
from benchmarks.field.table import SETS
from benchmarks.records import RESULTS, Results


def trained(build: lease_envs.Build, steps: int, seed: int) -> lease_envs.Remembering:
    env = gymnasium.make(f"LEASE-{build.name}-v0", guided=True)
    agent = PPO("MlpPolicy", env, seed=seed, device="cpu").learn(steps)

    def act(observations: np.ndarray) -> np.ndarray:
        return build.guide(observations, agent.predict(observations, deterministic=True)[0])

    return lease_envs.Remembering(act, build.channels)


def main(
    sets: tuple[str, ...] = ("dmsd", "pipe"),
    seeds: tuple[int, ...] = (21, 22, 23),
    steps: int = 80_000,
    runs: Path = Path("runs/field"),
    output: Path = RESULTS,
) -> None:
    results = Results("field-stock", output)
    for seed, name in product(seeds, sets):
        if (key := f"{name}/{seed}/{steps}") not in results:
            chosen = SETS[name]
            logs = chosen.logs()
            build = job.make_build(name, chosen, logs, seed, runs / f"{name}-{seed}-stock")
            results.add(
                key,
                logs=chosen.logged_score(logs),
                guide=chosen.real_score(build.guide, job.scoring_seed(seed)),
                score=chosen.real_score(trained(build, steps, seed), job.scoring_seed(seed)),
            )


if __name__ == "__main__":
    tyro.cli(main)
