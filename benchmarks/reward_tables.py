"""The reward benchmark's tables, from the result files."""

from collections.abc import Iterator

import numpy as np

from benchmarks.records import Row, read_entries
from benchmarks.rewards import SEEDS, TAUGHT, Case

TEACHERS = {"exact": "exact", "wrong": "15% wrong", "speed": "target speed", "crowd": "real crowd"}


def cell(task: str, teacher: str, model: str) -> str:
    """Accuracy with its deviation over seeds, then the correlation with the teacher's reward."""
    entries = read_entries("rewards")
    runs = [entries[Case(task, teacher, model, seed).key] for seed in SEEDS]
    accuracy = [run["accuracy"] for run in runs]
    correlation = np.mean([run["correlation"] for run in runs])
    return f"{np.mean(accuracy):.3f} ± {np.std(accuracy, ddof=1):.3f} / {correlation:.2f}"


def targets() -> Iterator[Row]:
    yield "Data", "Teacher", "Paper's network", "Default"
    for task, teacher in TAUGHT:
        yield task, TEACHERS[teacher], cell(task, teacher, "paper"), cell(task, teacher, "bayesian")
