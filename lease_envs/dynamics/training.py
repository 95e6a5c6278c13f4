"""Fitting the transition ensemble: line 2 of Algorithm 1.

It is fitted to single steps. Unrolling it under the logged actions would be biased under feedback,
because later actions have seen the disturbances that the model missed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from lease_envs.base.arrays import moments, new_layers
from lease_envs.base.devices import CPU, hidden_type, to_numpy, to_tensors, with_hidden_type
from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.optimisers import Adam, Soap, minimise, parameters_of
from lease_envs.data.stepping import Stepper
from lease_envs.data.transitions import Transitions
from lease_envs.dynamics.ensemble import (
    Dynamics,
    DynamicsRecord,
    Fitted,
    dynamics_key,
    dynamics_loss,
    split_rows,
)
from lease_envs.dynamics.least_squares import (
    STABILISING_PENALTY,
    better_of_each,
    on_least_squares,
    refitted,
)
from lease_envs.dynamics.levels import on_logged_levels
from lease_envs.dynamics.logged_steps import LoggedSteps
from lease_envs.settings import DynamicsSettings, Settings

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
SOAP_RATE = 1.7
"""SOAP takes this multiple of the learning rate."""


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
    if settings.dynamics_training == "tuned":  # Else the signal fades in each layer of SiLUs.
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
    )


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
        kept = [self.least, *parameters_of(self.best)]
        for old, new in zip(kept, [errors, *parameters_of(model)], strict=True):
            old.copy_(new.where(better.view(-1, *[1] * (new.ndim - 1)), old))


def _train(
    steps: LoggedSteps,
    start: Dynamics,
    settings: DynamicsSettings,
    ensembles: Sequence[_Ensemble],
    device: torch.device,
) -> tuple[_BestMembers, int]:
    """Train all members' networks in one batched pass, and count the steps that it takes."""
    assert settings.dynamics_steps and settings.dynamics_batch_size
    total = settings.dynamics_steps
    tuned = settings.dynamics_training == "tuned"
    model = to_tensors(start, device)
    averaged = to_tensors(start, device) if tuned else model
    dtype = hidden_type(settings.dynamics_precision, device)
    samplers = [each.sampler(steps.data, settings.dynamics_batch_size, tuned) for each in ensembles]

    def batch(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, targets = steps.inputs(rows), steps.targets(rows, start)
        return torch.from_numpy(inputs).to(device), torch.from_numpy(targets).to(device)

    def loss() -> torch.Tensor:
        inputs, targets = batch(np.vstack([draw() for draw in samplers]))
        mean, log_variance = with_hidden_type(model, dtype).gaussian(inputs)
        return dynamics_loss(mean, log_variance, targets, settings.dynamics_loss == "weighted")

    width = min(len(ensembles[0].held_out), VALIDATION_ROWS if tuned else HELD_OUT_ROWS)
    held_out = batch(np.vstack([ensemble.validation_rows(width) for ensemble in ensembles]))

    def errors(candidate: Dynamics) -> torch.Tensor:
        found = (candidate.outputs(held_out[0])[0] - held_out[1]).square().mean(2)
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
            for mean, value in zip(parameters_of(averaged), parameters_of(model), strict=True):
                mean.lerp_(value, share)
        if step % interval == 0 or step == total:
            best_members.validate(averaged)
        return best_members.stale_validations >= (TUNED_PATIENCE if tuned else PLAIN_PATIENCE)

    return best_members, minimise(
        loss,
        parameters_of(model),
        steps=total,
        learning_rate=settings.dynamics_learning_rate * (SOAP_RATE if tuned else 1),
        title="Transition model",
        decay=settings.dynamics_decay,
        done=done,
        method=Soap if tuned else Adam,
        warm_up=min(total // 30, 100) * tuned,
    )


class _Trained(NamedTuple):
    dynamics: Dynamics
    record: DynamicsRecord
    diverges: bool
    """Whether it is a plant's model, and its held-out rollouts diverge."""


def _fit_ensembles(
    steps: LoggedSteps,
    settings: DynamicsSettings,
    plans: Sequence[tuple[int, int]],
    mixed: bool,
    device: torch.device,
) -> Iterator[_Trained]:
    """Train an ensemble for each size and seed in `plans`. Of the first, only the elites stay."""
    data = steps.data
    ensembles = [_Ensemble.of(data, *plan) for plan in plans]
    tuned = settings.dynamics_training == "tuned"
    has_floor = tuned and data.channels.is_plant
    start = _untrained(steps, settings, ensembles)
    if has_floor:
        splits = [(each.train, each.members, each.rng) for each in ensembles]
        steps, start = on_least_squares(steps, start, splits)
    best_members, made = _train(steps, start, settings, ensembles, device)
    least = best_members.least.cpu().numpy()
    trained = to_numpy(best_members.best)
    first = ensembles[0]
    elites = least[: first.members].argsort()[: settings.dynamics_elites]
    for ensemble, (_, seed) in zip(ensembles, plans, strict=True):
        kept = elites if ensemble is first else np.arange(first.members, len(least))
        if not np.isfinite(least[kept]).all():
            raise LeaseError("The transition model diverged. Lower --dynamics-learning-rate.")
        model = trained.subset(kept)
        held_out = ensemble.held_out
        if tuned:
            is_mixed = mixed or ensemble is not first
            model = better_of_each(steps, model, ensemble.train, held_out, ensemble.rng, is_mixed)
        error, no_change = steps.errors(model, held_out)
        if tuned:
            model = on_logged_levels(data, refitted(steps, model, ensemble.rng))
        record = DynamicsRecord(
            steps=made,
            held_out_rows=len(held_out),
            held_out_error=error,
            no_change_error=no_change,
            elites=kept.tolist(),
            key=dynamics_key(data, settings),
            seed=seed,
        )
        yield _Trained(model, record, has_floor and steps.diverges(model, np.sort(held_out)))


def fit_dynamics(
    data: Transitions,
    settings: DynamicsSettings,
    seed: int,
    device: torch.device = CPU,
    evaluation_ensemble: tuple[int, int] | None = None,
    mixed: bool = False,
) -> Fitted:
    """Train the ensemble, and return its elites with their errors on held-out episodes.

    `data` must have its history. `evaluation_ensemble` is the size and the seed of a second
    ensemble to train in the same pass. That one is always `mixed`: see `better_of_each`.

    A plant's model whose rollouts diverge is trained again with `STABILISING_PENALTY`, and is
    replaced if that cures it.
    """
    plans = [(settings.dynamics_members or settings.dynamics_elites, seed)]
    plans += [evaluation_ensemble] if evaluation_ensemble else []
    steps = LoggedSteps(data, Stepper.of(data))
    found = [*_fit_ensembles(steps, settings, plans, mixed, device)]
    if any(each.diverges for each in found):
        steps = replace(steps, least_penalty=STABILISING_PENALTY)
        for place, again in enumerate(_fit_ensembles(steps, settings, plans, mixed, device)):
            if found[place].diverges and not again.diverges:
                found[place] = again
    dynamics, record, _ = found[0]
    if (error := record["held_out_error"]) >= (no_change := record["no_change_error"]):
        warn(
            f"The transition model is no better than guessing that nothing changes: its error is "
            f"{error:.4g} against {no_change:.4g}. Do not trust its env or its estimates. Look for "
            "faulty values with `lease inspect`, or add a plant test with `lease plan-test`."
        )
    return Fitted(dynamics, record, found[1].dynamics if evaluation_ensemble else None)
