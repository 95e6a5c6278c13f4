"""The reward benchmark's tables and its plot, from the result files."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.records import Row, read_entries
from benchmarks.rewards import ADROIT, CURVE_TASK, LABEL_COUNTS, LOCOMOTION, Case

TEACHERS = {"exact": "exact", "wrong": "15% wrong", "speed": "target speed", "crowd": "real crowd"}
CURVES = {
    "Paper's, random pairs": ("paper", "random"),
    "Default, random pairs": ("bayesian", "random"),
    "Default, active pairs": ("bayesian", "active"),
}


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


def active() -> Iterator[Row]:
    yield "Data", "Paper's network, 100 random pairs", "Default, 25 active pairs"
    for task in LOCOMOTION:
        yield (
            task,
            cell(task, "exact", "paper"),
            cell(task, "exact", "bayesian", queries="active", labels=25),
        )


def curves() -> Iterator[Row]:
    yield "Teacher", "Labels", *CURVES
    for teacher, labels in product(("exact", "wrong"), LABEL_COUNTS):
        cells = (cell(CURVE_TASK, teacher, m, queries=q, labels=labels) for m, q in CURVES.values())
        yield TEACHERS[teacher], f"{labels:,}", *cells


def refinement() -> Iterator[Row]:
    yield "Data and teacher", "Model", "Pretrained", "Refined"
    for task, teacher in ((CURVE_TASK, "exact"), (CURVE_TASK, "wrong"), ("door-human", "crowd")):
        for model, title, seeds in (("paper", "paper's", 3), ("bayesian", "default", 5)):
            cells = (cell(task, teacher, model, seeds, refined=flag) for flag in (False, True))
            yield f"{task}, {TEACHERS[teacher]}", title, *cells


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


def plot(path: Path) -> None:
    figure = Figure((8.4, 3.4), dpi=110, layout="constrained")
    for axes, teacher in zip(figure.subplots(1, 2, sharey=True), ("exact", "wrong"), strict=True):
        for title, (model, queries) in CURVES.items():
            found = {
                n: values("accuracy", CURVE_TASK, teacher, model, queries=queries, labels=n)
                for n in LABEL_COUNTS
            }
            found = {count: accuracies for count, accuracies in found.items() if accuracies}
            spreads = [np.std(accuracies, ddof=1) for accuracies in found.values()]
            axes.errorbar(
                [*found], [*map(np.mean, found.values())], spreads, fmt="o-", capsize=3, label=title
            )
        axes.set(title=f"Scripted teacher: {TEACHERS[teacher]}", xscale="log", xlabel="Labels")
        axes.set_xticks(LABEL_COUNTS, map(str, LABEL_COUNTS))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Held-out accuracy")
    figure.axes[0].legend(frameon=False, loc="lower right")
    figure.savefig(path)
