"""What the torch training loops share."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from lease_envs.base.arrays import Model, map_arrays
from lease_envs.base.console import progress
from lease_envs.learning.optimisers import Adam, Soap


def to_tensors(model: Model, device: str | torch.device = "cpu") -> Model:
    return map_arrays(model, lambda array: torch.tensor(array, device=device))


def with_hidden_type(network: Model, dtype: torch.dtype) -> Model:
    """The same network, with its layers between hidden units in `dtype`. Gradients pass."""

    def cast(layers: list[torch.Tensor]) -> list[torch.Tensor]:
        return [layers[0], *(layer.to(dtype) for layer in layers[1:-1]), layers[-1]]

    return replace(network, weights=cast(network.weights), biases=cast(network.biases))


def to_numpy(model: Model) -> Model:
    return map_arrays(model, lambda tensor: tensor.detach().cpu().numpy().copy())


def parameters_of(network: Any) -> list[torch.Tensor]:
    return [*network.weights, *network.biases]


def minimise(
    loss: Callable[[], torch.Tensor],
    parameters: list[torch.Tensor],
    *,
    steps: int,
    learning_rate: float,
    title: str,
    decay: bool = False,
    done: Callable[[int], bool] = lambda step: False,
    warm_up: int = 0,
    method: type[Adam | Soap] = Adam,
) -> int:
    """Optimise `parameters`, until `done(steps so far)`. Returns that count.

    With `decay`, the rate falls to 0 along a cosine. With `warm_up`, it first rises for that many
    steps, and Adam forgets old gradients sooner. Both make a high rate safe.
    """
    parameters = [tensor.requires_grad_() for tensor in parameters]
    optimiser = method(parameters, 0.99 if warm_up else 0.999)

    def learn(step: int) -> bool:
        share = (1 + math.cos(math.pi * step / steps)) / 2 if decay else 1
        share *= min((step + 1) / (warm_up + 1), 1)
        optimiser.step(torch.autograd.grad(loss(), parameters), learning_rate * share)
        return done(step + 1)

    # Dead units fill gradients and moments with subnormal numbers, which can treble a CPU's time.
    # A thread of our own rounds them to 0, and leaves the caller's arithmetic and grad mode alone.
    trainer = ThreadPoolExecutor(1, initializer=torch.set_flush_denormal, initargs=(True,))
    with trainer, progress(range(steps), title) as bar:
        for step in bar:
            if trainer.submit(learn, step).result():
                return step + 1
    return steps
