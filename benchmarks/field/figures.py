"""The field benchmark's tables in the docs."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from benchmarks.field.sets import CHANGES
from benchmarks.field.table import HELD_OUT, ORDINARY, SOUND, SPOILED
from benchmarks.records import Row, read_entries
from lease_agents.improve.selection import CLONE

Runs = list[dict[str, Any]]
PUBLISHED = {"dmsd": "78.7", "rocket": "79.7", "safety-cheetah": "71.2"}
"""The best of NeoRL-2's methods, which have the true reward. The rocket's has more data."""
SCORE_COLUMNS = ("Logs", "Weighted clone", "`improve`", "By seed", "Kept")
TITLES = {
    "dmsd": "NeoRL-2's two masses (DMSD)",
    "safety-cheetah": "NeoRL-2's SafetyHalfCheetah",
    "rocket": "NeoRL-2's RocketRecovery",
    "pipe": "A pipe with dead time",
    "heaters": "TCLab's heaters (minus the error, °C)",
    "pusht": "PushT, from people (coverage)",
}


ORDINARY_TITLES = {
    "exchanger-tested": "A heat exchanger at one set point, after a plant test (error, °C)",
    "exchanger-seldom": "... whose set point seldom moves, with no test",
    "cstr": "PC-Gym's reactor (squared error)",
    "sticky-valve": "A sticking valve (error)",
}


def by_set(results: str) -> dict[str, Runs]:
    runs = defaultdict(list)
    for key, run in sorted(read_entries(results).items()):
        name, seed, *_ = key.split("/")
        runs[name].append(run | {"seed": seed})
    return runs


def _figure(value: float) -> str:
    return f"{value:.{2 if abs(value) < 10 else 1}f}"


def mean(values: list[float]) -> str:
    return _figure(fmean(values))


def each(values: list[float]) -> str:
    return ", ".join(map(_figure, values)) or "not run"


def _kept(runs: Runs) -> list[float]:
    return [run["candidates"][run["chosen"]]["score"] for run in runs]


def score_cells(runs: Runs) -> Row:
    return (
        mean([run["logs"] for run in runs]),
        mean([run["candidates"][CLONE]["score"] for run in runs]),
        f"**{mean(_kept(runs))}**",
        each(_kept(runs)),
        ", ".join(dict.fromkeys(run["chosen"].removeprefix("weighted ") for run in runs)),
    )


def field_headline() -> Iterator[Row]:
    yield "Logs", "Their score", "Best published, with the true reward", "Ours, from 100 labels"
    sets = by_set("field")
    for name, title in TITLES.items():
        if runs := sets.get(name):
            logs = mean([run["logs"] for run in runs])
            yield title, logs, PUBLISHED.get(name, ""), f"**{mean(_kept(runs))}**"


def _costs(scores: list[float]) -> str:
    return ", ".join(f"{-score:#.3g}".rstrip(".") for score in scores)


def _mean_cost(scores: list[float]) -> str:
    return _costs([fmean(scores)])


def _ordinary_runs() -> Iterator[tuple[str, Runs]]:
    sets = by_set("field")
    for name in ORDINARY:
        if name in sets:
            yield f"{name} (held out)" if name in HELD_OUT else name, sets[name]


def _real(runs: Runs, candidate: str) -> str:
    scores = [
        run["candidates"][candidate]["score"] for run in runs if candidate in run["candidates"]
    ]
    return _mean_cost(scores) if scores else ""


def ordinary() -> Iterator[Row]:
    yield (
        "Set",
        "Present controller",
        "Best PID",
        "Our `pid`",
        "`improve`",
        "By seed",
        "Kept",
        "`deploy` writes it",
    )
    for title, runs in _ordinary_runs():
        yield (
            title,
            _mean_cost([run["logs"] for run in runs]),
            _mean_cost([run["pid"] for run in runs]),
            _real(runs, "pid"),
            f"**{_mean_cost(_kept(runs))}**",
            _costs(_kept(runs)),
            ", ".join(dict.fromkeys(run["chosen"].removeprefix("weighted ") for run in runs)),
            f"{sum(run['deployable'] for run in runs)} of {len(runs)}",
        )


def ordinary_headline() -> Iterator[Row]:
    yield "Logs of ordinary operation", "Present controller", "Best PID", "Ours, from 100 labels"
    sets = by_set("field")
    for name, title in ORDINARY_TITLES.items():
        if runs := sets.get(name):
            costs = (_mean_cost([run[key] for run in runs]) for key in ("logs", "pid"))
            yield title, *costs, f"**{_mean_cost(_kept(runs))}**"


def changed_plants() -> Iterator[Row]:
    yield "Set", "Controller", *(change.capitalize() for change in CHANGES)
    controllers = {"logs": "Present", "pid": "Best PID", "kept": "**`improve`**"}
    for title, runs in _ordinary_runs():
        for key, name in controllers.items() if "changed" in runs[0] else ():
            scores = ([run["changed"][change][key] for run in runs] for change in CHANGES)
            yield title, name, *map(_mean_cost, scores)


def field() -> Iterator[Row]:
    yield "Set", *SCORE_COLUMNS, "Pair accuracy"
    sets = by_set("field")
    for name in (*SOUND, *SPOILED):
        if runs := sets.get(name):
            yield name, *score_cells(runs), f"{fmean(run['accuracy'] for run in runs):.2f}"
