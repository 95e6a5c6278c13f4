"""The ranking's score: the default reward with an episode's traits as further features."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from lease_envs.base.arrays import chunks
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pools import Pool
from lease_envs.feedback.preferences import SECOND, Preferences
from lease_envs.rewards.active_queries import ActiveSampler
from lease_envs.rewards.bayesian import Basis
from lease_envs.rewards.likelihoods import likelihoods
from lease_envs.rewards.posterior import Density, Groups, sample
from lease_envs.rewards.ranking.traits import SUSPECT, Traits
from lease_envs.rewards.relations import with_relations

TRAIT_LEVEL = 1.0
POOLED_LEVEL = 6.0
"""Prior log weights relative to one channel: `TRAIT_LEVEL` for one trait, and this for the sum of
all faults. Someone who marks down one kind of fault probably minds others, of which the labels may
hold no example."""
FAULTS_ARE_BAD = 2
"""The prior belief that faults lower a score is worth this many labels."""
POOLING = np.column_stack([np.eye(len(SUSPECT)), SUSPECT / 3]).astype(np.float32)


@dataclass(frozen=True)
class Scorer:
    """A clip's score is the mean over its steps of F features, times their weights."""

    data: Transitions
    basis: Basis
    traits: Traits

    @classmethod
    def draw(cls, data: Transitions, rng: np.random.Generator) -> Self:
        data = data.with_past(0)
        return cls(data, Basis.draw(data, with_relations(data), rng), Traits.of(data))

    @cached_property
    def groups(self) -> Groups:
        own = self.basis.groups
        crowd = np.log(len(own.sizes) / 20)  # Many channels must not outvote the traits.
        levels = crowd + np.r_[np.full(len(SUSPECT), TRAIT_LEVEL), POOLED_LEVEL]
        return Groups(
            sizes=np.r_[own.sizes, np.ones(len(levels), int)],
            kinds=np.r_[own.kinds, np.full(len(levels), own.kinds.max() + 1)],
            levels=np.r_[own.levels, levels],
        )

    def features(self, rows: np.ndarray) -> np.ndarray:
        """Return the features [n, F] of some rows."""
        basis = self.basis
        own = basis.model.features(basis.inputs(self.data.inputs(rows)))
        own = np.hstack([own, own @ basis.pooled]) / basis.scale
        return np.hstack([own, self.traits.at(rows) @ POOLING], dtype=np.float32)

    def of_clip(self, rows: np.ndarray) -> np.ndarray:
        """Return the mean features [F] of a clip."""
        sums = (self.features(rows[part]).sum(axis=0) for part in chunks(len(rows), 1024))
        return np.sum([*sums], axis=0) / np.float32(len(rows))

    def of_clips(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return np.stack([*map(self.of_clip, map(np.arange, starts, ends))])

    def of_labels(self, labels: Preferences) -> np.ndarray:
        """Return [P, F]: a graded clip's features, or a pair's second clip minus its first."""
        first_lengths, second_lengths = labels.side_lengths
        seconds = zip(labels.second, second_lengths, strict=True)
        features = np.stack([self.of_clip(rows[:length]) for rows, length in seconds])
        for pair in np.flatnonzero(~labels.graded):
            features[pair] -= self.of_clip(labels.first[pair, : first_lengths[pair]])
        return features

    def posterior(
        self, labels: Preferences, features: np.ndarray, rng: np.random.Generator, effort: float = 1
    ) -> tuple[np.ndarray, float]:
        """Sample the weights [S, F] and the rate of mistakes. `features` come from `of_labels`."""
        graded = [
            (found, features[found.members] - features[found.members].mean(axis=0))
            for found in likelihoods(labels)
        ]
        pairs = ~labels.graded
        faultless = -np.eye(1, features.shape[1], features.shape[1] - 1, np.float32)
        density = Density(
            np.vstack([features[pairs], faultless]),
            np.append(labels.labels[pairs], SECOND),
            np.append(np.ones(pairs.sum()), FAULTS_ARE_BAD),
            self.groups,
            graded,
        )
        with threadpool_limits(1, "blas"):
            weights, mistakes = sample(density, rng, effort)
        return weights, float(mistakes.mean())

    def parts(self, weights: np.ndarray, episodes: np.ndarray) -> np.ndarray:
        """Split the scores of `episodes` [E, F] into contributions [E, 2 x traits + 1].

        There is one for each trait's excess and deficit. The last is that of the channels, relative
        to the median episode.
        """
        width = len(self.basis.scale)
        excesses = episodes[:, width : width + len(SUSPECT)]
        channels = episodes[:, :width] @ weights[:width]
        return np.column_stack(
            [excesses * (POOLING @ weights[width:]), channels - np.median(channels)]
        )


class RankingSampler(ActiveSampler):
    """Chooses the episodes to rate, with a reward that sees their traits and any watched camera."""

    def __init__(self, data: Transitions, pool: Pool, rng: np.random.Generator) -> None:
        self.pool = pool
        self._scorer = Scorer.draw(data, rng)
        self._sums = self._scorer.of_clips(pool.starts, pool.ends)

    def _posterior(self, labels: Preferences, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        return self._scorer.posterior(labels, self._scorer.of_labels(labels), rng)
