"""Episodes in the user's own units: errors, travel, broken limits and successes."""

from typing import NamedTuple

import numpy as np

from lease_envs.data.channels import Channels
from lease_envs.data.features import Feature, Features
from lease_envs.data.limits import describe_kept, excesses
from lease_envs.learning.judging.episodes import Episodes


class Measure(NamedTuple):
    kind: str
    """`error`, `travel`, `broken` or `success`."""
    value: float
    error: float
    """The standard error over episodes."""

    def __str__(self) -> str:
        if self.kind in ("broken", "success"):
            return f"{self.value:.1%} ± {2 * self.error:.1%}"
        return f"{self.value:.3g} ± {2 * self.error:.2g}"


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else 0.0


def measures(channels: Channels, episodes: Episodes, has_goal: bool) -> dict[str, Measure]:
    """By title."""

    def measure(kind: str, values: np.ndarray, steps: np.ndarray) -> Measure:
        means = (values * steps).sum(axis=1) / np.maximum(steps.sum(axis=1), 1)
        return Measure(kind, float(means.mean()), standard_error(means))

    found = {}
    readings = episodes.observations.reshape(-1, len(channels.readings))
    for pair in channels.setpoints.items():
        distance = Features(channels, (Feature("distance", *pair),))
        errors = distance(readings).reshape(episodes.steps.shape)
        found[f"Mean {distance.names[0]}"] = measure("error", errors, episodes.steps)
    travel = abs(np.diff(episodes.actions, axis=1))
    for column, name in enumerate(() if channels.discrete else channels.action_names):
        found[f"Travel of {name} a step"] = measure(
            "travel", travel[..., column], episodes.steps[:, 1:]
        )
    for place, column in enumerate(channels.kept):
        broken = excesses(channels, readings)[:, place].reshape(episodes.steps.shape) > 0
        title = f"Steps that break {describe_kept(channels.readings[column])}"
        found[title] = measure("broken", broken, episodes.steps)
    if has_goal:
        successes = episodes.succeeded
        found["Episodes that succeed"] = Measure(
            "success", float(successes.mean()), standard_error(successes)
        )
    return found
