"""The transition model, an ensemble of Gaussians, and the learned rule for when episodes end."""

from dataclasses import dataclass, replace
from typing import Literal, NotRequired, Required, Self

import numpy as np
from typing_extensions import TypedDict

from lease_envs.base.arrays import (
    Array,
    forward,
    namespace,
    relu,
    silu,
    softplus,
)
from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions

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
    noise_scale: Array | None = None
    """[1]: the calibrated share of the predicted deviation that a step's noise has."""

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

    def disagreement(self, mean: Array) -> Array:
        """[N]: how far the members' means lie apart, which grows away from the data."""
        return ((mean - mean.mean(0)) ** 2).mean(0).mean(-1) ** 0.5

    def uncertainty(self, mean: Array, log_variance: Array) -> Array:
        """[N]: the standard deviation of the members' mixture, which counts both their
        disagreement and their own noise, as a root mean square over standardised dimensions."""
        variance = (mean - mean.mean(0)) ** 2 + namespace(mean).exp(log_variance)
        return variance.mean(0).mean(-1) ** 0.5


def dynamics_loss(mean: Array, log_variance: Array, target: Array, weighted: bool = False) -> Array:
    """Eq. 4 without its constant: averaged over rows and dimensions, summed over members.

    The plain likelihood gives up on hard values by calling them noise. `weighted` multiplies each
    by its predicted deviation (beta-NLL with beta 0.5; Seitzer et al., 2022).
    """
    losses = 0.5 * ((mean - target) ** 2 * (-log_variance).exp() + log_variance)
    return (losses * (0.5 * log_variance.detach()).exp() if weighted else losses).mean((1, 2)).sum()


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


class DynamicsRecord(TypedDict):
    """Errors are squared and summed over an observation's values, on held-out episodes."""

    steps: int
    held_out_rows: int
    held_out_error: float
    no_change_error: float
    elites: list[int]
    key: str
    """The fingerprint of the data and settings, by which another build can reuse the model."""
    seed: int
    noise_scale: NotRequired[float]


class TerminationRecord(TypedDict, total=False):
    rule: Required[Literal["task", "learned", "none"]]
    ends_found: float
    false_ends_per_step: float


HELD_OUT_SHARE = 0.1


def split_rows(data: Transitions, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Training and held-out rows whose successors are known, from different episodes."""
    known = np.add.reduceat(data.has_next, data.episode_starts, dtype=np.int64)
    usable = np.flatnonzero(known)
    if known.sum() < 2:
        raise LeaseError(
            "The data has fewer than two steps with a known next observation. Log longer "
            "episodes, or add 'next_observations'."
        )
    if len(usable) == 1:  # No episode can be spared, so its last steps are held out.
        rows = np.flatnonzero(data.has_next)
        cut = len(rows) - max(1, round(HELD_OUT_SHARE * len(rows)))
        return rows[:cut], rows[cut:]
    chosen = rng.choice(usable, max(1, round(HELD_OUT_SHARE * len(usable))), replace=False)
    held_out = np.repeat(np.isin(np.arange(len(known)), chosen), data.episode_lengths)
    return np.flatnonzero(~held_out & data.has_next), np.flatnonzero(held_out & data.has_next)
