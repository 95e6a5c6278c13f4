"""How well a reward predicts labels, and how it follows a true reward."""

import numpy as np

from lease_envs.data.transitions import Transitions
from lease_envs.preferences.pairs import TIE
from lease_envs.rewards.reward import Reward


def accuracy(probabilities: np.ndarray, labels: np.ndarray) -> float | None:
    """The share of decided pairs predicted rightly. Ties are left out; None if all are."""
    decided = labels != TIE
    right = (probabilities > 0.5) == (labels > TIE)
    return float(right[decided].mean()) if decided.any() else None


def log_loss(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Cross-entropy in nats, ties as 0.5, with probabilities kept 1e-6 from certainty."""
    p = np.clip(probabilities, 1e-6, 1 - 1e-6)
    return float(-np.mean(labels * np.log(p) + (1 - labels) * np.log(1 - p)))


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """The 95% interval for a share of `count` trials."""
    z2 = 1.96**2 / count
    half = (z2 * share * (1 - share) + z2**2 / 4) ** 0.5
    return (share + z2 / 2 - half) / (1 + z2), (share + z2 / 2 + half) / (1 + z2)


def correlation(reward: Reward, data: Transitions, true_rewards: np.ndarray) -> float | None:
    """Pearson's, step by step. None if either reward is constant."""
    rows = data.spread_rows(50_000)
    learned, true = reward(data.observations[rows], data.actions[rows]), true_rewards[rows]
    return float(np.corrcoef(learned, true)[0, 1]) if np.ptp(learned) and np.ptp(true) else None
