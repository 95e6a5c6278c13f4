"""Performance in the user's own units: set point error, actuator travel, violations and
successes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lease_envs.base.text import aligned, rounded, with_unit
from lease_envs.data.channels import Channels
from lease_envs.data.features import Feature, Features
from lease_envs.data.limits import excesses, soft_limits

if TYPE_CHECKING:  # Showing a measure needs no torch.
    from lease_envs.evaluation.rollouts import Episodes


class Measure(NamedTuple):
    """A mean over episodes with its standard error, or the largest move in any of them."""

    kind: str
    """`error`, `travel`, `move`, `broken`, `success` or `length`."""
    value: float
    error: float
    """The standard error over episodes."""
    unit: str = ""

    @property
    def _is_share(self) -> bool:
        return self.kind in ("broken", "success")

    @property
    def amount(self) -> str:
        return f"{self.value:.1%}" if self._is_share else with_unit(rounded(self.value), self.unit)

    def __str__(self) -> str:
        if self.kind == "move":
            return self.amount
        if self._is_share:
            return f"{self.value:.1%} ± {2 * self.error:.1%}"
        return with_unit(f"{rounded(self.value)} ± {rounded(2 * self.error, 2)}", self.unit)


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else 0.0


def measure_titles(channels: Channels) -> list[str]:
    """List the titles of the measures that follow from the channels, in their order."""
    distances = Features(channels, tuple(Feature("distance", *pair) for pair in channels.loops))
    titles = [f"Mean {name}" for name in distances.names]
    for name in () if channels.discrete else channels.action_names:
        titles += [f"Travel of {name} a step", f"Largest move of {name}"]
    return titles + [f"Steps that break {limit}" for limit in soft_limits(channels)]


def measures(channels: Channels, episodes: "Episodes", ending: str = "none") -> dict[str, Measure]:
    """Compute every measure that the channels allow, by title. `ending` is why episodes end."""

    def mean(kind: str, values: np.ndarray, unit: str = "") -> Measure:
        return Measure(kind, float(values.mean()), standard_error(values), unit)

    def by_episode(values: np.ndarray, steps: np.ndarray = episodes.steps) -> np.ndarray:
        return (values.reshape(steps.shape) * steps).sum(axis=1) / np.maximum(steps.sum(axis=1), 1)

    found = []
    readings = episodes.observations.reshape(-1, len(channels.readings))
    for pair in channels.loops:
        errors = Features(channels, (Feature("distance", *pair),))(readings)
        found.append(mean("error", by_episode(errors), channels.readings[pair[0]].unit))
    moved = episodes.steps[:, 1:]
    for column, action in enumerate(() if channels.discrete else channels.actions):
        moves = abs(np.diff(episodes.actions[..., column], axis=1))
        found.append(mean("travel", by_episode(moves, moved), action.unit))
        found.append(Measure("move", float(moves[moved].max(initial=0)), 0.0, action.unit))
    for place in range(len(soft_limits(channels))):
        found.append(mean("broken", by_episode(excesses(channels, readings)[:, place] > 0)))
    titled = dict(zip(measure_titles(channels), found, strict=True))
    if ending in ("success", "both"):
        titled["Episodes that succeed"] = mean("success", episodes.succeeded)
    if ending != "none":
        titled["Episode length"] = mean("length", episodes.lengths, "steps")
    return titled


def measure_table(measures: Mapping[str, Mapping[str, Measure]]) -> list[str]:
    """Return the lines of a table, with a row for each measure and a column for each policy."""
    if not (titles := next(iter(measures.values()))):
        return []
    rows = [(title, *(str(own[title]) for own in measures.values())) for title in titles]
    return [*aligned([("IN YOUR UNITS", *measures), *rows]), ""]
