"""Which runs make up each experiment."""

import csv
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from benchmarks.generated_pairs import MEASURED, SIZES

Cell = tuple[str, str, str]
"""A task, an agent and a variant."""

EVIDENCE_TASKS = ("hopper-medium-expert", "halfcheetah-medium-expert")
EVIDENCE = {
    "lease": "The paper's LEASE",
    "fewer": "... without generated pairs (FEWER)",
    "lease-weighted": "... with episode weighting",
    "default": "Our default",
    "true-reward": "Control: true reward",
    "random-reward": "Control: random reward",
}
"""The variants that it compares, with their titles in the docs."""

LAPTOP = {
    "cloning": "Cloning",
    "fewer": "FEWER",
    "lease": "LEASE",
    "default": "Our default",
    "true-reward": "True reward",
    "random-reward": "Random reward",
}
"""The columns of the paper's Table V at a laptop's size, with our controls."""
LAPTOP_BUILD = {"dynamics_steps": 800, "cloning_steps": 500, **SIZES["small"]}
LAPTOP_AGENT = {"hidden_units": 128, "steps": 4000}


def laptop_cells() -> Iterator[Cell]:
    return product(MEASURED, ["cql", "iql"], LAPTOP)


def published() -> list[dict[str, str]]:
    """The means in Tables III to IX of the paper (arXiv 2412.21001), measured on D4RL."""
    with Path(__file__).with_name("published.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def paper_cells() -> Iterator[Cell]:
    return ((row["task"], row["agent"], row["variant"]) for row in published())


def evidence_cells() -> Iterator[Cell]:
    return product(EVIDENCE_TASKS, ["iql"], EVIDENCE)
