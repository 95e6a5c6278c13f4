"""A second round on the hopper: 20 real episodes of the first policy, and `improve` again.

    python -m benchmarks.second_round

The first round is that of `benchmarks.improve`, and is reused if it has been run.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tyro

import lease_envs
from benchmarks.datasets import LOGS
from benchmarks.field.sets import record
from benchmarks.improve import EPISODES, improved_run
from benchmarks.records import RESULTS, Results, Row, read_entries

HOPPER = LOGS["hopper-medium"]
TRIAL_EPISODES = 20


def rounds(seed: int, minutes: float, workers: int | None, runs: Path) -> dict[str, Any]:
    build = HOPPER.build(seed)
    first = lease_envs.load_policy(improved_run(build, minutes, workers, runs)["folder"])
    episodes = record(HOPPER.simulator(), lambda _: first, TRIAL_EPISODES)
    del episodes["rewards"]
    trial = lease_envs.trial(build, episodes)
    copy = build.folder.with_name(f"{build.name}-second")
    if not copy.exists():
        shutil.copytree(build.folder, copy)
    updated = lease_envs.update_build(copy.name, dataset=episodes)
    second = lease_envs.load_policy(improved_run(updated, minutes, workers, runs)["folder"])
    return {
        "logs": HOPPER.logged_score(build),
        "first": HOPPER.real_score(first, EPISODES, 1000 * seed),
        "trial": trial.verdict,
        "second": HOPPER.real_score(second, EPISODES, 1000 * seed),
    }


def second_round() -> Iterator[Row]:
    yield "Seed", "Logs", "First round", "The trial's verdict", "Second round"
    for key, found in read_entries("second-round").items():
        logs, first, second = np.char.mod("%.1f", [found[k] for k in ("logs", "first", "second")])
        yield key.split("/")[0], logs, first, found["trial"], second


def main(
    seeds: tuple[int, ...] = (21, 22, 23),
    minutes: float = 10,
    workers: int | None = None,
    runs: Path = Path("runs/improve"),
    output: Path = RESULTS,
) -> None:
    results = Results("second-round", output)
    for seed in seeds:
        if (key := f"{seed}/{minutes:g}/{workers}") not in results:
            results.add(key, **rounds(seed, minutes, workers, runs))


if __name__ == "__main__":
    tyro.cli(main)
