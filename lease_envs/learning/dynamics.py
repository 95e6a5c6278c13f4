"""The transition model, an ensemble of Gaussians, and the learned rule for when episodes end."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lease_envs.base.arrays import Array, forward, namespace, relu, silu, softplus

MIN_LOG_VARIANCE, MAX_LOG_VARIANCE = -10.0, 0.5
"""Soft bounds, in units of the standardised change of state."""


@dataclass(frozen=True, eq=False)
class Dynamics:
    weights: list[Array]
    biases: list[Array]
    input_mean: Array
    input_std: Array
    change_mean: Array
    change_std: Array
    low: Array
    """[O]. Predicted states are held between `low` and `high`, well outside the data's range."""
    high: Array

    @property
    def size(self) -> int:
        return len(self.weights[0])

    def subset(self, members: np.ndarray | int) -> Self:
        """Some members. A single index drops the member axis, which only NumPy arrays allow."""
        return replace(
            self,
            weights=[weight[members] for weight in self.weights],
            biases=[bias[members] for bias in self.biases],
        )

    def gaussian(self, inputs: Array) -> tuple[Array, Array]:
        """Raw inputs [N, O + A] or [M, N, O + A] to the mean and log-variance [M, N, O] of the
        standardised change of state."""
        x = forward((inputs - self.input_mean) / self.input_std, self.weights, self.biases, silu)
        width = len(self.low)
        log_variance = MAX_LOG_VARIANCE - softplus(MAX_LOG_VARIANCE - x[..., width:])
        return x[..., :width], MIN_LOG_VARIANCE + softplus(log_variance - MIN_LOG_VARIANCE)

    def advance(self, observations: Array, change: Array) -> Array:
        """Raw next observations, from a standardised change of state."""
        return observations + (self.change_mean + self.change_std * change)

    def uncertainty(self, mean: Array, log_variance: Array) -> Array:
        """[N]: the standard deviation of the members' mixture, which counts both their
        disagreement and their own noise, as a root mean square over standardised dimensions."""
        variance = (mean - mean.mean(0)) ** 2 + namespace(mean).exp(log_variance)
        return variance.mean(0).mean(-1) ** 0.5


def dynamics_loss(mean: Array, log_variance: Array, target: Array) -> Array:
    """Eq. 4 without its constant: averaged over rows and dimensions, summed over members."""
    squared_error = (mean - target) ** 2 * namespace(mean).exp(-log_variance)
    return 0.5 * (squared_error + log_variance).mean((1, 2)).sum()


@dataclass(frozen=True, eq=False)
class Termination:
    weights: list[Array]
    biases: list[Array]
    observation_mean: Array
    observation_std: Array

    def logits(self, observations: Array) -> Array:
        x = (observations - self.observation_mean) / self.observation_std
        return forward(x, self.weights, self.biases, relu)[0, :, 0]

    def __call__(self, observations: Array) -> Array:
        """Raw next observations [N, O] to terminations [N]."""
        return self.logits(observations) > 0
