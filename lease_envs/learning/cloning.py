"""The small behaviour-cloned policy that drives a build's rollouts."""

from dataclasses import dataclass

import numpy as np
import torch

from lease_envs.base.arrays import Array, forward, moments, new_layers, relu
from lease_envs.data.transitions import Act, Transitions
from lease_envs.learning.training import minimise, to_numpy, to_tensors


@dataclass(frozen=True, eq=False)
class _Network:
    weights: list[Array]
    biases: list[Array]

    def __call__(self, x: Array) -> Array:
        return forward(x, self.weights, self.biases, relu)[0]


def clone_behaviour(data: Transitions, steps: int, rng: np.random.Generator) -> Act:
    """A policy that samples around the cloned action, as widely as the logged actions scatter."""
    rows = data.spread_rows(200_000)
    mean, std = moments(data.observations[rows])
    action_mean, action_std = moments(data.actions[rows])
    inputs = torch.from_numpy((data.observations[rows] - mean) / std)
    targets = torch.from_numpy((data.actions[rows] - action_mean) / action_std)
    network = to_tensors(_Network(*new_layers(1, [len(mean), 128, 128, len(action_mean)], rng)))

    def loss() -> torch.Tensor:
        batch = rng.integers(len(rows), size=256)
        return (network(inputs[batch]) - targets[batch]).square().mean()

    minimise(loss, network, steps, 3e-3, "Rollout policy", decay=True)
    cloned = to_numpy(network)
    scatter = (cloned(inputs.numpy()[::10]) - targets.numpy()[::10]).std(axis=0)

    def act(observations: np.ndarray) -> np.ndarray:
        actions = cloned((observations - mean) / std)
        return action_mean + action_std * rng.normal(actions, scatter)

    return act
