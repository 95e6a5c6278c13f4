"""Which observations the logs cover."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lease_envs.base.arrays import chunks
from lease_envs.data.transitions import Transitions

POINTS = 1024


@dataclass(frozen=True, eq=False)
class Coverage:
    points: np.ndarray
    """[K, O]: standardised observations from all over the logs."""
    radius: np.ndarray
    """[1]: 99% of logged observations lie this close to a point from another episode."""

    @classmethod
    def of(cls, data: Transitions) -> Self:
        mean, std = data.observation_moments
        rows = [data.spread_rows(count) for count in (POINTS, 4 * POINTS)]
        points, probes = ((data.observations[r] - mean) / std for r in rows)
        own, others = (np.searchsorted(data.episode_ends, r, side="right") for r in rows)
        if len(np.unique(own)) < 3:  # Too few episodes to tell from, so each tenth counts as one.
            own, others = (10 * r // len(data) for r in rows)
        squares = np.where(others[:, None] == own, np.inf, _squared_distances(probes, points))
        radius = np.quantile(np.nan_to_num(squares.min(axis=1), posinf=1), 0.99) ** 0.5
        return cls(points, np.array([max(radius, 0.01)], np.float32))

    def familiarity(self, standardised: np.ndarray) -> np.ndarray:
        """[N, O] to [N]: 1 on a logged observation, 0.5 at the radius, and near 0 far beyond."""
        nearest = np.empty(len(standardised), np.float32)
        for rows in chunks(len(nearest), 4096):
            nearest[rows] = _squared_distances(standardised[rows], self.points).min(axis=1)
        return np.exp2(-nearest / self.radius**2)


def _squared_distances(x: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.maximum((x * x).sum(1)[:, None] - 2 * x @ points.T + (points * points).sum(1), 0)
