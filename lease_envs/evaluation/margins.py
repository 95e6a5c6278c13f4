"""The interval of a policy's estimated gain over the logs.

Its margins are the sampling error, the model's bias, the model's error in episode length, the
reward's posterior uncertainty, and the gain on steps that are unlike any labelled one.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lease_envs.base.arrays import moments, squared_distances
from lease_envs.data.transitions import Transitions, spread
from lease_envs.evaluation.measures import standard_error
from lease_envs.evaluation.verdict import interval_sign
from lease_envs.feedback.imagined import ImaginedLabels
from lease_envs.feedback.preferences import Preferences
from lease_envs.rewards.reward import Reward

SAMPLED_STEPS = 2048

SAMPLING = "The gain is uncertain: the episodes vary so widely that it may be chance."
MODEL = (
    "The gain is uncertain: the model's own error could account for much of it. A real trial can "
    "settle that."
)
REWARD = (
    "The gain is uncertain: under some rewards that fit your labels, much of it disappears. A "
    "blind check can settle that."
)
UNLABELLED = (
    "The gain is uncertain: much of it comes from steps unlike any labelled clip. A blind check "
    "can settle that."
)
ENDS = "The verdict depends on whether an episode ends in success or in failure. Build with --ends."


def sampling_error(returns: np.ndarray) -> float:
    """Return the standard error of the mean of `returns` [members, episodes].

    It is taken over all episodes, or over the members' means if that is larger.
    """
    return max(standard_error(returns.ravel()), standard_error(returns.mean(axis=1)))


def reward_margin(gains: np.ndarray, quantile: float = 0) -> float:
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

    def margins(self, extra_length: float) -> np.ndarray:
        """Return the margin [valuations] on a gain by episodes that are this many steps longer.

        For the margin on a loss, pass the negated length.
        """
        doubtful_steps = np.clip(extra_length, -self.length_error, self.length_error)
        return self.bias + np.maximum(doubtful_steps * np.array(self.step_values), 0)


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
        return cls(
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


@dataclass(frozen=True, kw_only=True)
class GainInterval:
    """A policy's gains over the logged episodes with the same starts, and their margins."""

    gains: np.ndarray
    """[valuations, members, episodes]: each rollout's return minus its logged episode's."""
    starts: np.ndarray
    """The logged episode of each rollout. An episode may occur several times."""
    model_error: ModelError
    extra_length: float
    """The mean episode length, minus that of the logs."""
    reward_margin: float
    unlabelled_gain: float

    def _sampling_margins(self) -> np.ndarray:
        """Return two standard errors for each valuation, clustered by start where that is wider."""
        _, same, counts = np.unique(self.starts, return_inverse=True, return_counts=True)
        by_start = [np.bincount(same, gain.ravel()) / counts for gain in self.gains]
        return 2 * np.maximum([*map(sampling_error, self.gains)], [*map(standard_error, by_start)])

    def _signs(self) -> set[int]:
        """The reward's margins count only against a gain, since a warning needs less evidence."""
        means = self.gains.mean(axis=(1, 2))
        sampling = self._sampling_margins()
        from_reward = self.reward_margin + self.unlabelled_gain
        lows = means - sampling - self.model_error.margins(self.extra_length) - from_reward
        highs = means + sampling + self.model_error.margins(-self.extra_length)
        return {*map(interval_sign, lows, highs)}

    @property
    def sign(self) -> int:
        """The interval's sign, or 0 unless all valuations agree on it."""
        signs = self._signs()
        return signs.pop() if len(signs) == 1 else 0

    @property
    def largest_margin(self) -> str:
        """A sentence that names the largest margin. Empty if the mean gain is not above 0."""
        if len(self._signs()) > 1:
            return ENDS
        if self.gains.mean() <= 0:
            return ""
        sizes = {
            SAMPLING: self._sampling_margins().max(),
            MODEL: self.model_error.margins(self.extra_length).max(),
            REWARD: self.reward_margin,
            UNLABELLED: self.unlabelled_gain,
        }
        return max(sizes, key=sizes.__getitem__)
