"""The training loop of the library's own networks, and its two optimisers, Adam and SOAP."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from lease_envs.base.console import progress

MAX_ROTATED = 256
"""A matrix dimension larger than this is not preconditioned, which would cost more than it
gains."""
COVARIANCE_EVERY = 4
EIGENBASIS_EVERY = 20
"""The steps between updates of the gradients' covariances, and of their eigenvectors."""


class Adam:
    """Torch's fused Adam, with the same methods as `Soap`."""

    def __init__(self, parameters: list[torch.Tensor], beta2: float) -> None:
        self._parameters = parameters
        self._optimiser = torch.optim.Adam(parameters, betas=(0.9, beta2), fused=True)

    def step(self, gradients: Sequence[torch.Tensor], rate: float) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient.contiguous()
        self._optimiser.param_groups[0]["lr"] = rate
        self._optimiser.step()
        self._optimiser.zero_grad()


class _Eigenbasis:
    """The eigenvectors of the row covariance of the gradients of stacked matrices [M, R, C]."""

    def __init__(self, like: torch.Tensor) -> None:
        members, rows, _ = like.shape
        self.rotates = 1 < rows <= MAX_ROTATED
        size = rows * self.rotates
        self._basis = torch.eye(size, device=like.device).repeat(members, 1, 1)
        self._covariance = torch.zeros_like(self._basis)

    def into(self, x: torch.Tensor) -> torch.Tensor:
        return self._basis.mT @ x if self.rotates else x

    def back(self, x: torch.Tensor) -> torch.Tensor:
        return self._basis @ x if self.rotates else x

    def accumulate(self, gradient: torch.Tensor) -> None:
        if self.rotates:
            self._covariance.baddbmm_(gradient, gradient.mT, beta=0.9)

    def refresh(self) -> None:
        """Take one step of the power method, so that each vector keeps its second-moment
        estimate."""
        if self.rotates:
            moved = self._covariance @ self._basis
            self._basis = torch.linalg.qr(moved.cpu()).Q.to(moved.device)  # Not every GPU has QR.


class Soap:
    """SOAP (Vyas et al., 2024): Adam in the eigenbasis of the gradients, for matrices [M, in, out].

    It fits a transition model as well as Adam does, in fewer steps and with narrower layers.
    """

    def __init__(self, parameters: list[torch.Tensor], beta2: float) -> None:
        self._parameters = parameters
        self._beta2 = beta2
        self._means = [*map(torch.zeros_like, parameters)]
        self._squares = [*map(torch.zeros_like, parameters)]
        # A bias has one row, and is left to plain Adam.
        self._bases = [
            (_Eigenbasis(p), _Eigenbasis(p.mT if p.shape[1] > 1 else p)) for p in parameters
        ]
        self._count = 0

    @torch.no_grad()
    def step(self, gradients: Sequence[torch.Tensor], rate: float) -> None:
        self._count += 1
        count = self._count
        early = count < EIGENBASIS_EVERY
        rate *= (1 - self._beta2**count) ** 0.5 / (1 - 0.9**count)
        states = zip(
            self._parameters, gradients, self._means, self._squares, self._bases, strict=True
        )
        for parameter, gradient, mean, square, (rows, columns) in states:
            if early or count % COVARIANCE_EVERY == 0:
                rows.accumulate(gradient)
                columns.accumulate(gradient.mT)
            if count % (COVARIANCE_EVERY if early else EIGENBASIS_EVERY) == 1:
                plain = columns.back(rows.back(mean).mT)
                rows.refresh()
                columns.refresh()
                mean.copy_(rows.into(columns.into(plain).mT))
            rotated = rows.into(columns.into(gradient.mT).mT)
            mean.lerp_(rotated, 0.1)
            square.mul_(self._beta2).addcmul_(rotated, rotated, value=1 - self._beta2)
            update = mean / square.sqrt().add_(1e-10)
            parameter.sub_(rows.back(columns.back(update.mT).mT), alpha=rate)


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
    """Optimise `parameters` until `done(steps so far)` or for `steps`, and return the steps made.

    With `decay`, the learning rate falls to 0 along a cosine. With `warm_up`, it first rises for
    that many steps and Adam's beta2 is 0.99. Both make a high learning rate safe.
    """
    parameters = [tensor.requires_grad_() for tensor in parameters]
    optimiser = method(parameters, 0.99 if warm_up else 0.999)

    def learn(step: int) -> bool:
        share = (1 + math.cos(math.pi * step / steps)) / 2 if decay else 1
        share *= min((step + 1) / (warm_up + 1), 1)
        optimiser.step(torch.autograd.grad(loss(), parameters), learning_rate * share)
        return done(step + 1)

    # Dead units fill gradients and moments with subnormal numbers, which can treble a CPU's time.
    # A separate thread flushes them to 0, and leaves the caller's arithmetic and grad mode alone.
    trainer = ThreadPoolExecutor(1, initializer=torch.set_flush_denormal, initargs=(True,))
    with trainer, progress(range(steps), title) as bar:
        for step in bar:
            if trainer.submit(learn, step).result():
                return step + 1
    return steps
