"""The termination rule of the world model, and what a termination costs."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from typing import Literal, Required, Self

from typing_extensions import TypedDict

from lease_envs.base.arrays import Array, forward, map_arrays, relu
from lease_envs.data.features import Features
from lease_envs.rewards.endings import Reason
from lease_envs.tasks.table import never_ends

WORST_REWARD = 1.5
"""The magnitude of the lowest usual reward under the `negative` transform."""


@dataclass(frozen=True, eq=False)
class Classifier:
    """A small binary classifier over the features of the readings."""

    weights: list[Array]
    biases: list[Array]
    observation_mean: Array
    observation_std: Array

    def logits(self, inputs: Array) -> Array:
        x = (inputs - self.observation_mean) / self.observation_std
        return forward(x, self.weights, self.biases, relu)[0, :, 0]

    def __call__(self, inputs: Array) -> Array:
        return self.logits(inputs) > 0


class TerminationRecord(TypedDict, total=False):
    rule: Required[Literal["task", "learned", "none"]]
    ends_found: float
    false_ends_per_step: float


@dataclass(frozen=True)
class Ends:
    """When an episode terminates, and why."""

    features: Features
    """The rule's inputs, which are derived from the readings without their history."""
    rule: Callable[[Array], Array] = never_ends
    """Maps those features of the next readings to whether the episode terminates."""
    reason: Reason = "none"
    failure: Classifier | None = None
    """Classifies a termination as a failure, if the logs have both failures and successes."""
    longest: int = 0
    """The time limit."""

    def convert(self, convert: Callable[[Array], Array]) -> Self:
        rule = map_arrays(self.rule, convert) if is_dataclass(self.rule) else self.rule
        return replace(self, rule=rule, failure=self.failure and map_arrays(self.failure, convert))

    def _seen(self, observations: Array) -> Array:
        return self.features(observations[..., : len(self.features.channels.readings)])

    def terminated(self, observations: Array) -> Array:
        return self.rule(self._seen(observations))

    def failed(self, observations: Array) -> Array:
        """Return whether these observations would end an episode in a known failure."""
        if self.failure is not None:
            return self.terminated(observations) & self.failure(self._seen(observations))
        return (
            self.terminated(observations) if self.reason == "failure" else never_ends(observations)
        )

    @property
    def failure_cost(self) -> float:
        """The penalty for a failure, where the logs also have successes.

        Every step then has a negative reward, so a failure must cost more than the longest episode
        could. If all terminations are failures, the forgone positive rewards are the penalty.
        """
        return WORST_REWARD * self.longest if self.reason == "both" else 0.0
