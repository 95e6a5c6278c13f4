"""When an episode ends, for data that comes with no rule."""

from dataclasses import dataclass

from lease_envs.models.arrays import Array, forward, relu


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
