"""The docs' table of the evidence suite, from its result files."""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.experiments.__main__ import Args, plan
from benchmarks.experiments.suites import EVIDENCE, EVIDENCE_TASKS
from benchmarks.experiments.summary import gather
from benchmarks.records import Row

SEEDS = len(Args().seeds)


def _cell(values: Sequence[float], decimals: int = 1) -> str:
    """The mean and deviation over seeds, once all of them have run."""
    if len(values) < SEEDS:
        return "not run"
    return f"{statistics.mean(values):.{decimals}f} ± {statistics.stdev(values):.{decimals}f}"


def variants() -> Iterator[Row]:
    args = Args("evidence")
    found = gather(plan(args), args.output)
    yield "IQL", "Hopper score", "Hopper accuracy", "Halfcheetah score", "Halfcheetah accuracy"
    for variant, title in EVIDENCE.items():
        cells = []
        for task in EVIDENCE_TASKS:
            score, accuracy = (found[task, "iql", variant, name] for name in ("score", "accuracy"))
            cells += [_cell(score), "" if title.startswith("Control") else _cell(accuracy, 3)]
        yield title, *cells
