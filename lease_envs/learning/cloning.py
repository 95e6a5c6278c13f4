"""Behaviour cloning: a clone of the good episodes, and one that imitates each logged episode."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from lease_envs.base.arrays import Array, forward, moments, new_layers, relu
from lease_envs.data.transitions import Act, Transitions
from lease_envs.learning.devices import CPU, hidden_type
from lease_envs.learning.policy import Policy
from lease_envs.learning.training import minimise, to_numpy, to_tensors, with_hidden_type

ROWS, BATCH, STYLES = 200_000, 256, 2


@dataclass(frozen=True, eq=False)
class Network:
    weights: list[Array]
    biases: list[Array]

    def __call__(self, x: Array) -> Array:
        return forward(x, self.weights, self.biases, relu)[0]


def _standardised(data: Transitions, rows: np.ndarray, device: torch.device) -> list[torch.Tensor]:
    """Observations, and actions in [-1, 1] or one-hot."""
    (mean, std), actions = data.observation_moments, data.actions[rows]
    if not data.discrete:
        actions = (actions - data.action_low) / (data.action_high - data.action_low) * 2 - 1
    return [
        torch.tensor(x, device=device) for x in ((data.observations[rows] - mean) / std, actions)
    ]


def clone_policy(
    data: Transitions,
    rows: np.ndarray,
    steps: int,
    rng: np.random.Generator,
    device: torch.device = CPU,
) -> Policy:
    """A deterministic clone of `rows`. Its `reach` is the deviation of the actions around it."""
    inputs, targets = _standardised(data, rows, device)
    sizes = [inputs.shape[1], 256, 256, targets.shape[1]]
    network, dtype = (
        to_tensors(Network(*new_layers(1, sizes, rng)), device),
        hidden_type("auto", device),
    )

    def loss() -> torch.Tensor:
        batch = rng.integers(len(rows), size=BATCH)
        outputs = with_hidden_type(network, dtype)(inputs[batch])
        if data.discrete:
            return torch.nn.functional.cross_entropy(outputs, targets[batch])
        return (outputs.tanh() - targets[batch]).square().mean()

    minimise(loss, network, steps, 3e-3, "Clone of the good episodes", decay=True)
    with torch.no_grad():
        misses = network(inputs[:20_000]).tanh() - targets[:20_000]
    cloned, reach = to_numpy(network), misses.square().mean(0).sqrt().cpu().numpy()
    layers = [(w[0].T, b[0, 0]) for w, b in zip(cloned.weights, cloned.biases, strict=True)]
    policy = Policy.from_layers(layers, data)
    return replace(policy, reach=np.ones_like(reach) if data.discrete else reach)


@dataclass(frozen=True)
class Imitator:
    """Acts as a given logged episode did, noise included. Logs often mix several controllers, so
    each episode has a small learned vector, its style, as an input of the network."""

    data: Transitions
    network: Network
    styles: np.ndarray

    def __call__(
        self, observations: np.ndarray, episodes: np.ndarray, rng: np.random.Generator | None
    ) -> np.ndarray:
        """Actions [N, A] in the styles of `episodes` [N]. Without `rng`, the likeliest ones."""
        data, (mean, std) = self.data, self.data.observation_moments
        outputs = self.network(np.hstack([(observations - mean) / std, self.styles[episodes]]))
        centre, log_std = np.split(outputs, 2, axis=1)
        if data.discrete:
            choices = (centre + (rng.gumbel(size=centre.shape) if rng else 0)).argmax(axis=1)
            return np.eye(centre.shape[1], dtype=np.float32)[choices]
        if rng is not None:
            centre = centre + np.exp(log_std.clip(-5, 0)) * rng.standard_normal(
                centre.shape, np.float32
            )
        return data.action_low + (centre.clip(-1, 1) + 1) / 2 * (data.action_high - data.action_low)


def fit_imitator(
    data: Transitions, steps: int, rng: np.random.Generator, device: torch.device = CPU
) -> Imitator:
    rows = data.spread_rows(ROWS)
    inputs, targets = _standardised(data, rows, device)
    episodes = torch.tensor(np.searchsorted(data.episode_ends, rows, side="right"), device=device)
    weights, biases = new_layers(1, [inputs.shape[1] + STYLES, 192, 192, 2 * targets.shape[1]], rng)
    network, dtype = to_tensors(Network(weights, biases), device), hidden_type("auto", device)
    styles = torch.zeros(len(data.episode_ends), STYLES, device=device)

    def loss() -> torch.Tensor:
        batch = rng.integers(len(rows), size=BATCH)
        x = torch.cat([inputs[batch], styles[episodes[batch]]], dim=1)
        centre, log_std = with_hidden_type(network, dtype)(x).chunk(2, dim=1)
        if data.discrete:
            return torch.nn.functional.cross_entropy(centre, targets[batch])
        # A logged action at a bound may have been clipped, so any centre beyond it explains it.
        error, log_std = (
            centre - targets[batch],
            log_std + (log_std.clamp(-5, 0) - log_std).detach(),
        )
        error = error * ((targets[batch].abs() < 1) | (error * targets[batch] < 0))
        return ((0.5 * (error / log_std.exp()).square() + log_std) * log_std.detach().exp()).mean()

    parameters = Network(network.weights, [*network.biases, styles])
    minimise(loss, parameters, steps, 5e-3, "Clone of the logs", decay=True)
    return Imitator(data, to_numpy(network), styles.detach().cpu().numpy())


def clone_behaviour(
    data: Transitions, steps: int, rng: np.random.Generator, device: torch.device = CPU
) -> Act:
    """A policy that samples around the cloned action, as widely as the logged actions scatter."""
    rows = data.spread_rows(200_000)
    mean, std = moments(data.observations[rows])
    action_mean, action_std = moments(data.actions[rows])
    seen, done = (
        (data.observations[rows] - mean) / std,
        (data.actions[rows] - action_mean) / action_std,
    )
    inputs, targets = (torch.from_numpy(x).to(device) for x in (seen, done))
    network = to_tensors(
        Network(*new_layers(1, [len(mean), 128, 128, len(action_mean)], rng)), device
    )

    def loss() -> torch.Tensor:
        batch = rng.integers(len(rows), size=256)
        return (network(inputs[batch]) - targets[batch]).square().mean()

    minimise(loss, network, steps, 3e-3, "Rollout policy", decay=True)
    cloned = to_numpy(network)
    scatter = (cloned(seen[::10]) - done[::10]).std(axis=0)

    def act(observations: np.ndarray) -> np.ndarray:
        actions = cloned((observations - mean) / std)
        actions = action_mean + action_std * rng.normal(actions, scatter)
        return actions.argmax(axis=1) if data.discrete else actions

    return act
