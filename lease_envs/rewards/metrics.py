"""How well a reward predicts labels, and how far to trust it without a true one."""

import numpy as np
from typing_extensions import TypedDict

from lease_envs.data.features import Features
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.preferences import TIE
from lease_envs.rewards.reward import Reward

LISTED = 10


def accuracy(probabilities: np.ndarray, labels: np.ndarray) -> float | None:
    """The share of decided pairs predicted rightly. Ties are left out; None if all are."""
    decided = labels != TIE
    right = (probabilities > 0.5) == (labels > TIE)
    return float(right[decided].mean()) if decided.any() else None


def log_loss(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Cross-entropy in nats, ties as 0.5, with probabilities kept 1e-6 from certainty."""
    p = np.clip(probabilities, 1e-6, 1 - 1e-6)
    return float(-np.mean(labels * np.log(p) + (1 - labels) * np.log(1 - p)))


def correlation(reward: Reward, data: Transitions, true_rewards: np.ndarray) -> float | None:
    """Pearson's, step by step. None if either reward is constant."""
    rows = data.spread_rows(50_000)
    learned = reward(data.observations[rows], data.actions[rows])
    true = true_rewards[rows]
    return float(np.corrcoef(learned, true)[0, 1]) if np.ptp(learned) and np.ptp(true) else None


class InputShare(TypedDict):
    input: str
    column: int
    """Among the reward's features."""
    share: float


def with_mistakes(probabilities: np.ndarray, mistake_rate: float) -> np.ndarray:
    """From the probability that the second clip is better, that of a person saying so."""
    return mistake_rate + (1 - 2 * mistake_rate) * probabilities


def feature_shares(reward: Reward, data: Transitions, rng: np.random.Generator) -> np.ndarray:
    """How much each of the model's inputs moves the reward when shuffled, as a share of all."""
    inputs = reward.seen(data.inputs(data.spread_rows(2000)))
    rewards = reward.model.mean(inputs)
    order = rng.permutation(len(inputs))
    effects = np.zeros(inputs.shape[1])
    for column in range(inputs.shape[1]):
        shuffled = inputs.copy()
        shuffled[:, column] = inputs[order, column]
        effects[column] = np.mean((reward.model.mean(shuffled) - rewards) ** 2)
    return effects / (effects.sum() or 1)


def main_inputs(reward: Reward, data: Transitions, rng: np.random.Generator) -> list[InputShare]:
    shares = feature_shares(reward, data, rng)
    names = (reward.features or Features.plain(data.channels)).names
    ranked = np.argsort(shares)[::-1][:LISTED].tolist()
    return [{"input": names[i], "column": i, "share": float(shares[i])} for i in ranked]
