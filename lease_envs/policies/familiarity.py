"""Familiarity: an out-of-distribution score, from the distance to anonymised logged readings."""

from dataclasses import dataclass, replace
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from lease_envs.base.arrays import Array, chunks, moments, namespace, squared_distances
from lease_envs.data.features import Features
from lease_envs.data.transitions import Transitions

POINTS = 1024
NEIGHBOURS = 8
BLUR = 0.25
"""Each point is moved at random by this share of the radius."""
ALARM = 2.5
_KNOWN: WeakKeyDictionary[Transitions, "Coverage"] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Coverage:
    """Reference points that cover the logged readings. None of them is a logged row."""

    points: np.ndarray
    """[K, F], standardised. Each is the mean of some neighbouring readings, moved at random."""
    radius: np.ndarray
    """[1]: 99% of logged readings lie this close to a point from another episode."""
    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, data: Transitions) -> "Coverage":
        if data not in _KNOWN:  # A run asks at every checkpoint.
            _KNOWN[data] = _cover(data)
        return _KNOWN[data]

    @classmethod
    def for_alarms(cls, data: Transitions) -> "Coverage":
        """Widen a plant's radius, since a false alarm there takes a good controller off line."""
        found = cls.of(data)
        return replace(found, radius=found.radius * ALARM) if data.channels.is_plant else found

    def blurred(self) -> Self:
        offsets = np.random.default_rng(_seed(self.points)).standard_normal(self.points.shape)
        offsets *= BLUR * self.radius / np.linalg.norm(offsets, axis=1, keepdims=True)
        return replace(self, points=self.points + offsets.astype(np.float32))

    def familiarity(self, features: Array) -> Array:
        """Score features [N, F]: near 1 within the logs, 0.5 at the radius, and near 0 far
        beyond."""
        xp = namespace(features)
        if xp is np and len(features) > 4096:
            return np.concatenate(
                [self.familiarity(features[r]) for r in chunks(len(features), 4096)]
            )
        standardised = ((features - self.mean) / self.std).clip(-1e4, 1e4)
        nearest = xp.min(squared_distances(standardised, self.points), axis=1)
        return xp.exp(nearest * (-np.log(2, dtype=np.float32) / self.radius**2))


def _cover(data: Transitions) -> Coverage:
    features = Features.of_readings(data.channels)
    mean, std = moments(features(data.readings[data.spread_rows(1_000_000)]))
    seed_rows, probe_rows, pool_rows = map(data.spread_rows, (POINTS, 4 * POINTS, 16 * POINTS))
    seeds, probes, pool = (
        (features(data.readings[rows]) - mean) / std for rows in (seed_rows, probe_rows, pool_rows)
    )
    count = min(NEIGHBOURS, len(pool))
    points = pool[squared_distances(seeds, pool).argpartition(count - 1)[:, :count]].mean(axis=1)
    own = data.episode_of_row[seed_rows]
    others = data.episode_of_row[probe_rows]
    if len(np.unique(own)) < 3:  # Too few episodes to tell from, so each tenth counts as one.
        own = 10 * seed_rows // len(data)
        others = 10 * probe_rows // len(data)
    squares = np.where(others[:, None] == own, np.inf, squared_distances(probes, points))
    radius = np.quantile(np.nan_to_num(squares.min(axis=1), posinf=1), 0.99) ** 0.5
    return Coverage(points, np.array([max(radius, 0.01)], np.float32), mean, std).blurred()


def _seed(points: np.ndarray) -> list[int]:
    """Derive a seed from values that no file holds, so that the random moves cannot be undone."""
    return points.view(np.uint32).ravel()[:: points.size // 64 + 1].tolist()
