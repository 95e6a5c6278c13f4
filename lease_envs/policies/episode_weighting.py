"""Return-weighted sampling: how often to draw from each logged episode."""

import numpy as np
from numpy.typing import ArrayLike

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.rewards.reward import scale_and_offset

CENTRED = 0.05
"""A reward whose mean is within this many standard deviations of 0 counts as centred."""
MIN_EFFECTIVE_EPISODES = 20
"""The weights leave this many effective episodes, or a third of the data's if that is fewer."""


def effective_episodes(weights: np.ndarray, lengths: np.ndarray) -> float:
    """Compute the effective sample size of a weighting, in episodes.

    Args:
        weights: [E]: the sampling weight of a step in each episode.
        lengths: [E]: the episodes' lengths.

    Returns:
        The number of equally likely episodes that would be as varied.

    Examples:
        >>> effective_episodes(np.array([1, 1, 0]), np.array([50, 50, 50]))
        2.0
    """
    shares = weights * lengths
    return float(shares.sum() ** 2 / np.square(shares).sum())


def cumulative_shares(weights: ArrayLike, lengths: ArrayLike) -> np.ndarray:
    """Turn episodes' weights [E] into their steps' cumulative probabilities [N], which end at 1."""
    weights = np.asarray(weights, np.float64)
    if weights.shape != np.shape(lengths):
        raise LeaseError(
            f"The weights have shape {weights.shape}, and the dataset has {np.size(lengths)} "
            "episodes. Pass one weight for each, such as those of `lease_envs.episode_weights`."
        )
    totals = np.repeat(weights, np.asarray(lengths)).cumsum()
    if not ((weights >= 0).all() and 0 < totals[-1] < np.inf):
        raise LeaseError("The weights must be finite and not negative, and one must be above 0.")
    return totals / totals[-1]


def _beyond_length(means: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Remove the trend with length from mean rewards.

    If every episode covers the same distance, for example, its mean reward falls as one over its
    length.
    """
    trends = np.column_stack([np.ones(len(lengths)), np.log(lengths), lengths.min() / lengths])
    return means - trends @ np.linalg.lstsq(trends, means, rcond=1e-6)[0] + means.mean()


def episode_weights(
    rewards: np.ndarray, data: Transitions, temperature: float = 0.1, transform: str | None = None
) -> np.ndarray:
    """Weight each episode by exp(return / temperature), as Hong et al. (2023) do.

    Returns are scaled to [0, 1]. A truncated episode is credited with the data's mean reward for
    the steps that it lacks, and a terminated one gets nothing for them.

    Args:
        rewards: [N]: each step's reward.
        data: The logs.
        temperature: It is raised as far as needed to leave enough effective episodes.
        transform: The `reward_transform` of the reward's build. A `raw` reward is first made
            positive. Under a `centred` one the reason for terminations is unknown, so episodes are
            compared by their mean reward, without its trend with length.

    Returns:
        [E]: the weights, of which the largest is 1.
    """
    rewards = rewards.astype(np.float64)
    lengths = data.episode_lengths
    if transform == "raw":
        scale, offset = scale_and_offset(rewards, "positive")
        rewards = rewards * scale + offset
    if transform is None and abs(rewards.mean()) < CENTRED * rewards.std():
        transform = "centred"
    ended = data.terminations[data.episode_ends - 1]
    returns = np.add.reduceat(rewards, data.episode_starts)
    least_spread = 0.0
    if transform == "centred":
        least_spread = np.ptp(returns / lengths)  # What is left may be noise, and must stay small.
        returns = _beyond_length(returns / lengths, lengths)
    else:
        returns += ~ended * (lengths.max() - lengths) * rewards.mean()
    if np.quantile(rewards, 0.01) > 0 and not ended.all():
        # Survival is rewarded, so no fall may count for more than the average episode without one.
        ceiling = np.average(returns[~ended], weights=lengths[~ended])
        returns = np.where(ended, np.minimum(returns, ceiling), returns)
    spread = max(np.ptp(returns), least_spread)
    if spread <= 1e-9 * abs(returns).max():
        return np.ones(len(returns))
    scaled = (returns - returns.max()) / spread
    floor = min(MIN_EFFECTIVE_EPISODES, effective_episodes(np.ones(len(lengths)), lengths) / 3)
    while effective_episodes(weights := np.exp(scaled / temperature), lengths) < floor:
        temperature *= 1.05
    return weights
