"""A learned reward: a model with members, and the one transform that puts it on a scale."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from lease_envs.base.arrays import Array, chunks, sigmoid
from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions, one_hot
from lease_envs.feedback.pairs import SegmentPairs
from lease_envs.learning.rewards.models import BayesianModel, NetworkModel

RewardModel = NetworkModel | BayesianModel
MODELS: dict[str, type[RewardModel]] = {"paper": NetworkModel, "bayesian": BayesianModel}


@dataclass(frozen=True)
class Reward:
    """`scale` x the mean of the model's members + `offset`."""

    model: RewardModel
    scale: float = 1.0
    offset: float = 0.0
    caution: float = 0.0
    """How many of the members' standard deviations are taken off."""

    def __call__(self, observations: ArrayLike, actions: ArrayLike) -> np.ndarray:
        """Raw observations [..., O] and actions [..., A] to rewards [...].

        Discrete actions may be whole numbers [...] or [..., 1], or one-hot.
        """
        if self.model.action_count is not None:
            steps = np.shape(observations)[:-1]
            if np.shape(actions) in (steps, (*steps, 1)):
                actions = one_hot(
                    np.asarray(actions).reshape(steps), int(self.model.action_count[0])
                )
        parts = [np.atleast_1d(np.asarray(x, np.float32)) for x in (observations, actions)]
        (*leading, width), (*others, action_width) = (part.shape for part in parts)
        if leading != others or width + action_width != len(self.model.input_mean):
            raise LeaseError(
                f"The reward got observations {parts[0].shape} and actions {parts[1].shape}. Pass "
                f"one row of each for every step, {len(self.model.input_mean)} values in all."
            )
        parts = [part.reshape(-1, part.shape[-1]) for part in parts]
        rewards = np.empty(len(parts[0]), np.float32)
        for rows in chunks(len(rewards), 1024):
            rewards[rows] = self.of(np.concatenate([part[rows] for part in parts], axis=1))
        return rewards.reshape(leading)

    def of(self, inputs: Array) -> Array:
        """Observations and actions side by side [N, O + A], as arrays or tensors, to [N]."""
        if not self.caution:
            return self.model.mean(inputs) * self.scale + self.offset
        members = self.model.members(inputs)
        return (members.mean(0) - self.caution * _deviation(members)) * self.scale + self.offset

    def lowered(self, deviations: float) -> Self:
        """This reward less `deviations` times its uncertainty, so that steps which the labels
        leave in doubt pay less."""
        if not 0 <= deviations < np.inf:
            raise LeaseError(f"Cannot lower a reward by {deviations} deviations. Pass 0 or more.")
        return replace(self, caution=self.caution + deviations)

    def uncertainty(self, inputs: Array) -> Array:
        """[N]: the members' standard deviation (n - 1), on the reward's scale."""
        return _deviation(self.model.members(inputs)) * self.scale

    def member_scores(self, labelled: SegmentPairs) -> np.ndarray:
        """[2, M, P]: each member's score for the first and the second clip of each label."""
        scores, weights = [], labelled.step_weights
        for part in chunks(len(labelled), max(1, 1024 // labelled.first.shape[1])):
            steps = np.stack([labelled.first[part], labelled.second[part]])
            rewards = self.model.members(steps.reshape(-1, steps.shape[-1]))
            rewards = rewards.reshape(-1, *steps.shape[:-1])
            scores.append((rewards * weights[:, part]).sum(-1, dtype=float))
        return np.concatenate(scores, axis=-1).swapaxes(0, 1)

    def member_probabilities(self, labelled: SegmentPairs) -> np.ndarray:
        """Eq. 2: each member's probability [M, Q] that the second segment is the better one, for
        each of `labelled.comparisons()`. Those of pairs are the pairs themselves."""
        (first, second), compared = self.member_scores(labelled), labelled.comparisons()
        return sigmoid(second[:, compared.second] - first[:, compared.first])

    def probabilities(self, labelled: SegmentPairs) -> np.ndarray:
        """[Q]: the probability that the second segment is the better one."""
        return self.member_probabilities(labelled).mean(axis=0)

    @property
    def mistake_rate(self) -> float:
        """The share of answers that are wrong however clear the pair. 0 in the paper's model."""
        return self.model.mistake_rate.item() if isinstance(self.model, BayesianModel) else 0.0

    def transformed(self, data: Transitions, transform: str | None) -> Self:
        """Comparisons of equally long segments fix neither scale nor offset, so this does."""
        rows = data.spread_rows(10_000)
        raw = Reward(self.model)(data.observations[rows], data.actions[rows])
        scale, offset = scale_and_offset(raw, transform)
        return replace(self, scale=scale, offset=offset)


def _deviation(members: Array) -> Array:
    return (((members - members.mean(0)) ** 2).sum(0) / (len(members) - 1)) ** 0.5


def scale_and_offset(raw: np.ndarray, transform: str | None) -> tuple[float, float]:
    """What `transform` does to a reward that has these values on the data."""
    if transform == "raw":
        return 1.0, 0.0
    low, high = np.quantile(raw, [0.01, 0.99]).tolist()
    low, high = (low, high) if high > low else (float(raw.min()), float(raw.max()))
    scale = 1 / (high - low) if high > low else 1.0
    # The margin keeps the sign on rare steps too, such as a robot's first ones from standing.
    return scale, -0.5 - scale * high if transform == "negative" else 0.5 - scale * low
