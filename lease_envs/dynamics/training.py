"""Fitting the transition ensemble, on single steps or unrolled: line 2 of Algorithm 1."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Self

import numpy as np
import torch

from lease_envs.base.arrays import moments, new_layers, ridge
from lease_envs.base.devices import CPU, hidden_type, to_numpy, to_tensors, with_hidden_type
from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.optimisers import Adam, Soap, minimise, parameters_of
from lease_envs.data.stepping import Stepper
from lease_envs.data.transitions import Transitions
from lease_envs.dynamics.ensemble import (
    Dynamics,
    DynamicsRecord,
    Fitted,
    bounded,
    dynamics_key,
    dynamics_loss,
    split_rows,
)
from lease_envs.settings import DynamicsSettings, Settings

HUBER = 0.3
NOISE_WEIGHT = 0.02

HELD_OUT_ROWS = 4096
VALIDATION_ROWS = 1024
"""Tuned training validates often, so it uses only this many of the held-out rows."""
PLAIN_PATIENCE = 5
TUNED_PATIENCE = 3
"""Training stops when no member's held-out error has fallen by `GAIN` in this many validations."""
GAIN = 0.01
VALIDATIONS = 12
MAX_INTERVAL = 1000
AVERAGED_SHARE = 0.03
"""Tuned training validates a moving average of the weights, over this share of the steps so far.
That gives at once most of what the decaying learning rate would give only at the end."""
EARLY_STEPS = 30
EARLY_SHARE = 0.25
EARLY_BOOST = 10
UNROLLED_SHARE = 4
"""An unrolled batch has this many times fewer starts, since each gives several steps."""
UNROLLED_RATE = 0.25
"""An unrolled model's errors compound, so it takes this share of the learning rate."""
SOAP_RATE = 1.7
"""SOAP takes this multiple of the learning rate. Unrolled models are small, and use Adam."""
SHORT_SHARE = 0.6
SHORT_UNROLL = 2
"""For the first `SHORT_SHARE` of training a model is unrolled only this far, which is much
cheaper."""


@dataclass(frozen=True)
class LoggedSteps:
    """The transition model's inputs and targets, for rows of the logs."""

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
        """Return the training loss. An unrolled model predicts `ahead` steps from its own
        outputs."""
        if self._unroll == 1:
            rounded = with_hidden_type(model, self._dtype)
            mean, log_variance = rounded.gaussian(self._tensor(self._steps.inputs(rows)))
            return dynamics_loss(mean, log_variance, self._targets(rows), self._weighted)
        residuals, (mean, log_variance) = self._unrolled(model, rows, ahead)
        # The variance is fitted to one-step errors, and passes no gradient to the mean.
        noise_loss = dynamics_loss(mean.detach(), bounded(log_variance), self._targets(rows))
        huber = torch.nn.functional.smooth_l1_loss(
            residuals, torch.zeros_like(residuals), reduction="none", beta=HUBER
        )
        return huber.mean((0, 2, 3)).sum() + NOISE_WEIGHT * noise_loss

    @torch.no_grad()
    def errors(self, model: Dynamics, rows: np.ndarray) -> torch.Tensor:
        """Return each member's mean squared error on each of its rows [M, B]."""
        if self._unroll == 1:
            mean, _ = model.outputs(self._tensor(self._steps.inputs(rows)))
            return (mean - self._targets(rows)).square().mean(2)
        return self._unrolled(model, rows, self._unroll)[0].square().mean((0, 3))

    def _unrolled(
        self, model: Dynamics, rows: np.ndarray, ahead: int
    ) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
        """Roll each member out under the logged actions, from its own predictions.

        The result is the residuals [T, M, B, P], which are 0 past an episode's end, and the outputs
        of the first step.
        """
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
        residuals = stepper.memory.changes(logged, torch.cat(reached)) / model.change_std
        weights = ((wanted == taken) & data.has_next[taken]) / np.sqrt(lags + 1, dtype=np.float32)
        residuals = residuals * self._tensor(weights).view(-1, 1)
        return residuals.view(ahead, *rows.shape, -1), outputs[0]


def row_sampler(
    data: Transitions, rows: np.ndarray, shape: tuple[int, int], rng: np.random.Generator
) -> Callable[[], np.ndarray]:
    """Make a sampler of batches from the sorted `rows`, with a quarter from episodes' first steps.

    Starting up is a small part of the logs, but a policy that the model misleads there earns
    nothing at all. Where there are few episodes, no step is oversampled more than about tenfold.
    """
    early = np.unique(data.episode_starts[:, None] + np.arange(EARLY_STEPS))
    early = early[rows[np.searchsorted(rows, early).clip(max=len(rows) - 1)] == early]
    members, size = shape
    count = int(size * min(EARLY_SHARE, EARLY_BOOST * len(early) / len(rows)))
    return lambda: np.hstack(
        [rng.choice(early, (members, count)), rng.choice(rows, (members, size - count))]
    )


@dataclass(frozen=True)
class _Ensemble:
    """Members that share a seed, and therefore their split of the logs."""

    members: int
    rng: np.random.Generator
    train: np.ndarray
    held_out: np.ndarray

    @classmethod
    def of(cls, data: Transitions, members: int, seed: int) -> Self:
        rng = Settings(seed).stream("dynamics")
        train, held_out = split_rows(data, rng)
        return cls(members, rng, train, rng.permutation(held_out)[:HELD_OUT_ROWS])

    def sampler(self, data: Transitions, size: int, tuned: bool) -> Callable[[], np.ndarray]:
        shape = self.members, size
        if tuned:
            return row_sampler(data, self.train, shape, self.rng)
        return lambda: self.rng.choice(self.train, shape)

    def validation_rows(self, size: int) -> np.ndarray:
        return np.tile(np.resize(self.held_out, size), (self.members, 1))


def _untrained(
    steps: LoggedSteps, settings: DynamicsSettings, ensembles: Sequence[_Ensemble]
) -> Dynamics:
    assert settings.dynamics_width and settings.dynamics_depth
    rows = steps.data.spread_rows(200_000)
    inputs = steps.inputs(rows)
    changes = steps.changes(rows)
    hidden = [settings.dynamics_width] * settings.dynamics_depth
    input_mean, input_std = steps.stepper.features.moments(steps.data.inputs(rows))
    change_mean, change_std = moments(changes)
    # A value that never changes must not drift by the noise of a unit deviation.
    widths = steps.stepper.high - steps.stepper.low
    change_std = np.where(np.ptp(changes, axis=0) > 0, change_std, 4e-5 * widths)
    sizes = [inputs.shape[1], *hidden, 2 * changes.shape[1]]
    drawn = [new_layers(ensemble.members, sizes, ensemble.rng) for ensemble in ensembles]
    weights, biases = (
        [np.concatenate(layer) for layer in zip(*part, strict=True)]
        for part in zip(*drawn, strict=True)
    )
    skip = None
    if settings.dynamics_unroll != 1:  # Training starts from the best linear model.
        known = steps.data.has_next[rows]
        targets = (changes[known] - change_mean) / change_std
        linear = ridge((inputs[known] - input_mean) / input_std, targets, 1e-4)
        skip = np.stack([linear] * len(weights[0]))
        weights[-1] *= 0.1
    elif settings.dynamics_training == "tuned":  # Else the signal fades in each layer of SiLUs.
        weights[:-1] = [2 * weight for weight in weights[:-1]]
    return Dynamics(
        weights=weights,
        biases=biases,
        input_mean=input_mean,
        input_std=input_std,
        change_mean=change_mean,
        change_std=change_std,
        low=steps.stepper.low,
        high=steps.stepper.high,
        skip=skip,
    )


def _parameters(model: Dynamics) -> list[torch.Tensor]:
    return [*parameters_of(model), *([] if model.skip is None else [model.skip])]


class _BestMembers:
    """Keeps each member's weights at its lowest held-out error, for early stopping."""

    def __init__(
        self, start: Dynamics, errors: Callable[[Dynamics], torch.Tensor], device: torch.device
    ) -> None:
        self.best = to_tensors(start, device)
        self.least = torch.full((start.size,), torch.inf, device=device)
        self.stale_validations = 0
        self._errors = errors

    def validate(self, model: Dynamics) -> None:
        errors = self._errors(model)
        gained = (errors < (1 - GAIN) * self.least).any()
        self.stale_validations = 0 if gained else self.stale_validations + 1
        better = errors < self.least
        kept = [self.least, *_parameters(self.best)]
        for old, new in zip(kept, [errors, *_parameters(model)], strict=True):
            old.copy_(new.where(better.view(-1, *[1] * (new.ndim - 1)), old))


def _train(
    steps: LoggedSteps,
    settings: DynamicsSettings,
    ensembles: Sequence[_Ensemble],
    device: torch.device,
) -> tuple[_BestMembers, int]:
    """Train all members in one batched pass. The number of steps made is returned too."""
    assert settings.dynamics_steps and settings.dynamics_unroll and settings.dynamics_batch_size
    total = settings.dynamics_steps
    unroll = settings.dynamics_unroll
    tuned = settings.dynamics_training == "tuned"
    start = _untrained(steps, settings, ensembles)
    objective = Objective(steps, start, settings, device)
    model = to_tensors(start, device)
    averaged = to_tensors(start, device) if tuned else model

    size = max(settings.dynamics_batch_size // (UNROLLED_SHARE if unroll > 1 else 1), 1)
    samplers = [ensemble.sampler(steps.data, size, tuned) for ensemble in ensembles]
    made = count()

    def loss() -> torch.Tensor:
        ahead = min(unroll, SHORT_UNROLL) if next(made) < SHORT_SHARE * total else unroll
        return objective.loss(model, np.vstack([draw() for draw in samplers]), ahead)

    width = min(len(ensembles[0].held_out), VALIDATION_ROWS if tuned else HELD_OUT_ROWS)
    held_out = np.vstack([ensemble.validation_rows(width) for ensemble in ensembles])

    def errors(candidate: Dynamics) -> torch.Tensor:
        found = objective.errors(candidate, held_out)
        # One held-out episode in which the robot flips would decide the mean, and no training
        # lowers its error. An early, poor checkpoint would then pass for the best.
        return found.sort().values[:, width // 2] if tuned else found.mean(1)

    best_members = _BestMembers(start, errors, device)
    epoch = len(ensembles[0].train) // settings.dynamics_batch_size
    interval = int(
        np.clip(total // VALIDATIONS, 50, MAX_INTERVAL) if tuned else np.clip(epoch, 100, 5000)
    )

    @torch.no_grad()
    def done(step: int) -> bool:
        if tuned:
            share = 1 / (1 + AVERAGED_SHARE * step)
            for mean, value in zip(_parameters(averaged), _parameters(model), strict=True):
                mean.lerp_(value, share)
        if step % interval == 0 or step == total:
            best_members.validate(averaged)
        return best_members.stale_validations >= (TUNED_PATIENCE if tuned else PLAIN_PATIENCE)

    return best_members, minimise(
        loss,
        _parameters(model),
        steps=total,
        learning_rate=settings.dynamics_learning_rate
        * (UNROLLED_RATE if unroll > 1 else SOAP_RATE if tuned else 1),
        title="Transition model",
        decay=settings.dynamics_decay,
        done=done,
        method=Soap if tuned and unroll == 1 else Adam,
        warm_up=min(total // 30, 100) * tuned,
    )


def fit_dynamics(
    data: Transitions,
    settings: DynamicsSettings,
    seed: int,
    device: torch.device = CPU,
    evaluation_ensemble: tuple[int, int] | None = None,
) -> Fitted:
    """Train the ensemble, and return its elites with their errors on held-out episodes.

    `data` must have its history. `evaluation_ensemble` is the size and the seed of a second
    ensemble to train in the same pass.
    """
    members = settings.dynamics_members or settings.dynamics_elites
    own = _Ensemble.of(data, members, seed)
    ensembles = [own, _Ensemble.of(data, *evaluation_ensemble)] if evaluation_ensemble else [own]
    steps = LoggedSteps(data, Stepper.of(data))
    best_members, made = _train(steps, settings, ensembles, device)
    least = best_members.least.cpu().numpy()
    elites = least[:members].argsort()[: settings.dynamics_elites]
    evaluation_members = np.arange(members, len(least))
    if not np.isfinite(least[[*elites, *evaluation_members]]).all():
        raise LeaseError("The transition model diverged. Lower --dynamics-learning-rate.")
    trained = to_numpy(best_members.best)
    dynamics = trained.subset(elites)
    changes = steps.changes(own.held_out)
    residuals = dynamics.raw(dynamics.gaussian(steps.inputs(own.held_out))[0]) - changes
    error, no_change = (
        float(np.square(x, dtype=float).sum(-1).mean()) for x in (residuals, changes)
    )
    if error >= no_change:
        warn(
            f"The transition model is no better than guessing that nothing changes: its error is "
            f"{error:.4g} against {no_change:.4g}. Do not trust its env or its estimates. Look for "
            "faulty values with `lease inspect`, or log more episodes."
        )
    record = DynamicsRecord(
        steps=made,
        held_out_rows=len(own.held_out),
        held_out_error=error,
        no_change_error=no_change,
        elites=elites.tolist(),
        key=dynamics_key(data, settings),
        seed=seed,
    )
    return Fitted(
        dynamics, record, trained.subset(evaluation_members) if evaluation_ensemble else None
    )
