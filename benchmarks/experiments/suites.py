"""Which runs make up each experiment."""

import csv
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from benchmarks.experiments.variants import VARIANTS
from lease_envs.tasks import TASKS

Cell = tuple[str, str, str]
"""A task, an agent and a variant."""


def published() -> list[dict[str, str]]:
    """The means in Tables III to IX of the paper (arXiv 2412.21001), measured on D4RL."""
    with Path(__file__).with_name("published.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def paper_cells() -> Iterator[Cell]:
    return ((row["task"], row["agent"], row["variant"]) for row in published())


def evidence_cells() -> Iterator[Cell]:
    """The comparisons with controls, the most telling first."""
    main = ("hopper-medium-expert", "halfcheetah-medium-expert")
    others = [name for name, task in TASKS.items() if task.bundled_policies and name not in main]
    others += ["pen-expert", "door-expert", "hammer-expert", "door-human"]
    most = [name for name in VARIANTS if not name.startswith(("horizon", "weak"))]
    yield from product(main, ["iql"], most)
    yield from product(others, ["iql"], ["lease", "default", "true-reward"])
    yield from product(main, ["cql"], ["lease", "default"])
