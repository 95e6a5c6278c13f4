"""An experiment's tables, from its result files, and its cost."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.experiments.jobs import AGENTS, Job
from benchmarks.experiments.suites import published
from benchmarks.records import Row, read_entries

Figures = dict[tuple[str, ...], list[float]]
"""By task, agent, variant and figure: a value for each seed that has finished."""


def gather(jobs: Sequence[Job], output: Path) -> Figures:
    found: Figures = defaultdict(list)
    for job in jobs:
        if (path := output / f"{job.name}.json").exists():
            for figure, value in json.loads(path.read_bytes())["figures"].items():
                found[job.task, job.agent, job.variant, figure] += [] if value is None else [value]
    return found


def _spread(values: list[float]) -> str:
    if not values:
        return "not run"
    deviation = f" ± {statistics.stdev(values):.2g}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.4g}{deviation} (n={len(values)})"


def results(jobs: Sequence[Job], figures: Figures) -> Iterator[Row]:
    """Final scores, never the best checkpoint's, with their deviation over seeds."""
    yield "Task", "Data", "Agent", "Variant", "Score", "Held-out accuracy", "Model error"
    for task, data, *rest in dict.fromkeys((j.task, j.data, j.agent, j.variant) for j in jobs):
        cells = (
            _spread(figures[task, *rest, name]) for name in ("score", "accuracy", "model_error")
        )
        yield task, data, *rest, *cells


def beside_the_paper(jobs: Sequence[Job], figures: Figures) -> Iterator[Row]:
    ours = "Ours" if all(job.data == "d4rl" for job in jobs) else "Ours, on other data"
    yield "Table", "Task", "Agent", "Variant", "Figure", "Paper, on D4RL", ours
    cells = {(job.task, job.agent, job.variant) for job in jobs}
    for row in published():
        if (cell := (row["task"], row["agent"], row["variant"])) in cells:
            yield *row.values(), _spread(figures[*cell, row["figure"]])


def cost(jobs: Sequence[Job]) -> Iterator[Row]:
    """From the speed benchmark's rates, which are for the paper's sizes."""
    yield "The paper's full protocol", "Runs", "Estimated hours of updates on these two cores"
    for agent, module in AGENTS.items():
        own = [job for job in jobs if job.agent == agent]
        steps = sum(
            job.agent_settings.get("steps", module.PRESETS[job.preset].steps) for job in own
        )
        rate = read_entries("speed-cpu")[agent]["tuned"]["per_second"]
        yield agent.upper(), str(len(own)), f"{steps / rate / 3600:,.0f}"
