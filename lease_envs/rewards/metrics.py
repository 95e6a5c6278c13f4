"""Measures of a reward: its accuracy on labels, and the importance of each of its inputs."""

import numpy as np
from typing_extensions import TypedDict

from lease_envs.data.features import Features
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.preferences import TIE
from lease_envs.rewards.reward import Reward

LISTED = 10


def accuracy(probabilities: np.ndarray, labels: np.ndarray) -> float | None:
    """Return the share of pairs that are predicted correctly, without ties. None if all are
    ties."""
    decided = labels != TIE
    right = (probabilities > 0.5) == (labels > TIE)
    return float(right[decided].mean()) if decided.any() else None


def log_loss(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Return the cross-entropy in nats, with ties as 0.5 and probabilities clipped at 1e-6."""
    p = np.clip(probabilities, 1e-6, 1 - 1e-6)
    return float(-np.mean(labels * np.log(p) + (1 - labels) * np.log(1 - p)))


def correlation(reward: Reward, data: Transitions, true_rewards: np.ndarray) -> float | None:
    """Return the Pearson correlation with the true rewards over steps, or None if one is
    constant."""
    rows = data.spread_rows(50_000)
    learned = reward(data.observations[rows], data.actions[rows])
    true = true_rewards[rows]
    return float(np.corrcoef(learned, true)[0, 1]) if np.ptp(learned) and np.ptp(true) else None


class InputShare(TypedDict):
    input: str
    column: int
    """The index among the reward's features."""
    share: float


def with_mistakes(probabilities: np.ndarray, mistake_rate: float) -> np.ndarray:
    """Turn the probability that the second clip is better into that of a person saying so."""
    return mistake_rate + (1 - 2 * mistake_rate) * probabilities


def feature_shares(reward: Reward, data: Transitions, rng: np.random.Generator) -> np.ndarray:
    """Return each input's permutation importance for the reward, as a share of the total."""
    inputs = reward.model_inputs(data.inputs(data.spread_rows(2000)))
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
