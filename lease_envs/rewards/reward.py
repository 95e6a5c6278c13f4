"""A learned reward: the two ensemble models, and the affine transform that gives them a scale."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from lease_envs.base.arrays import Array, chunks, forward, namespace, relu, sigmoid
from lease_envs.base.errors import LeaseError
from lease_envs.data.features import Features
from lease_envs.data.limits import excesses, soft_limit_sizes
from lease_envs.data.transitions import Transitions, one_hot
from lease_envs.feedback.preferences import SegmentPairs

KEEP_WIDTH = 0.1
"""How far inside a `--keep` bound its penalty begins, in the reading's standard deviations."""


@dataclass(frozen=True, eq=False)
class BayesianModel:
    """The default reward: M posterior samples of the weights on a fixed basis of features.

    For D inputs, O of them observed, there are F = D + O + K x D + R features: each standardised
    input, a linear forecast of the next observation, each input's distance from K knots, and R
    random Fourier features.
    """

    input_mean: Array
    input_std: Array
    low: Array
    """[D]. Inputs are clipped to the data's range, so a policy gains nothing by leaving it."""
    high: Array
    forecast: Array
    """[D, O]. People judge a step by where it leads as much as by where it starts."""
    knots: Array
    """[D, K]"""
    frequencies: Array
    """[D, R]"""
    phases: Array
    weights: Array
    """[M, F]"""
    biases: Array
    """[M, 1]. They give each member a mean of 0 on the data."""
    mean_weights: Array
    mean_bias: Array
    mistake_rate: Array
    """[1]: the estimated share of answers that are wrong however clear the pair."""
    action_count: Array | None = None
    """[1]: how many of the last inputs are one one-hot action. None for continuous actions."""

    def features(self, inputs: Array) -> Array:
        """Map the inputs [N, D] to the features [N, F]."""
        xp = namespace(inputs)
        z = (xp.minimum(xp.maximum(inputs, self.low), self.high) - self.input_mean) / self.input_std
        hinges = abs(z[:, :, None] - self.knots).reshape(len(z), -1)
        fourier = xp.cos(z @ self.frequencies + self.phases)
        return xp.concatenate([z, z @ self.forecast, hinges, fourier], axis=1)

    def members(self, inputs: Array) -> Array:
        """Map the inputs [N, D] to each member's reward [M, N]."""
        return self.weights @ self.features(inputs).T + self.biases

    def mean(self, inputs: Array) -> Array:
        return self.features(inputs) @ self.mean_weights + self.mean_bias


@dataclass(frozen=True, eq=False)
class NetworkModel:
    """The paper's reward: an ensemble of M MLPs, each with a tanh output."""

    weights: list[Array]
    biases: list[Array]
    input_mean: Array
    input_std: Array
    action_count: Array | None = None

    def members(self, inputs: Array) -> Array:
        """Map the inputs [N, D] to each member's reward [M, N]."""
        x = forward((inputs - self.input_mean) / self.input_std, self.weights, self.biases, relu)
        return namespace(x).tanh(x[..., 0])

    def mean(self, inputs: Array) -> Array:
        return self.members(inputs).mean(0)


RewardModel = NetworkModel | BayesianModel

MODELS: dict[str, type[RewardModel]] = {"paper": NetworkModel, "bayesian": BayesianModel}


@dataclass(frozen=True)
class Reward:
    """A learned reward function: `scale` times the mean of an ensemble, plus `offset`.

    Attributes:
        model: The ensemble: posterior samples of the Bayesian model, or the paper's networks.
        scale: Multiplies the ensemble's mean.
        offset: Is added to that.
        caution: How many of the ensemble's standard deviations are subtracted. See `lowered`.
        features: The model's inputs, or None for the raw observation and action.
        keep_widths: For each `--keep` on readings alone, how far inside its penalty begins.
    """

    model: RewardModel
    scale: float = 1.0
    offset: float = 0.0
    caution: float = 0.0
    features: Features | None = None
    keep_widths: tuple[float, ...] = ()

    def __call__(self, observations: ArrayLike, actions: ArrayLike) -> np.ndarray:
        """Compute the rewards of some steps.

        Args:
            observations: [..., O], in the data's own units. If the reward depends on changes and
                these have no history, their rows are taken as consecutive steps.
            actions: [..., A]. Discrete actions may be indices [...] or [..., 1], or one-hot.

        Returns:
            The rewards [...].

        Raises:
            LeaseError: If the shapes do not fit the logs that the reward was learned from.
        """
        observed = np.atleast_1d(np.asarray(observations, np.float32))
        leading = observed.shape[:-1]
        if self.model.action_count is not None and np.shape(actions) in (leading, (*leading, 1)):
            actions = one_hot(np.reshape(actions, leading), int(self.model.action_count[0]))
        acted = np.atleast_1d(np.asarray(actions, np.float32))
        if acted.shape[:-1] != leading or observed.shape[-1] + acted.shape[-1] not in self._widths:
            raise LeaseError(
                f"The reward got observations {observed.shape} and actions {acted.shape}. Pass "
                f"one row of each for every step, {self._widths[0]} values in all."
            )
        observed = observed.reshape(-1, observed.shape[-1])
        acted = acted.reshape(-1, acted.shape[-1])
        if self.features is not None and observed.shape[1] < self.features.memory.width:
            ages = np.arange(len(observed)) % (leading[-1] if leading else 1)
            observed = self.features.memory.of_runs(observed, acted, ages)
        rewards = np.empty(len(observed), np.float32)
        for rows in chunks(len(rewards), 1024):
            rewards[rows] = self.of(np.hstack([observed[rows], acted[rows]]))
        return rewards.reshape(leading)

    @property
    def _widths(self) -> list[int]:
        """The number of values in a step, without its history and with it."""
        if self.features is None:
            return [len(self.model.input_mean)]
        channels = self.features.channels
        observed = len(channels.readings), self.features.memory.width
        return [width + len(channels.actions) for width in observed]

    def model_inputs(self, steps: Array) -> Array:
        """Map observations and actions side by side [..., O + A] to the model's inputs."""
        return steps if self.features is None else self.features(steps)

    def of(self, steps: Array) -> Array:
        """Compute the rewards [N] of observations and actions side by side, as arrays or
        tensors."""
        if self.caution:
            members = self.model.members(self.model_inputs(steps))
            learned = members.mean(0) - self.caution * _deviation(members)
        else:
            learned = self.model.mean(self.model_inputs(steps))
        rewards = learned * self.scale + self.offset
        return rewards - self._cost_of_limits(steps) if self.keep_widths else rewards

    def _cost_of_limits(self, steps: Array) -> Array:
        """Penalise readings near their bounds: by 0 one width inside, and by the reward's whole
        range at the bound."""
        assert self.features is not None
        beyond = excesses(self.features.channels, steps)
        near = [relu(beyond[:, i] / width + 1) for i, width in enumerate(self.keep_widths)]
        return sum(namespace(steps).log2(1 + part) for part in near)

    def lowered(self, deviations: float) -> Self:
        """Make a pessimistic reward, which is lower for steps that the labels leave uncertain.

        Args:
            deviations: How many posterior standard deviations to subtract.

        Returns:
            The lowered reward.

        Raises:
            LeaseError: If `deviations` is negative or not finite.
        """
        if not 0 <= deviations < np.inf:
            raise LeaseError(f"Cannot lower a reward by {deviations} deviations. Pass 0 or more.")
        return replace(self, caution=self.caution + deviations)

    def uncertainty(self, steps: Array) -> Array:
        """Return the members' sample standard deviation [N], on the reward's scale."""
        return _deviation(self.model.members(self.model_inputs(steps))) * self.scale

    def member_scores(self, labelled: SegmentPairs) -> np.ndarray:
        """Return each member's score [2, M, P] for the first and the second clip of each label."""
        scores = []
        weights = labelled.step_weights
        for part in chunks(len(labelled), max(1, 1024 // labelled.first.shape[1])):
            steps = np.stack([labelled.first[part], labelled.second[part]])
            rewards = self.model.members(self.model_inputs(steps.reshape(-1, steps.shape[-1])))
            rewards = rewards.reshape(-1, *steps.shape[:-1])
            scores.append((rewards * weights[:, part]).sum(-1, dtype=float))
        return np.concatenate(scores, axis=-1).swapaxes(0, 1)

    def member_probabilities(self, labelled: SegmentPairs) -> np.ndarray:
        """Apply Eq. 2: each member's probability [M, Q] that the second segment is the better one.

        There is one column for each of `labelled.comparisons()`.
        """
        first, second = self.member_scores(labelled)
        compared = labelled.comparisons()
        return sigmoid(second[:, compared.second] - first[:, compared.first])

    def probabilities(self, labelled: SegmentPairs) -> np.ndarray:
        """Return the probability [Q] that the second segment is the better one."""
        return self.member_probabilities(labelled).mean(axis=0)

    @property
    def mistake_rate(self) -> float:
        """The share of answers that are wrong however clear the pair. 0 in the paper's model."""
        return self.model.mistake_rate.item() if isinstance(self.model, BayesianModel) else 0.0

    def transformed(self, data: Transitions, transform: str | None) -> Self:
        """Set the scale and the offset, which comparisons of equally long segments leave
        undetermined."""
        rows = data.spread_rows(10_000)
        bare = Reward(self.model, features=self.features)
        scale, offset = scale_and_offset(
            bare(data.observations[rows], data.actions[rows]), transform
        )
        deviations = soft_limit_sizes(data.channels, data.readings[rows])
        widths = tuple((KEEP_WIDTH * deviations).tolist())
        return replace(self, scale=scale, offset=offset, keep_widths=widths)


def _deviation(members: Array) -> Array:
    return (((members - members.mean(0)) ** 2).sum(0) / (len(members) - 1)) ** 0.5


def scale_and_offset(raw: np.ndarray, transform: str | None) -> tuple[float, float]:
    """Return the scale and the offset that `transform` gives a reward with these logged values."""
    if transform == "raw":
        return 1.0, 0.0
    low, high = np.quantile(raw, [0.01, 0.99]).tolist()
    low, high = (low, high) if high > low else (float(raw.min()), float(raw.max()))
    scale = 1 / (high - low) if high > low else 1.0
    if transform == "centred":
        return scale, -scale * float(raw.mean())
    # The margin of 0.5 keeps the sign on rare steps too, such as a robot's first ones.
    return scale, -0.5 - scale * high if transform == "negative" else 0.5 - scale * low
