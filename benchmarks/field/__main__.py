"""The user's whole job, with defaults, on other people's logs.

    python -m benchmarks.field
    python -m benchmarks.field --sets tank dock --seeds 100 --minutes 2 --workers 1

Each run has 100 scripted labels, 15 of them wrong. A simulator runs only after `improve` has
chosen. docs/experiments.md says which sets need what.
"""

from itertools import product
from pathlib import Path

import tyro

from benchmarks.field import job
from benchmarks.field.table import SETS
from benchmarks.records import RESULTS, Results
from lease_agents import improve


def main(
    sets: tuple[str, ...] = tuple(SETS),
    seeds: tuple[int, ...] = (21, 22, 23),
    minutes: float = improve.Args.minutes,
    workers: int | None = None,
    runs: Path = Path("runs/field"),
    output: Path = RESULTS,
) -> None:
    results = Results("field", output)
    for seed, name in product(seeds, sets):
        key = f"{name}/{seed}/{minutes:g}/{workers}"
        if key not in results:
            args = improve.Args(minutes=minutes, seed=seed, workers=workers, eval_episodes=0)
            results.add(key, **job.run(name, SETS[name], args, runs / key.replace("/", "-")))


if __name__ == "__main__":
    tyro.cli(main)
