"""The models rearranged for a single row, where each NumPy call costs more than its arithmetic.

Every constant is folded into the weights beforehand. The results are those of `Dynamics.gaussian`
and `Reward.of`, up to rounding. `benchmarks.speed` measures the gain.
"""

from math import exp

import numpy as np

from lease_envs.dynamics.ensemble import MAX_LOG_VARIANCE, MIN_LOG_VARIANCE, Dynamics
from lease_envs.rewards.reward import BayesianModel, Reward


class FoldedMember:
    """One ensemble member. It maps features [F] to the raw change's mean and deviation [P].

    With h = x / 2, silu(x) is h (1 + tanh h). The bounded variance is exp(MIN) + exp(MAX) x
    sigmoid(x - MAX), which is a tanh too.
    """

    def __init__(self, dynamics: Dynamics, member: int, noise: float | np.ndarray) -> None:
        weights = [weight[member] for weight in dynamics.weights]
        biases = [bias[member, 0] for bias in dynamics.biases]
        weights[0] = weights[0] / dynamics.input_std[:, None]
        std = dynamics.change_std
        self.centre = dynamics.input_mean
        self.width = len(std)
        self.skip = None
        if dynamics.skip is not None:
            self.skip = dynamics.skip[member] / dynamics.input_std[:, None] * std
        hidden = zip(weights[:-1], biases[:-1], strict=True)
        self.hidden = [(weight / 2, bias / 2, np.ones_like(bias)) for weight, bias in hidden]
        scale = np.r_[std, np.full_like(std, 0.5)]
        shift = np.r_[dynamics.change_mean, np.full_like(std, -MAX_LOG_VARIANCE / 2)]
        self.weight = weights[-1] * scale
        if dynamics.intercept is not None:
            shift[: self.width] += dynamics.intercept[member, 0] * std
        self.bias = biases[-1] * scale + shift
        self.dynamics = dynamics
        self.middle = np.full_like(std, 1 + 2 * exp(MIN_LOG_VARIANCE - MAX_LOG_VARIANCE))
        self.spread = np.ravel(noise * std * (exp(MAX_LOG_VARIANCE) / 2) ** 0.5).astype(np.float32)

    def __call__(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = centred = inputs - self.centre
        for weight, bias, ones in self.hidden:
            half = x.dot(weight)
            half += bias
            x = np.tanh(half)
            x += ones
            x *= half
        x = x.dot(self.weight) + self.bias
        mean = x[: self.width] if self.skip is None else x[: self.width] + centred.dot(self.skip)
        if self.dynamics.start_up is not None:
            mean = mean + self.dynamics.while_starting(inputs) * self.dynamics.change_std
        return mean, np.sqrt(np.tanh(x[self.width :]) + self.middle) * self.spread


class FoldedReward:
    """Maps an observation and action [O + A] to the reward [1].

    One matrix product gives the Bayesian model's linear term, each distance from a knot, and each
    Fourier feature's phase.
    """

    def __init__(self, reward: Reward) -> None:
        self.reward = reward
        model = reward.model
        self.model: BayesianModel | None = None
        if reward.caution or reward.keep_widths or not isinstance(model, BayesianModel):
            return
        self.model = model
        size, knots = model.knots.shape
        ends = [size, sum(model.forecast.shape)]
        direct, ahead, curved = np.split(model.mean_weights * reward.scale, ends)
        columns = direct + model.forecast @ ahead, np.eye(size).repeat(knots, 1), model.frequencies
        self.matrix = (np.column_stack(columns) / model.input_std[:, None]).astype(np.float32)
        shifts = model.mean_bias * reward.scale + reward.offset, -model.knots.ravel(), model.phases
        self.shift = np.concatenate(shifts, dtype=np.float32)
        self.first_fourier = 1 + size * knots
        self.weights = np.r_[1, curved][None].astype(np.float32)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        if (model := self.model) is None:
            return self.reward.of(inputs[None])
        held = np.minimum(np.maximum(self.reward.model_inputs(inputs), model.low), model.high)
        terms = (held - model.input_mean).dot(self.matrix) + self.shift
        hinges = terms[1 : self.first_fourier]
        fourier = terms[self.first_fourier :]
        np.abs(hinges, hinges)
        np.cos(fourier, fourier)
        return self.weights.dot(terms)
