"""The paper's reward model: an ensemble of networks with outputs in (-1, 1)."""

from dataclasses import dataclass

from lease_envs.models.arrays import Array, forward, namespace, relu


@dataclass(frozen=True, eq=False)
class NetworkModel:
    weights: list[Array]
    biases: list[Array]
    input_mean: Array
    input_std: Array

    def members(self, inputs: Array) -> Array:
        """Raw observations and actions [N, O + A] to each member's reward [M, N]."""
        x = forward((inputs - self.input_mean) / self.input_std, self.weights, self.biases, relu)
        return namespace(x).tanh(x[..., 0])

    def mean(self, inputs: Array) -> Array:
        return self.members(inputs).mean(0)
