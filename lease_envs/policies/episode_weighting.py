"""How often to draw from each logged episode."""

import numpy as np

from lease_envs.data.transitions import Transitions
from lease_envs.rewards.reward import scale_and_offset

CENTRED = 0.05
"""A reward whose mean is nearer to 0 than this many deviations counts as centred."""
MIN_EPISODES = 20
"""Weights leave this many effective episodes, or a third of the data's if that is fewer."""


def effective_episodes(weights: np.ndarray, lengths: np.ndarray) -> float:
    """How many equally likely episodes would be as varied as drawing steps by these weights."""
    shares = weights * lengths
    return float(shares.sum() ** 2 / np.square(shares).sum())


def _beyond_length(means: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A way that every episode covers gives a mean reward that goes as one over the length."""
    trends = np.column_stack([np.ones(len(lengths)), np.log(lengths), lengths.min() / lengths])
    return means - trends @ np.linalg.lstsq(trends, means, rcond=1e-6)[0] + means.mean()


def episode_weights(
    rewards: np.ndarray, data: Transitions, temperature: float = 0.1, transform: str | None = None
) -> np.ndarray:
    """Each episode's weight, exp(return / temperature), with returns scaled to [0, 1].

    This is the return weighting of Hong et al. (2023). An episode that was cut off is credited
    with the data's mean reward for the steps that it lacks; one that terminated gets nothing for
    them. `transform` is that of the reward's build: a `raw` reward has an arbitrary offset, and is
    first made positive. Under a `centred` one an end has no known reason, so length must not
    count, and episodes go by their mean reward, less its trend with length.
    The temperature is raised as far as the floor on effective episodes needs.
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
        # Staying alive pays, so no fall counts for more than the average episode without one.
        ceiling = np.average(returns[~ended], weights=lengths[~ended])
        returns = np.where(ended, np.minimum(returns, ceiling), returns)
    spread = max(np.ptp(returns), least_spread)
    if spread <= 1e-9 * abs(returns).max():
        return np.ones(len(returns))
    scaled = (returns - returns.max()) / spread
    floor = min(MIN_EPISODES, effective_episodes(np.ones(len(lengths)), lengths) / 3)
    while effective_episodes(weights := np.exp(scaled / temperature), lengths) < floor:
        temperature *= 1.05
    return weights
