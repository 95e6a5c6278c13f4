"""Which runs make up each experiment."""

import csv
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from lease_envs import TASKS

Cell = tuple[str, str, str]
"""A task, an agent and a variant."""

MAIN = ("hopper-medium-expert", "halfcheetah-medium-expert")
LOCOMOTION = tuple(name for name, task in TASKS.items() if task.bundled_policies)
ADROIT = ("pen-expert", "door-expert", "hammer-expert", "door-human")


def published() -> list[dict[str, str]]:
    """The means in Tables III to IX of the paper (arXiv 2412.21001), measured on D4RL."""
    with Path(__file__).with_name("published.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def paper_cells() -> Iterator[Cell]:
    return ((row["task"], row["agent"], row["variant"]) for row in published())


def evidence_cells() -> Iterator[Cell]:
    """The comparisons with controls, the most telling first."""
    first = ["default", "lease", "lease-weighted", "true-reward", "constant-reward"]
    rest = ["default-unweighted", "cloning-weighted", "cloning", "random-reward", "fewer", "fresh"]
    rest += ["surf", "20-labels", "2000-labels"]
    others = [task for task in (*LOCOMOTION, *ADROIT) if task not in MAIN]
    yield from ((task, "iql", variant) for variant in first + rest for task in MAIN)
    yield from product(others, ["iql"], ["lease", "default", "true-reward"])
    yield from product(MAIN, ["cql"], ["lease", "default"])
