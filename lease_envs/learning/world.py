"""One step of the learned world, for a batch of arrays or of tensors."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from typing import Self

import numpy as np

from lease_envs.base.arrays import Array, map_arrays, namespace
from lease_envs.learning.dynamics import Dynamics
from lease_envs.learning.rewards.reward import Reward


@dataclass(frozen=True)
class Outcome:
    """N steps. The uncertainties are None unless they were asked for."""

    observations: Array
    rewards: Array
    terminations: Array
    dynamics_uncertainty: Array | None = None
    reward_uncertainty: Array | None = None


@dataclass(frozen=True)
class WorldModel:
    dynamics: Dynamics
    reward: Reward
    terminated: Callable[[Array], Array]
    action_low: Array
    action_high: Array

    def convert(self, convert: Callable[[Array], Array]) -> Self:
        """The same world on other arrays, such as tensors on a GPU."""
        rule = self.terminated
        return type(self)(
            map_arrays(self.dynamics, convert),
            replace(self.reward, model=map_arrays(self.reward.model, convert)),
            map_arrays(rule, convert) if is_dataclass(rule) else rule,
            convert(self.action_low),
            convert(self.action_high),
        )

    def slots(self, rows: int) -> int:
        """The length of the permutation that `predict` needs: `rows`, rounded up to whole shares
        for the elites."""
        return -(-rows // self.dynamics.size) * self.dynamics.size

    def inputs(self, observations: Array, actions: Array) -> Array:
        actions = clip(actions, self.action_low, self.action_high)
        return namespace(actions).concatenate([observations, actions], axis=-1)

    def predict(
        self, inputs: Array, order: Array, uncertain: bool = False
    ) -> tuple[Array, Array, Array | None]:
        """Each row's Gaussian under a random elite, and the dynamics' uncertainty if asked.

        `order` is a random permutation of `slots(N)`. Row i takes slot `order[i]`, and each elite
        owns an equal run of slots, so one stacked pass sends each row through its own elite alone.
        """
        count, elites = len(inputs), self.dynamics.size
        slots, share = order[:count], len(order) // elites
        if uncertain:
            mean, log_variance = self.dynamics.gaussian(inputs)
            own = (slots // share, namespace(slots).ones_like(slots).cumsum(0) - 1)
            return mean[own], log_variance[own], self.dynamics.uncertainty(mean, log_variance)
        dealt = inputs[order.argsort() % count].reshape(elites, share, -1)
        mean, log_variance = self.dynamics.gaussian(dealt)
        own = (slots // share, slots % share)
        return mean[own], log_variance[own], None

    def sample(self, observations: Array, mean: Array, log_variance: Array, noise: Array) -> Array:
        """Raw next observations, not yet bounded, from standard normal `noise` [N, O]."""
        change = mean + namespace(mean).exp(0.5 * log_variance) * noise
        return self.dynamics.advance(observations, change)

    def imagine(self, inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """`predict` and `sample` in one, for NumPy arrays."""
        mean, log_variance, _ = self.predict(inputs, rng.permutation(self.slots(len(inputs))))
        noise = rng.standard_normal(mean.shape, np.float32)
        return self.sample(inputs[:, : mean.shape[1]], mean, log_variance, noise)

    def bound(self, observations: Array) -> Array:
        return clip(observations, self.dynamics.low, self.dynamics.high)

    def outcome(
        self, inputs: Array, successors: Array, uncertainty: Array | None, penalty: float
    ) -> Outcome:
        rewards, successors = self.reward.of(inputs), self.bound(successors)
        if uncertainty is None:
            return Outcome(successors, rewards, self.terminated(successors))
        spread = self.reward.uncertainty(inputs)
        rewards = rewards - penalty * (uncertainty + spread)
        return Outcome(successors, rewards, self.terminated(successors), uncertainty, spread)


def clip(x: Array, low: Array, high: Array) -> Array:
    """Unlike the libraries' own, this also turns NaN into a number (`low`)."""
    xp = namespace(x)
    return xp.fmin(xp.fmax(x, low), high)
