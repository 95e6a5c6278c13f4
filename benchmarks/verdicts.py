"""The verdicts and choices of the field and walker benchmarks, against the real scores."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import correlation, fmean
from typing import Any

import numpy as np

from benchmarks.field.table import ORDINARY, SPOILED
from benchmarks.records import Row, read_entries
from lease_agents.improve.selection import CLONE

BETTER = "better than the logs"
LARGE_GAIN = 10
NORMALISED = ("dmsd", "rocket", "safety-cheetah", "pipe")
"""With the walkers, these score in points. For the others a point is 1% of the logs' score."""


@dataclass(frozen=True)
class Run:
    gains: dict[str, float]
    """Each candidate's real score minus the logs', in points."""
    candidates: dict[str, dict[str, Any]]
    chosen: str

    @classmethod
    def of(cls, entry: dict[str, Any], point: float) -> "Run":
        found = entry["candidates"]
        logs = entry["logs"]
        gains = {name: (candidate["score"] - logs) / point for name, candidate in found.items()}
        return cls(gains, found, entry["chosen"])

    @property
    def rank_correlation(self) -> float:
        estimates = [candidate["estimate"] for candidate in self.candidates.values()]
        ranks = np.argsort(np.argsort([estimates, [*self.gains.values()]]))
        return correlation(*ranks.tolist())


def _groups() -> dict[str, list[Run]]:
    groups = defaultdict(list)
    for key, entry in read_entries("field").items():
        name = key.split("/")[0]
        point = 1 if name.startswith(NORMALISED) else abs(entry["logs"]) / 100
        group = "Ordinary operation" if name in ORDINARY else "Field"
        groups["Spoiled rewards" if name in SPOILED else group].append(Run.of(entry, point))
    groups["Walkers"] = [Run.of(entry, 1) for entry in read_entries("walkers").values()]
    return {
        **dict(sorted(groups.items())),
        "**All**": [r for runs in groups.values() for r in runs],
    }


def _record(runs: list[Run], field: str) -> Row:
    said = [
        (candidate[field] == BETTER, run.gains[name])
        for run in runs
        for name, candidate in run.candidates.items()
        if field in candidate
    ]
    false = [gain <= 0 for better, gain in said if better]
    found = [better for better, gain in said if gain >= LARGE_GAIN]
    return str(len(said)), f"{sum(false)} of {len(false)}", f"{sum(found)} of {len(found)}"


def verdicts() -> Iterator[Row]:
    yield "Runs", "By", "Candidates", '"Better" was false', "Gains of 10 points called better"
    for title, runs in _groups().items():
        for by, field in (("estimate", "verdict"), ("check", "check")):
            if (record := _record(runs, field))[0] != "0":
                yield title, by, *record


def choices() -> Iterator[Row]:
    yield (
        "Runs",
        "Number",
        "Rank correlation",
        "Kept minus the clone, at worst",
        "Best minus the kept, on average",
    )
    for title, runs in _groups().items():
        ranked = [run.rank_correlation for run in runs if len(run.gains) > 2]
        yield (
            title,
            str(len(runs)),
            f"{fmean(ranked):.2f} ({len(ranked)} runs)" if ranked else "",
            f"{min(run.gains[run.chosen] - run.gains[CLONE] for run in runs):.1f}",
            f"{fmean(max(run.gains.values()) - run.gains[run.chosen] for run in runs):.1f}",
        )
