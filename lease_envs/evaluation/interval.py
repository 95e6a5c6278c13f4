"""The one interval of a policy's gain over the logs, over episodes, models and reward samples.

Each rollout is paired with the logged episode that it starts from.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import ndtri

from lease_envs.base.arrays import chunks, column_range, moments, ridge, squared_distances
from lease_envs.data.transitions import Transitions, spread
from lease_envs.evaluation.measures import standard_error
from lease_envs.evaluation.verdict import Obstacle, interval_sign
from lease_envs.feedback.imagined import ImaginedLabels
from lease_envs.feedback.preferences import Preferences
from lease_envs.rewards.reward import Reward

SAMPLED_STEPS = 2048

TAIL = 0.025
"""The probability that the interval leaves out on each side."""
NORMAL_QUANTILES = ndtri((np.arange(400) + 0.5) / 400)
MAIN_INPUT = 0.5
"""A main input of the reward moves it by at least this share of what the strongest one does."""


def sampling_error(returns: np.ndarray) -> float:
    """Return the standard error of the mean of `returns` [members, episodes].

    It is taken over all episodes, or over the members' means if that is larger.
    """
    return max(standard_error(returns.ravel()), standard_error(returns.mean(axis=1)))


def reward_margin(gains: np.ndarray, quantile: float) -> float:
    """Return the mean gain minus its lower posterior quantile, from each reward sample's gain [M].

    The standard deviation would be too strict, because the samples often agree that there is a
    gain and differ only in its size.
    """
    return float(max(gains.mean() - np.quantile(gains, quantile, method="lower"), 0))


@dataclass(frozen=True, kw_only=True)
class ModelError:
    """How large a difference in return the model's own errors could produce."""

    bias: float = 0.0
    """The absolute error of its predicted return for the logging policy."""
    length_error: float = 0.0
    """The number of steps by which it may mispredict an episode's length."""
    step_values: tuple[float, ...] = (0.0,)
    """The return that one more step adds, under each valuation of an episode's end."""
    termination_risk: float = 0.0
    """The return that a new policy may lose to terminations that the model does not predict."""

    def deviations(self, extra_length: float) -> np.ndarray:
        """Return the standard deviation [valuations] that these errors add to a gain by episodes
        that are this many steps longer. Each bound counts as two standard deviations."""
        doubtful_steps = np.clip(extra_length, -self.length_error, self.length_error)
        return np.hypot(self.bias, doubtful_steps * np.array(self.step_values)) / 2


@dataclass(frozen=True, kw_only=True)
class RewardUncertainty:
    """What the labels leave open: the reward's samples all fit them, and differ elsewhere."""

    reward: Reward
    logged: np.ndarray
    """A sample of logged observations and actions, side by side."""
    labelled: np.ndarray
    """The same for the steps of labelled clips."""
    scalers: tuple[np.ndarray, np.ndarray]
    squared_radius: float
    """99% of logged steps lie this close to a labelled step of another episode."""
    bounds: np.ndarray
    """[2, F]: the labelled range of each main input, on the side that the reward prefers."""

    @classmethod
    def of(
        cls, reward: Reward, data: Transitions, labels: Preferences, imagined: ImaginedLabels
    ) -> Self:
        rows = np.unique([labels.first, labels.second])
        rows = rows[spread(len(rows), SAMPLED_STEPS)]
        usual = data.spread_rows(SAMPLED_STEPS)
        mean, std = moments(reward.model_inputs(data.inputs(usual)))
        steps, points = ((reward.model_inputs(data.inputs(r)) - mean) / std for r in (usual, rows))
        same = data.episode_of_row[usual, None] == data.episode_of_row[rows]
        nearest = np.where(
            same & ~same.all(axis=1)[:, None], np.inf, squared_distances(steps, points)
        )
        checked = imagined.learned_steps(data)
        every = np.unique([labels.first, labels.second])
        parts = [*(data.inputs(every[part]) for part in chunks(len(every))), checked]
        ranges = [column_range(reward.model_inputs(part)) for part in parts if len(part)]
        low, high = column_range(np.vstack(ranges))
        slopes = ridge(steps, reward.of(data.inputs(usual)), 0.1)
        slopes = slopes * (abs(slopes) >= MAIN_INPUT * abs(slopes).max())
        kinds = [feature.kind for feature in reward.features.listed] if reward.features else []
        # No clip could show less than no distance, so there is nothing beyond it.
        slopes[[i for i, kind in enumerate(kinds) if kind in ("distance", "travel")]] = 0
        return cls(
            bounds=np.where([slopes < 0, slopes > 0], [low, high], [[-np.inf], [np.inf]]),
            reward=reward,
            logged=data.inputs(usual),
            labelled=np.vstack([data.inputs(rows), checked[spread(len(checked), SAMPLED_STEPS)]]),
            scalers=(mean, std),
            squared_radius=float(np.quantile(nearest.min(axis=1), 0.99)),
        )

    def _means(self, steps: np.ndarray) -> np.ndarray:
        return (
            self.reward.model.members(self.reward.model_inputs(steps)).mean(axis=1)
            * self.reward.scale
        )

    def gains(self, steps: np.ndarray) -> np.ndarray:
        """Return these steps' mean reward minus that of the logs, under each reward sample [M]."""
        return self._means(steps) - self._means(self.logged)

    def unlabelled_gain(self, steps: np.ndarray) -> float:
        """Return the part of the mean gain that comes from steps unlike any labelled one."""
        mean, std = self.scalers
        own, points = (
            (self.reward.model_inputs(some) - mean) / std for some in (steps, self.labelled)
        )
        unlike = squared_distances(own, points).min(axis=1) > self.squared_radius
        gains = self.reward.of(steps) - self.reward.of(self.logged).mean()
        return float(np.mean(unlike * np.maximum(gains, 0)))

    def goes_beyond(self, extremes: np.ndarray) -> np.ndarray:
        """Return which episodes [N] push a main input further than any labelled clip does.

        No label can say that faster stops being better above the fastest step that was shown.
        """
        return ((extremes[:, 0] < self.bounds[0]) | (extremes[:, 1] > self.bounds[1])).any(axis=1)


@dataclass(frozen=True, kw_only=True)
class GainInterval:
    """A policy's gains over the logged episodes with the same starts, and their uncertainty."""

    gains: np.ndarray
    """[valuations, members, episodes]: each rollout's return minus its logged episode's."""
    starts: np.ndarray
    """[members, episodes]: the logged episode of each rollout. One may occur several times."""
    sample_gains: np.ndarray
    """[S]: the mean gain under each sample of the reward."""
    model_error: ModelError
    extra_length: float
    """The mean episode length, minus that of the logs."""
    unlabelled_gain: float
    """The part of the gain that comes from going beyond the labelled clips."""

    def _over_episodes(self) -> np.ndarray:
        """Return the standard error [valuations], clustered by start where that is wider."""
        _, same, counts = np.unique(self.starts.ravel(), return_inverse=True, return_counts=True)
        by_start = [np.bincount(same, gain.ravel()) / counts for gain in self.gains]
        by_rollout = [gain.ravel() for gain in self.gains]
        return np.max([[*map(standard_error, each)] for each in (by_start, by_rollout)], axis=0)

    def _over_models(self) -> np.ndarray:
        """Return the standard deviation [valuations] of the gain from one model to another.

        The real plant is one more such model, so it does not shrink with their number. What the
        episodes add to the members' spread is taken out, as in an analysis of variance.
        """
        _, members, episodes = self.gains.shape
        gains = self.gains
        if (self.starts == self.starts[0]).all():
            gains = gains - gains.mean(axis=1, keepdims=True)
        between = gains.mean(axis=2).var(axis=1) * members / max(members - 1, 1)
        within = gains.var(axis=2).mean(axis=1) / max(episodes - 1, 1)
        spread = np.sqrt(np.maximum(between - within, 0))
        return np.hypot(spread, self.model_error.deviations(self.extra_length))

    def _ends(self, deviations: np.ndarray, by_reward: np.ndarray) -> np.ndarray:
        """Return the quantiles [2, valuations] of a normal error added to each reward's gain."""
        errors = deviations[:, None, None] * NORMAL_QUANTILES + by_reward[:, None]
        return self.gains.mean(axis=(1, 2)) + np.quantile(errors, [TAIL, 1 - TAIL], axis=(1, 2))

    @cached_property
    def _by_valuation(self) -> np.ndarray:
        deviations = np.hypot(self._over_episodes(), self._over_models())
        return self._ends(deviations, self.sample_gains - self.sample_gains.mean())

    @property
    def ends(self) -> tuple[float, float]:
        """The 95% interval, wide enough for every valuation."""
        return float(self._by_valuation[0].min()), float(self._by_valuation[1].max())

    @property
    def extrapolates(self) -> bool:
        """Whether most of the gain comes from going beyond the labelled clips."""
        return bool(0 < self.gains.mean() < 2 * self.unlabelled_gain)

    @property
    def sign(self) -> int:
        """The interval's sign. A gain by extrapolation has none."""
        return min(interval_sign(*self.ends), 0 if self.extrapolates else 1)

    @property
    def obstacle(self) -> Obstacle | None:
        """What keeps the gain from being shown. The model comes first, as no check can lift it."""
        means = self.gains.mean(axis=(1, 2))
        if len({*map(interval_sign, *self._by_valuation)}) > 1 or means.min() < 0 < means.max():
            return Obstacle.ENDS
        if means.max() <= 0 or self.sign > 0:
            return None
        if self._ends(self._over_models(), np.zeros(1))[0].min() <= 0:
            return Obstacle.MODEL
        if self.extrapolates:
            return Obstacle.UNLABELLED
        is_chance = 2 * self._over_episodes().max() > reward_margin(self.sample_gains, TAIL)
        return Obstacle.SAMPLING if is_chance else Obstacle.REWARD
