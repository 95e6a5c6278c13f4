"""Active queries for a ranking."""

import numpy as np

from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pairs import Preferences
from lease_envs.feedback.pools import Pool
from lease_envs.learning.ranking.scoring import Scorer
from lease_envs.learning.rewards.active import ActiveSampler


class RankingSampler(ActiveSampler):
    """Its reward sees each episode's traits, and the channels of any watched camera."""

    def __init__(self, data: Transitions, pool: Pool, rng: np.random.Generator) -> None:
        self.pool = pool
        self._scorer = Scorer.draw(data, rng)
        self._sums = self._scorer.of_clips(pool.starts, pool.ends)

    def _posterior(self, labels: Preferences, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        return self._scorer.posterior(labels, self._scorer.of_labels(labels), rng)
