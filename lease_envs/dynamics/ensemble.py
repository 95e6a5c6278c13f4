"""The transition model: an ensemble of Gaussians over the measured channels' change."""

from dataclasses import asdict, dataclass, replace
from typing import NamedTuple, NotRequired, Self

import numpy as np
from typing_extensions import TypedDict

from lease_envs.base.arrays import Array, forward, namespace, silu, softplus
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint
from lease_envs.data.transitions import Transitions
from lease_envs.settings import DynamicsSettings

MIN_LOG_VARIANCE = -10.0
MAX_LOG_VARIANCE = 0.5
"""Soft bounds, in units of the standardised change of state."""


HELD_OUT_SHARE = 0.1


def bounded(log_variance: Array) -> Array:
    held = MAX_LOG_VARIANCE - softplus(MAX_LOG_VARIANCE - log_variance)
    return MIN_LOG_VARIANCE + softplus(held - MIN_LOG_VARIANCE)


@dataclass(frozen=True, eq=False)
class Dynamics:
    weights: list[Array]
    biases: list[Array]
    input_mean: Array
    input_std: Array
    change_mean: Array
    change_std: Array
    low: Array
    """[P]. Predicted channels are held between `low` and `high`, well outside the data's range."""
    high: Array
    noise_scale: Array | None = None
    """[1]: the calibrated share of the predicted deviation that a step's noise has."""
    skip: Array | None = None
    """[M, inputs, P]: a linear path beside the network, which a plant's lags mostly need."""

    @property
    def size(self) -> int:
        return len(self.weights[0])

    def subset(self, members: np.ndarray | int) -> Self:
        """Some members. A single index drops the member axis, which only NumPy arrays allow."""
        return replace(
            self,
            weights=[weight[members] for weight in self.weights],
            biases=[bias[members] for bias in self.biases],
            skip=None if self.skip is None else self.skip[members],
        )

    def gaussian(self, inputs: Array) -> tuple[Array, Array]:
        """Features [N, F] or [M, N, F] to the mean and log-variance [M, N, P] of the
        standardised change."""
        mean, unbounded = self.outputs(inputs)
        return mean, bounded(unbounded)

    def outputs(self, inputs: Array) -> tuple[Array, Array]:
        """As `gaussian`, with the log-variance not yet `bounded`."""
        z = (inputs - self.input_mean) / self.input_std
        x = forward(z, self.weights, self.biases, silu)
        width = len(self.low)
        mean = x[..., :width] if self.skip is None else x[..., :width] + z @ self.skip
        return mean, x[..., width:]

    def raw(self, change: Array) -> Array:
        """A standardised change in the channels' own units."""
        return self.change_mean + self.change_std * change

    def disagreement(self, mean: Array) -> Array:
        """[N]: how far the members' means lie apart, which grows away from the data."""
        return (((mean - mean.mean(0)) ** 2).mean(0).mean(-1) + 1e-20) ** 0.5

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


class Fitted(NamedTuple):
    dynamics: Dynamics
    record: DynamicsRecord
    evaluation_ensemble: Dynamics | None = None
    """Members from another seed and split, which were trained in the same pass for the judge."""


def dynamics_key(data: Transitions, settings: DynamicsSettings) -> str:
    episodes = len(data.episode_ends)
    return fingerprint(data.fingerprint, data.channels.behaviour(), episodes, asdict(settings))


def held_out_episodes(data: Transitions, rng: np.random.Generator) -> np.ndarray:
    """Those of `split_rows` that have no training row."""
    train, held_out = split_rows(data, rng)
    return np.setdiff1d(data.episode_of_row[held_out], data.episode_of_row[train])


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
