"""Performance in the user's own units: set point error, actuator travel, violations and
successes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lease_envs.base.text import aligned, with_unit
from lease_envs.data.channels import Channels
from lease_envs.data.features import Feature, Features
from lease_envs.data.limits import excesses, soft_limits

if TYPE_CHECKING:  # Showing a measure needs no torch.
    from lease_envs.evaluation.rollouts import Episodes
MAX_SHOWN_TRAVELS = 4


class Measure(NamedTuple):
    """A mean over episodes, with its standard error."""

    kind: str
    """`error`, `travel`, `broken` or `success`."""
    value: float
    error: float
    """The standard error over episodes."""
    unit: str = ""

    @property
    def _is_share(self) -> bool:
        return self.kind in ("broken", "success")

    @property
    def amount(self) -> str:
        return f"{self.value:.1%}" if self._is_share else with_unit(f"{self.value:.3g}", self.unit)

    def __str__(self) -> str:
        if self._is_share:
            return f"{self.value:.1%} ± {2 * self.error:.1%}"
        return with_unit(f"{self.value:.3g} ± {2 * self.error:.2g}", self.unit)


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else 0.0


def measures(channels: Channels, episodes: "Episodes", has_goal: bool) -> dict[str, Measure]:
    """Compute every measure that the channels allow, by title."""

    def measure(kind: str, values: np.ndarray, steps: np.ndarray, unit: str = "") -> Measure:
        means = (values * steps).sum(axis=1) / np.maximum(steps.sum(axis=1), 1)
        return Measure(kind, float(means.mean()), standard_error(means), unit)

    found = {}
    readings = episodes.observations.reshape(-1, len(channels.readings))
    for pair in channels.loops:
        distance = Features(channels, (Feature("distance", *pair),))
        errors = distance(readings).reshape(episodes.steps.shape)
        unit = channels.readings[pair[0]].unit
        found[f"Mean {distance.names[0]}"] = measure("error", errors, episodes.steps, unit)
    travel = abs(np.diff(episodes.actions, axis=1))
    for column, action in enumerate(() if channels.discrete else channels.actions):
        found[f"Travel of {action.name} a step"] = measure(
            "travel", travel[..., column], episodes.steps[:, 1:], action.unit
        )
    for place, limit in enumerate(soft_limits(channels)):
        broken = excesses(channels, readings)[:, place].reshape(episodes.steps.shape) > 0
        title = f"Steps that break {limit}"
        found[title] = measure("broken", broken, episodes.steps)
    if has_goal:
        successes = episodes.succeeded
        found["Episodes that succeed"] = Measure(
            "success", float(successes.mean()), standard_error(successes)
        )
    return found


def measure_table(measures: Mapping[str, Mapping[str, Measure]]) -> list[str]:
    """Return the lines of a table, with a row for each policy."""
    if not (titles := shown_titles(next(iter(measures.values())))):
        return []
    rows = [(name, *(str(own[title]) for title in titles)) for name, own in measures.items()]
    return [*aligned([("POLICY", *titles), *rows]), ""]


def shown_titles(measures: Mapping[str, Measure]) -> list[str]:
    """List the measures to show. Travel is left out if there are too many actuators for a table."""
    kinds = {title: measure.kind for title, measure in measures.items()}
    few = [*kinds.values()].count("travel") <= MAX_SHOWN_TRAVELS
    return [title for title, kind in kinds.items() if few or kind != "travel"]
