"""The transition model: an ensemble of Gaussians over the change of the measured channels."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import NamedTuple, NotRequired, Self

import numpy as np
from typing_extensions import TypedDict

from lease_envs.base.arrays import Array, clip, forward, namespace, silu, softplus
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint
from lease_envs.data.transitions import Transitions
from lease_envs.settings import DynamicsSettings

MIN_LOG_VARIANCE = -10.0
MAX_LOG_VARIANCE = 0.5
"""Soft bounds on the log-variance of the standardised change."""


HELD_OUT_SHARE = 0.1


def bounded(log_variance: Array) -> Array:
    held = MAX_LOG_VARIANCE - softplus(MAX_LOG_VARIANCE - log_variance)
    return MIN_LOG_VARIANCE + softplus(held - MIN_LOG_VARIANCE)


@dataclass(frozen=True, eq=False)
class Dynamics:
    """M members, which predict the change of the P measured channels: a network plus a line."""

    weights: list[Array]
    biases: list[Array]
    input_mean: Array
    input_std: Array
    change_mean: Array
    change_std: Array
    low: Array
    """[P]. Predictions are clipped to between `low` and `high`, well outside the data's range."""
    high: Array
    noise_scale: Array | None = None
    """[1]: the calibrated factor on the predicted standard deviation."""
    skip: Array | None = None
    """[M, F, P]: the weights of the linear model. It is 0 where a network alone predicts."""
    intercept: Array | None = None
    """[M, 1, P]"""
    start_inputs: Array | None = None
    """[F, 1 + P]: maps the inputs to an episode's age, up to the memory, and first readings."""
    start_up: Array | None = None
    """[K + 1, 1 + P, P]: a constant and weights on those readings, for each age."""
    whole_steps: Array | None = None
    """[3, P]: the step size of a switch or a counter, and its least and its greatest change."""
    replays: Array | None = None
    """[1]: it is there if the logs' residuals are replayed, in place of Gaussian noise."""

    @property
    def size(self) -> int:
        return len(self.weights[0])

    def subset(self, members: np.ndarray | int) -> Self:
        """Return some members. A single index drops the member axis, which only NumPy arrays
        allow."""
        return replace(
            self,
            weights=[weight[members] for weight in self.weights],
            biases=[bias[members] for bias in self.biases],
            skip=None if self.skip is None else self.skip[members],
            intercept=None if self.intercept is None else self.intercept[members],
        )

    def gaussian(self, inputs: Array) -> tuple[Array, Array]:
        """Map features [N, F] or [M, N, F] to the standardised change's mean and log-variance [M,
        N, P]."""
        mean, unbounded = self.outputs(inputs)
        return mean, bounded(unbounded)

    def outputs(self, inputs: Array) -> tuple[Array, Array]:
        """Return what `gaussian` does, before the log-variance is bounded."""
        z = (inputs - self.input_mean) / self.input_std
        seen = z.detach() if self._is_linear and hasattr(z, "detach") else z  # That is faster.
        x = forward(seen, self.weights, self.biases, silu)
        width = len(self.low)
        mean = x[..., :width] if self.skip is None else x[..., :width] + self.linear(inputs)
        return mean, x[..., width:]

    @cached_property
    def _is_linear(self) -> bool:
        return self.replays is not None and not self.weights[-1][..., : len(self.low)].any()

    def linear(self, inputs: Array) -> Array:
        """Return the linear model's part [M, N, P] of the mean."""
        mean = ((inputs - self.input_mean) / self.input_std) @ self.skip
        mean = mean if self.intercept is None else mean + self.intercept
        return mean if self.start_up is None else mean + self.while_starting(inputs)

    def while_starting(self, inputs: Array) -> Array:
        """Return the correction [..., P] for the history that is made up when an episode begins."""
        assert self.start_up is not None
        selected = inputs @ self.start_inputs
        ages = selected[..., 0].round().clip(0, len(self.start_up) - 1)
        weights = self.start_up[ages.astype(int) if namespace(inputs) is np else ages.long()]
        return weights[..., 0, :] + (selected[..., 1:, None] * weights[..., 1:, :]).sum(-2)

    def rounded(self, change: Array) -> Array:
        """Round the raw change of each switch and counter to its steps. Gradients pass through."""
        if self.whole_steps is None:
            return change
        size, least, greatest = self.whole_steps
        whole = clip((change / (size + (size == 0))).round() * size, least, greatest)
        if hasattr(change, "detach"):
            whole = whole.detach() + (change - change.detach())
        return namespace(change).where(size > 0, whole, change)

    def raw(self, change: Array) -> Array:
        """Convert a standardised change to the channels' own units."""
        return self.change_mean + self.change_std * change

    def disagreement(self, mean: Array) -> Array:
        """Return the spread [N] of the members' means: the epistemic uncertainty."""
        return (((mean - mean.mean(0)) ** 2).mean(0).mean(-1) + 1e-20) ** 0.5

    def uncertainty(self, mean: Array, log_variance: Array) -> Array:
        """Return the standard deviation [N] of the members' mixture: epistemic plus aleatoric.

        It is a root mean square over the standardised channels.
        """
        variance = (mean - mean.mean(0)) ** 2 + namespace(mean).exp(log_variance)
        return variance.mean(0).mean(-1) ** 0.5


def dynamics_loss(mean: Array, log_variance: Array, target: Array, weighted: bool = False) -> Array:
    """Compute Eq. 4 without its constant, averaged over rows and channels and summed over members.

    The plain likelihood gives up on hard channels by calling them noise. `weighted` multiplies each
    term by its predicted standard deviation (beta-NLL with beta 0.5; Seitzer et al., 2022).
    """
    losses = 0.5 * ((mean - target) ** 2 * (-log_variance).exp() + log_variance)
    return (losses * (0.5 * log_variance.detach()).exp() if weighted else losses).mean((1, 2)).sum()


class DynamicsRecord(TypedDict):
    """The manifest's record of training. Errors are squared, summed over channels, and held out."""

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
    """The judge's ensemble, from another seed and split, if it was trained in the same pass."""


def dynamics_key(data: Transitions, settings: DynamicsSettings) -> str:
    episodes = len(data.episode_ends)
    return fingerprint(data.fingerprint, data.channels.behaviour(), episodes, asdict(settings))


def held_out_episodes(data: Transitions, rng: np.random.Generator) -> np.ndarray:
    """Return the episodes that `split_rows` holds out whole."""
    train, held_out = split_rows(data, rng)
    return np.setdiff1d(data.episode_of_row[held_out], data.episode_of_row[train])


def split_rows(data: Transitions, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Split the rows that have a next observation into training and held-out rows, by episode."""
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
