"""What the transition ensemble is trained on, and held to: one logged step, or a run of its own."""

from dataclasses import dataclass

import numpy as np
import torch

from lease_envs.data.transitions import Transitions
from lease_envs.learning.devices import hidden_type
from lease_envs.learning.settings import DynamicsSettings
from lease_envs.learning.training import with_hidden_type
from lease_envs.learning.world.dynamics import Dynamics, bounded, dynamics_loss
from lease_envs.learning.world.stepping import Stepper

HUBER = 0.3
NOISE_WEIGHT = 0.02


@dataclass(frozen=True)
class LoggedSteps:
    """The logs as the model meets them."""

    data: Transitions
    stepper: Stepper

    def inputs(self, rows: np.ndarray) -> np.ndarray:
        return self.stepper.features(self.data.inputs(rows))

    def changes(self, rows: np.ndarray) -> np.ndarray:
        flat = rows.ravel()
        before, after = self.data.observations[flat], self.data.next_observations[flat]
        return self.stepper.memory.changes(before, after).reshape(*rows.shape, -1)


class Objective:
    """The model's loss, and each member's error, on rows [M, B] of the logs."""

    def __init__(
        self, steps: LoggedSteps, start: Dynamics, settings: DynamicsSettings, device: torch.device
    ) -> None:
        assert settings.dynamics_unroll
        self._steps = steps
        self._start = start
        self._unroll = settings.dynamics_unroll
        self._weighted = settings.dynamics_loss == "weighted"
        self._device = device
        self._stepper = steps.stepper.convert(self._tensor)
        self._dtype = hidden_type(settings.dynamics_precision, device)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def _targets(self, rows: np.ndarray) -> torch.Tensor:
        return self._tensor(
            (self._steps.changes(rows) - self._start.change_mean) / self._start.change_std
        )

    def loss(self, model: Dynamics, rows: np.ndarray, ahead: int) -> torch.Tensor:
        """A model that is unrolled at all takes `ahead` of its own steps."""
        if self._unroll == 1:
            rounded = with_hidden_type(model, self._dtype)
            mean, log_variance = rounded.gaussian(self._tensor(self._steps.inputs(rows)))
            return dynamics_loss(mean, log_variance, self._targets(rows), self._weighted)
        misses, (mean, log_variance) = self._unrolled(model, rows, ahead)
        # The noise is that of one step, and has no say in the mean.
        noise_loss = dynamics_loss(mean.detach(), bounded(log_variance), self._targets(rows))
        huber = torch.nn.functional.smooth_l1_loss(
            misses, torch.zeros_like(misses), reduction="none", beta=HUBER
        )
        return huber.mean((0, 2, 3)).sum() + NOISE_WEIGHT * noise_loss

    @torch.no_grad()
    def errors(self, model: Dynamics, rows: np.ndarray) -> torch.Tensor:
        """[M, B]"""
        if self._unroll == 1:
            mean, _ = model.outputs(self._tensor(self._steps.inputs(rows)))
            return (mean - self._targets(rows)).square().mean(2)
        return self._unrolled(model, rows, self._unroll)[0].square().mean((0, 3))

    def _unrolled(
        self, model: Dynamics, rows: np.ndarray, ahead: int
    ) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
        """The misses [T, M, B, P] as each member follows the logged actions from its own
        predictions, and its first outputs. Past an episode's end a miss is 0."""
        data = self._steps.data
        stepper = self._stepper
        lags = np.arange(ahead)[:, None]
        wanted = rows.ravel() + lags
        taken = np.minimum(wanted, data.episode_ends[data.episode_of_row[rows.ravel()]] - 1)
        observations = self._tensor(data.observations[rows.ravel()])
        reached = []
        outputs = []
        for now, actions in zip(
            self._tensor(taken), self._tensor(data.actions[taken]), strict=True
        ):
            inputs = stepper.features(torch.cat([observations, actions], dim=1))
            outputs.append(model.outputs(inputs.view(*rows.shape, -1)))
            change = model.raw(outputs[-1][0]).flatten(0, 1)
            observations = stepper.advance(observations, actions, change, now)
            reached.append(observations)
        logged = self._tensor(data.next_observations[taken.ravel()])
        misses = stepper.memory.changes(logged, torch.cat(reached)) / model.change_std
        weights = ((wanted == taken) & data.has_next[taken]) / np.sqrt(lags + 1, dtype=np.float32)
        misses = misses * self._tensor(weights).view(-1, 1)
        return misses.view(ahead, *rows.shape, -1), outputs[0]
