"""What the reward cares about: its curve against each of its main inputs."""

from dataclasses import dataclass

import numpy as np

from lease_envs.data.features import Features
from lease_envs.data.transitions import Transitions
from lease_envs.learning.rewards.reward import Reward

POINTS = 25
ROWS = 200


@dataclass(frozen=True)
class Curve:
    """The change in the reward when one input is set to each of `values` in logged steps."""

    values: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    """The standard deviation over the reward's members."""
    choices: bool
    """Whether `values` number the discrete actions."""


def curve(reward: Reward, data: Transitions, column: int) -> Curve:
    """All other inputs keep their logged values, so one that is merely correlated stays flat."""
    features = reward.features or Features.plain(data.channels)
    inputs = features(data.inputs(data.spread_rows(ROWS)))
    actions = [place for place, feature in enumerate(features.listed) if feature.kind == "action"]
    choices = data.discrete and column in actions
    logged = features(data.inputs(data.spread_rows(10_000)))[:, column]
    if choices:
        values = np.arange(data.actions.shape[1])
    elif len(values := np.unique(logged)) > POINTS:
        values = np.linspace(np.quantile(logged, 0.01), np.quantile(logged, 0.99), POINTS)
    usual = reward.model.members(inputs).mean(axis=1)
    changes = []
    for value in values:
        if choices:
            inputs[:, actions] = values == value
        else:
            inputs[:, column] = value
        changes.append(reward.scale * (reward.model.members(inputs).mean(axis=1) - usual))
    return Curve(values, np.mean(changes, axis=1), np.std(changes, axis=1, ddof=1), choices)
