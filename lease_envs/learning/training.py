"""What the torch training loops share."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from lease_envs.base.arrays import Model, map_arrays
from lease_envs.base.console import progress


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


class _Adam:
    """Torch's fused kernel alone. Its optimiser class takes seconds to import, and at each call as
    long as a small network's whole pass."""

    def __init__(self, parameters: list[torch.Tensor], forgetting: float) -> None:
        self._parameters = parameters
        self._forgetting = forgetting
        self._means = [*map(torch.zeros_like, parameters)]
        self._squares = [*map(torch.zeros_like, parameters)]
        self._count = torch.zeros((), device=parameters[0].device)

    @torch.no_grad()
    def step(self, gradients: Sequence[torch.Tensor], rate: float) -> None:
        self._count += 1
        torch._fused_adam_(
            self._parameters,
            [gradient.contiguous() for gradient in gradients],
            self._means,
            self._squares,
            [],
            [self._count] * len(gradients),
            lr=rate,
            beta1=0.9,
            beta2=self._forgetting,
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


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
) -> int:
    """Adam on `parameters`, until `done(steps so far)`. Returns that count.

    With `decay`, the rate falls to 0 along a cosine. With `warm_up`, it first rises for that many
    steps, and Adam forgets old gradients sooner. Both make a high rate safe.
    """
    parameters = [tensor.requires_grad_() for tensor in parameters]
    optimiser = _Adam(parameters, 0.99 if warm_up else 0.999)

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
