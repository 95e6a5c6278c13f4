"""The reward benchmark's tables, from the result files."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from benchmarks.records import Row, read_entries
from benchmarks.rewards import ADROIT, LOCOMOTION, Case

TEACHERS = {"exact": "exact", "wrong": "15% wrong", "speed": "target speed", "crowd": "real crowd"}


def values(
    figure: str, task: str, teacher: str, model: str, seeds: int = 5, **more: Any
) -> list[float]:
    """One for each seed that was run."""
    entries = read_entries(f"rewards-{model}")
    keys = (Case(task, teacher, model, seed=seed, **more).key for seed in range(seeds))
    return [entries[key][figure] for key in keys if key in entries]


def cell(*case: Any, **more: Any) -> str:
    """Accuracy with its deviation over seeds, then log loss, then correlation."""
    accuracy, loss, correlation = (
        values(f, *case, **more) for f in ("accuracy", "log_loss", "correlation")
    )
    if not accuracy:
        return "not run"
    spread = f"{np.mean(accuracy):.3f} ± {np.std(accuracy, ddof=1):.3f}"
    return f"{spread} / {np.mean(loss):.2f} / {np.mean(correlation):.2f}"


def targets() -> Iterator[Row]:
    yield "Data", "Teacher", "Paper's network", "Default"
    cases = [(task, teacher) for teacher in ("exact", "wrong", "speed") for task in LOCOMOTION]
    for task, teacher in [*cases, *product(ADROIT, ["exact"]), ("door-human", "crowd")]:
        yield task, TEACHERS[teacher], cell(task, teacher, "paper"), cell(task, teacher, "bayesian")


def headline() -> Iterator[Row]:
    yield "Held-out accuracy from 100 labels", "Paper's network", "Our default"
    for title, tasks, teacher in (
        ("Locomotion, exact scripted labels", LOCOMOTION, "exact"),
        ("Locomotion, 15% of them wrong", LOCOMOTION, "wrong"),
        ("Door, Uni-RLHF's real crowd", ["door-human"], "crowd"),
    ):
        found = (
            [v for t in tasks for v in values("accuracy", t, teacher, m)]
            for m in ("paper", "bayesian")
        )
        yield title, *(f"{np.mean(accuracies):.2f}" for accuracies in found)
