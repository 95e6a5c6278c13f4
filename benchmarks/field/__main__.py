"""The user's whole job, with defaults, on other people's logs.

    python -m benchmarks.field
    python -m benchmarks.field --sets tank dock --seeds 100

Each run has 100 scripted labels, 15 of them wrong. A simulator runs only after `improve` has
chosen. docs/experiments.md says which sets need what.
"""

from itertools import product
from pathlib import Path

import tyro

from benchmarks.field import job
from benchmarks.field.table import SETS
from benchmarks.records import RESULTS, SEEDS, Results


def main(
    sets: tuple[str, ...] = tuple(SETS),
    seeds: tuple[int, ...] = SEEDS,
    runs: Path = Path("runs/field"),
    output: Path = RESULTS,
) -> None:
    results = Results("field", output)
    for seed, name in product(seeds, sets):
        if (key := f"{name}/{seed}") not in results:
            results.add(key, **job.run(name, SETS[name], seed, runs / f"{name}-{seed}"))


if __name__ == "__main__":
    tyro.cli(main)
