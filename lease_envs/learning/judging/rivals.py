"""How much of a policy's gain the labels leave in doubt."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lease_envs.base.arrays import moments, squared_distances
from lease_envs.data.transitions import Transitions, spread
from lease_envs.feedback.imagined import ImaginedLabels
from lease_envs.feedback.pairs import Preferences
from lease_envs.learning.rewards.reward import Reward

POINTS = 2048


@dataclass(frozen=True, kw_only=True)
class Rivals:
    """The reward's members are rivals: each explains the labels, and they differ elsewhere."""

    reward: Reward
    logged: np.ndarray
    """Some logged steps, with their past."""
    labelled: np.ndarray
    """Some steps of labelled clips."""
    scalers: tuple[np.ndarray, np.ndarray]
    squared_radius: float
    """99% of logged steps lie this close to a labelled one of another episode."""

    @classmethod
    def of(
        cls, reward: Reward, data: Transitions, labels: Preferences, imagined: ImaginedLabels
    ) -> Self:
        rows = np.unique([labels.first, labels.second])
        rows = rows[spread(len(rows), POINTS)]
        usual = data.spread_rows(POINTS)
        mean, std = moments(reward.seen(data.inputs(usual)))
        steps, points = ((reward.seen(data.inputs(r)) - mean) / std for r in (usual, rows))
        same = data.episode_of_row[usual, None] == data.episode_of_row[rows]
        nearest = np.where(
            same & ~same.all(axis=1)[:, None], np.inf, squared_distances(steps, points)
        )
        checked = imagined.learned_steps(data)
        return cls(
            reward=reward,
            logged=data.inputs(usual),
            labelled=np.vstack([data.inputs(rows), checked[spread(len(checked), POINTS)]]),
            scalers=(mean, std),
            squared_radius=float(np.quantile(nearest.min(axis=1), 0.99)),
        )

    def _means(self, steps: np.ndarray) -> np.ndarray:
        return self.reward.model.members(self.reward.seen(steps)).mean(axis=1) * self.reward.scale

    def gains(self, steps: np.ndarray) -> np.ndarray:
        """[members]: the mean reward of these steps, less the logs', under each rival."""
        return self._means(steps) - self._means(self.logged)

    def unlabelled_gain(self, steps: np.ndarray) -> float:
        """The part of the mean gain that comes from steps unlike any labelled one."""
        mean, std = self.scalers
        own, points = ((self.reward.seen(some) - mean) / std for some in (steps, self.labelled))
        unlike = squared_distances(own, points).min(axis=1) > self.squared_radius
        gains = self.reward.of(steps) - self.reward.of(self.logged).mean()
        return float(np.mean(unlike * np.maximum(gains, 0)))
