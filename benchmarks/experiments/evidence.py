"""The docs' tables of the evidence and the laptop suites, from their result files."""

import statistics
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import stats

from benchmarks.experiments.__main__ import Args, plan
from benchmarks.experiments.suites import EVIDENCE, LAPTOP, published
from benchmarks.experiments.summary import gather
from benchmarks.records import Row

SEEDS = len(Args().seeds)
TASK = "hopper-medium-expert"


def _cell(values: Sequence[float], decimals: int = 1) -> str:
    """The mean and deviation over seeds, once all of them have run."""
    if len(values) < SEEDS:
        return "not run"
    return f"{statistics.mean(values):.{decimals}f} ± {statistics.stdev(values):.{decimals}f}"


def variants() -> Iterator[Row]:
    args = Args("evidence", (TASK,))
    found = gather(plan(args), args.output)
    yield "IQL", "Score", "Pair accuracy"
    for variant, title in EVIDENCE.items():
        score, accuracy = (found[TASK, "iql", variant, name] for name in ("score", "accuracy"))
        yield title, _cell(score), "" if title.startswith("Control") else _cell(accuracy, 3)


def table_five() -> Iterator[Row]:
    """The mean scores of each task and agent whose seeds have all run."""
    args = Args("laptop")
    found = gather(jobs := plan(args), args.output)
    theirs = {
        (row["task"], row["agent"], row["variant"]): row["value"]
        for row in published()
        if row["table"] == "V"
    }
    last_columns = "Default minus true", "The paper's FEWER / LEASE / 2,000 labels"
    yield "Task", "Agent", *LAPTOP.values(), *last_columns
    for task, agent in dict.fromkeys((job.task, job.agent) for job in jobs):
        scores = {v: found[task, "iql" if v == "cloning" else agent, v, "score"] for v in LAPTOP}
        if all(len(own) == SEEDS for own in scores.values()):
            means = (f"{statistics.mean(own):.1f}" for own in scores.values())
            leads = np.subtract(scores["default"], scores["true-reward"])
            lead = f"{leads.mean():+.1f} ± {stats.sem(leads):.1f}"
            paper = " / ".join(theirs[task, agent, v] for v in ("fewer", "lease", "2000-labels"))
            yield task, agent.upper(), *means, lead, paper
