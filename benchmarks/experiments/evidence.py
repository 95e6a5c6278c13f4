"""The docs' tables of the evidence suite, from its result files."""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.experiments.__main__ import Args, plan
from benchmarks.experiments.suites import ADROIT, LOCOMOTION, MAIN
from benchmarks.experiments.summary import Figures, gather
from benchmarks.records import Row

SEEDS = len(Args().seeds)
TITLES = {
    "lease": "The paper's LEASE",
    "fewer": "... without generated pairs (FEWER)",
    "fresh": "... without selection (FRESH)",
    "surf": "... selecting by confidence only",
    "20-labels": "... with 20 labels",
    "2000-labels": "... with 2,000 labels, unrefined",
    "lease-weighted": "... with episode weighting",
    "default": "Our default",
    "default-unweighted": "... without episode weighting",
    "true-reward": "Control: true reward",
    "constant-reward": "Control: constant reward",
    "random-reward": "Control: random reward",
    "cloning": "Control: cloning",
    "cloning-weighted": "Control: cloning, weighted by our reward",
}


def _figures() -> Figures:
    return gather(plan(args := Args("evidence")), args.output, stale=True)


def _cell(values: Sequence[float], decimals: int = 1) -> str:
    """The mean and deviation over seeds, once all of them have run."""
    if len(values) < SEEDS:
        return "not run"
    return f"{statistics.mean(values):.{decimals}f} ± {statistics.stdev(values):.{decimals}f}"


def variants() -> Iterator[Row]:
    found = _figures()
    yield "IQL", "Hopper score", "Hopper accuracy", "Halfcheetah score", "Halfcheetah accuracy"
    for variant, title in TITLES.items():
        cells = []
        for task in MAIN:
            score, accuracy = (found[task, "iql", variant, name] for name in ("score", "accuracy"))
            cells += [_cell(score), "" if title.startswith("Control") else _cell(accuracy, 3)]
        yield title, *cells


def tasks() -> Iterator[Row]:
    found = _figures()
    compared = ("lease", "default", "true-reward")
    yield "Task", "Agent", "Mean logged episode", "The paper's LEASE", "Our default", "True reward"

    def rows(names: Sequence[str], agent: str) -> Iterator[Row]:
        for task in names:
            logged = "".join(f"{s:.1f}" for s in found[task, agent, "default", "logged_score"][:1])
            scores = (_cell(found[task, agent, variant, "score"]) for variant in compared)
            yield task, agent.upper(), logged, *scores

    def means(variant: str) -> list[float]:
        scores = (found[task, "iql", variant, "score"] for task in LOCOMOTION)
        return [statistics.mean(of_seed) for of_seed in zip(*scores, strict=False)]

    yield from rows(LOCOMOTION, "iql")
    yield "**Mean of the six**", "IQL", "", *(_cell(means(variant)) for variant in compared)
    yield from rows(ADROIT, "iql")
    yield from rows(MAIN, "cql")
