"""The field benchmark's tables in the docs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.field.table import SOUND
from benchmarks.records import Row, read_entries

CLONE = "weighted clone"
PUBLISHED = {"dmsd": "78.7", "rocket": "79.7", "safety-cheetah": "71.2"}
"""The best of NeoRL-2's methods, which have the true reward. The rocket's has more data."""


def _by_set(results: str) -> dict[str, list[dict[str, Any]]]:
    runs = defaultdict(list)
    for key, run in sorted(read_entries(results).items()):
        name, seed, *_ = key.split("/")
        runs[name].append(run | {"seed": seed})
    return runs


def _figure(value: float) -> str:
    return f"{value:.{2 if abs(value) < 10 else 1}f}"


def _mean(values: list[float]) -> str:
    return _figure(float(np.mean(values)))


def field() -> Iterator[Row]:
    yield (
        "Set",
        "Logs",
        "Weighted clone",
        "`improve`, by seed",
        "Mean",
        "Best published",
        "Pair accuracy",
    )
    sets = _by_set("field")
    for name, runs in ((name, sets[name]) for name in SOUND if name in sets):
        kept = [run["candidates"][run["chosen"]]["score"] for run in runs]
        yield (
            name,
            _mean([run["logs"]["score"] for run in runs]),
            _mean([run["candidates"][CLONE]["score"] for run in runs]),
            ", ".join(map(_figure, kept)),
            _mean(kept),
            PUBLISHED.get(name, ""),
            f"{np.mean([run['accuracy'] for run in runs]):.3f}",
        )


def field_candidates() -> Iterator[Row]:
    yield "Set", "Seed", "Real score (the judge's verdict); the kept one is bold"
    for name, runs in _by_set("field").items():
        for run in runs:
            cells = []
            for title, found in run["candidates"].items():
                mark = "**" * (title == run["chosen"])
                verdict = found["verdict"].removesuffix(" than the logs")
                cells.append(f"{mark}{title} {_figure(found['score'])}{mark} ({verdict})")
            yield name, run["seed"], "; ".join(cells)


def field_stock() -> Iterator[Row]:
    yield "Set", "Logs", "Guide", "PPO, by seed"
    for name, runs in _by_set("field-stock").items():
        means = (_mean([run[key] for run in runs]) for key in ("logs", "guide"))
        yield name, *means, ", ".join(_figure(run["score"]) for run in runs)


def field_rounds() -> Iterator[Row]:
    yield (
        "Set",
        "Logs",
        "100 on the logs",
        "... and refined",
        "70 on the logs",
        "... and 30 checked",
    )
    arms = ("plain", "refined", "first", "second")
    for name, runs in _by_set("field-rounds").items():
        cells = (", ".join(_figure(run[arm]) for run in runs) for arm in arms)
        yield name, _figure(runs[0]["logs"]), *cells
