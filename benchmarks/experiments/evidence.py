"""The docs' table of the evidence suite, from its result files."""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.experiments.__main__ import Args, plan
from benchmarks.experiments.suites import EVIDENCE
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
