"""The user's whole job, with defaults, on logs that the library was not built around.

    python -m benchmarks.field
    python -m benchmarks.field --sets tank dock --seeds 100

Each run has 100 scripted labels, 15 of them wrong. A simulator runs only after `improve` has
chosen. docs/experiments.md says which sets need what.
"""

from itertools import product
from pathlib import Path

import tyro

from benchmarks.field import baselines, job
from benchmarks.field.table import SETS
from benchmarks.records import RESULTS, SEEDS, Results


def main(
    sets: tuple[str, ...] = tuple(SETS),
    seeds: tuple[int, ...] = SEEDS,
    runs: Path = Path("runs/field"),
    output: Path = RESULTS,
) -> None:
    results = Results("field", output)
    tuned = Results("pid", output)
    for seed, name in product(seeds, sets):
        if (key := f"{name}/{seed}") in results:
            continue
        if SETS[name].baselines and tuned.entry(name) is None:
            tuned.add(name, **baselines.tune(SETS[name]))
        folder = runs / f"{name}-{seed}"
        results.add(key, **job.run(name, SETS[name], seed, folder, tuned.entry(name)))


if __name__ == "__main__":
    tyro.cli(main)
