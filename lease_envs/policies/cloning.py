"""Behaviour cloning. One trainer fits both the guide and the model of the logging policy."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from lease_envs.base.arrays import Array, forward, new_layers, relu
from lease_envs.base.devices import CPU, hidden_type, to_numpy, to_tensors, with_hidden_type
from lease_envs.base.optimisers import minimise, parameters_of
from lease_envs.data.transitions import Transitions, one_hot
from lease_envs.policies.policy import Policy
from lease_envs.settings import is_small_plant

ROWS = 200_000
BATCH = 256
SMALL_PLANT_WIDTH = 96


@dataclass(frozen=True, eq=False)
class Network:
    weights: list[Array]
    biases: list[Array]

    def __call__(self, x: Array) -> Array:
        return forward(x, self.weights, self.biases, relu)[0]


class Design(NamedTuple):
    """The architecture and the loss of one kind of clone."""

    title: str
    width: int
    learning_rate: float
    styles: int
    """The size of a learned embedding of each episode, which is a further input."""
    outputs: int
    """The number of outputs for each action."""
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    """Maps the outputs and the continuous targets to the loss."""


def _squared_error(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return (outputs.tanh() - targets).square().mean()


def _gaussian_loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    centre, unbounded = outputs.chunk(2, dim=1)
    log_std = unbounded.clamp(-5, 0)
    # A logged action at a bound may have been clipped, so any centre beyond it explains it.
    error = centre - targets
    error = error * ((targets.abs() < 1) | (error * targets < 0))
    likelihood = 0.5 * (error / log_std.exp()).square() + log_std
    return (likelihood * log_std.detach().exp() + 0.1 * (unbounded - log_std).square()).mean()


GUIDE = Design(
    title="Clone of the good episodes",
    width=256,
    learning_rate=3e-3,
    styles=0,
    outputs=1,
    loss=_squared_error,
)

IMITATOR = Design(
    title="Clone of the logs",
    width=192,
    learning_rate=5e-3,
    styles=2,
    outputs=2,
    loss=_gaussian_loss,
)


def _targets(data: Transitions, rows: np.ndarray) -> np.ndarray:
    """Return the actions scaled to [-1, 1], or one-hot."""
    if data.discrete:
        return data.actions[rows]
    return (data.actions[rows] - data.action_low) / (data.action_high - data.action_low) * 2 - 1


def _fit(
    design: Design,
    data: Transitions,
    rows: np.ndarray,
    *,
    steps: int,
    rng: np.random.Generator,
    device: torch.device,
) -> tuple[Network, np.ndarray]:
    """Return the trained network, and each episode's embedding."""
    inputs = torch.tensor(data.standardised(data.observations[rows]), device=device)
    targets = torch.tensor(_targets(data, rows), device=device)
    episodes = torch.tensor(data.episode_of_row[rows], device=device)
    size = targets.shape[1]
    width = SMALL_PLANT_WIDTH if is_small_plant(data.channels) else design.width
    sizes = [inputs.shape[1] + design.styles, width, width, design.outputs * size]
    network = to_tensors(Network(*new_layers(1, sizes, rng)), device)
    styles = torch.zeros(len(data.episode_ends), design.styles, device=device)
    dtype = hidden_type("auto", device)

    def loss() -> torch.Tensor:
        batch = torch.from_numpy(rng.integers(len(rows), size=BATCH)).to(device)
        x = inputs[batch]
        if design.styles:
            x = torch.cat([x, styles[episodes[batch]]], dim=1)
        outputs = with_hidden_type(network, dtype)(x)
        if data.discrete:
            return torch.nn.functional.cross_entropy(outputs[:, :size], targets[batch])
        return design.loss(outputs, targets[batch])

    parameters = parameters_of(network) + ([styles] if design.styles else [])
    minimise(
        loss,
        parameters,
        steps=steps,
        learning_rate=design.learning_rate,
        title=design.title,
        decay=True,
    )
    return to_numpy(network), styles.detach().cpu().numpy()


def clone_policy(
    data: Transitions,
    rows: np.ndarray,
    steps: int,
    rng: np.random.Generator,
    device: torch.device = CPU,
) -> Policy:
    """Fit a deterministic clone to `rows`. Its `reach` is the root mean square action residual."""
    network, _ = _fit(GUIDE, data, rows, steps=steps, rng=rng, device=device)
    some = rows[:20_000]
    residuals = np.tanh(network(data.standardised(data.observations[some]))) - _targets(data, some)
    reach = np.sqrt(np.mean(residuals**2, axis=0))
    layers = [(w[0].T, b[0, 0]) for w, b in zip(network.weights, network.biases, strict=True)]
    policy = Policy.from_layers(layers, data, derived=True)
    return replace(policy, reach=np.ones_like(reach) if data.discrete else reach)


@dataclass(frozen=True)
class Imitator:
    """A stochastic model of the logging (behaviour) policy, conditioned on the episode.

    Logs often mix several controllers, so each episode has a small learned embedding, its style.
    """

    data: Transitions
    network: Network
    styles: np.ndarray

    @cached_property
    def _limits(self) -> tuple[np.ndarray, np.ndarray]:
        logged = self.data.with_logged_limits()
        return logged.action_low, logged.action_high

    def __call__(
        self, observations: np.ndarray, episodes: np.ndarray, rng: np.random.Generator | None
    ) -> np.ndarray:
        """Sample actions [N, A] in the styles of `episodes` [N]. Without `rng`, return the
        modes."""
        data = self.data
        outputs = self.network(np.hstack([data.standardised(observations), self.styles[episodes]]))
        centre, log_std = np.split(outputs, 2, axis=1)
        if data.discrete:
            logits = centre + rng.gumbel(size=centre.shape) if rng else centre
            return one_hot(logits.argmax(axis=1), centre.shape[1])
        if rng is not None:
            noise = rng.standard_normal(centre.shape, np.float32)
            centre = centre + np.exp(log_std.clip(-5, 0)) * noise
        low, high = self._limits
        return low + (centre.clip(-1, 1) + 1) / 2 * (high - low)


def fit_imitator(
    data: Transitions, steps: int, rng: np.random.Generator, device: torch.device = CPU
) -> Imitator:
    rows = data.spread_rows(ROWS)
    logged = data.with_logged_limits()
    return Imitator(data, *_fit(IMITATOR, logged, rows, steps=steps, rng=rng, device=device))
