"""Adam, and SOAP (Vyas et al., 2024), which is Adam along the axes that the gradients vary on."""

from collections.abc import Sequence

import torch

MAX_ROTATED = 256
"""A longer side of a matrix keeps its own axes: turning it would cost more than it gains."""
GATHER_EVERY = 4
TURN_EVERY = 20
"""Steps between updates of the gradients' covariances, and of the axes."""


class Adam:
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


class _Axes:
    """Of the rows of stacked matrices [M, R, C]: their gradients' leading directions."""

    def __init__(self, like: torch.Tensor) -> None:
        members, rows, _ = like.shape
        self.turns = 1 < rows <= MAX_ROTATED
        size = rows * self.turns
        self._basis = torch.eye(size, device=like.device).repeat(members, 1, 1)
        self._covariance = torch.zeros_like(self._basis)

    def into(self, x: torch.Tensor) -> torch.Tensor:
        return self._basis.mT @ x if self.turns else x

    def back(self, x: torch.Tensor) -> torch.Tensor:
        return self._basis @ x if self.turns else x

    def gather(self, gradient: torch.Tensor) -> None:
        if self.turns:
            self._covariance.baddbmm_(gradient, gradient.mT, beta=0.9)

    def turn(self) -> None:
        """One step of the power method, so that each axis stays near its second moments."""
        if self.turns:
            moved = self._covariance @ self._basis
            self._basis = torch.linalg.qr(moved.cpu()).Q.to(moved.device)  # Not every GPU has QR.


class Soap:
    """For stacked matrices [M, in, out]. It fits a transition model as well as Adam does in fewer
    steps, and with narrower layers."""

    def __init__(self, parameters: list[torch.Tensor], forgetting: float) -> None:
        self._parameters = parameters
        self._forgetting = forgetting
        self._means = [*map(torch.zeros_like, parameters)]
        self._squares = [*map(torch.zeros_like, parameters)]
        # A bias has one row, and is left to plain Adam.
        self._axes = [(_Axes(p), _Axes(p.mT if p.shape[1] > 1 else p)) for p in parameters]
        self._count = 0

    @torch.no_grad()
    def step(self, gradients: Sequence[torch.Tensor], rate: float) -> None:
        self._count += 1
        count = self._count
        early = count < TURN_EVERY
        rate *= (1 - self._forgetting**count) ** 0.5 / (1 - 0.9**count)
        states = zip(
            self._parameters, gradients, self._means, self._squares, self._axes, strict=True
        )
        for parameter, gradient, mean, square, (rows, columns) in states:
            if early or count % GATHER_EVERY == 0:
                rows.gather(gradient)
                columns.gather(gradient.mT)
            if count % (GATHER_EVERY if early else TURN_EVERY) == 1:
                plain = columns.back(rows.back(mean).mT)
                rows.turn()
                columns.turn()
                mean.copy_(rows.into(columns.into(plain).mT))
            turned = rows.into(columns.into(gradient.mT).mT)
            mean.lerp_(turned, 0.1)
            square.mul_(self._forgetting).addcmul_(turned, turned, value=1 - self._forgetting)
            update = mean / square.sqrt().add_(1e-10)
            parameter.sub_(rows.back(columns.back(update.mT).mT), alpha=rate)
