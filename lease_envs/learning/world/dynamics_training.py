"""Fitting the transition ensemble: line 2 of Algorithm 1."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from lease_envs.base.arrays import moments, new_layers, ridge
from lease_envs.base.errors import LeaseError, warn
from lease_envs.data.transitions import Transitions
from lease_envs.learning.devices import CPU, hidden_type
from lease_envs.learning.settings import DynamicsSettings, Settings
from lease_envs.learning.training import (
    minimise,
    parameters_of,
    to_numpy,
    to_tensors,
    with_hidden_type,
)
from lease_envs.learning.world.dynamics import (
    Dynamics,
    DynamicsRecord,
    dynamics_key,
    dynamics_loss,
    split_rows,
)
from lease_envs.learning.world.stepping import Stepper

MAX_HELD_OUT_ROWS = 4096
PATIENCE = 5
"""Training stops when no member's held-out error has fallen by 1% in this many checks."""
PATIENT_STEPS = 3000
"""Tuned training also waits this long, since a falling rate brings most of its gain at the end."""
EARLY_STEPS = 30
EARLY_SHARE = 0.25
EARLY_BOOST = 10
UNROLLED_SHARE = 4
"""A batch has this many times fewer starts where each gives several steps."""
UNROLLED_RATE = 0.25
"""Errors that compound need this share of the learning rate."""
HUBER = 0.3
NOISE_WEIGHT = 0.02


def row_sampler(
    data: Transitions, rows: np.ndarray, shape: tuple[int, int], rng: np.random.Generator
) -> Callable[[], np.ndarray]:
    """Draws batches from the sorted `rows`, with a quarter of each from episodes' first steps.

    Getting going is a small part of the logs, but a policy that the model misleads there earns
    nothing at all. Where there are few episodes, a step is drawn about ten times as often at most.
    """
    early = np.unique(data.episode_starts[:, None] + np.arange(EARLY_STEPS))
    early = early[rows[np.searchsorted(rows, early).clip(max=len(rows) - 1)] == early]
    members, size = shape
    count = int(size * min(EARLY_SHARE, EARLY_BOOST * len(early) / len(rows)))
    return lambda: np.hstack(
        [rng.choice(early, (members, count)), rng.choice(rows, (members, size - count))]
    )


@dataclass(frozen=True)
class _Steps:
    """The logs as the model meets them."""

    data: Transitions
    stepper: Stepper

    def inputs(self, rows: np.ndarray) -> np.ndarray:
        return self.stepper.features(self.data.inputs(rows))

    def changes(self, rows: np.ndarray) -> np.ndarray:
        flat = rows.ravel()
        before, after = self.data.observations[flat], self.data.next_observations[flat]
        return self.stepper.memory.changes(before, after).reshape(*rows.shape, -1)


def _untrained(steps: _Steps, settings: DynamicsSettings, rng: np.random.Generator) -> Dynamics:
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
    weights, biases = new_layers(settings.dynamics_members, sizes, rng)
    skip = None
    if settings.dynamics_unroll != 1:  # Training starts from the best linear model.
        known = steps.data.has_next[rows]
        targets = (changes[known] - change_mean) / change_std
        linear = ridge((inputs[known] - input_mean) / input_std, targets, 1e-4)
        skip = np.stack([linear] * settings.dynamics_members)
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


class _Objective:
    """The model's loss, and each member's error, on rows [M, B] of the logs."""

    def __init__(
        self, steps: _Steps, start: Dynamics, settings: DynamicsSettings, device: torch.device
    ) -> None:
        self._steps = steps
        self._start = start
        self._settings = settings
        self._device = device
        self._stepper = steps.stepper.convert(self._tensor)
        self._dtype = hidden_type(settings.dynamics_precision, device)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def _targets(self, rows: np.ndarray) -> torch.Tensor:
        return self._tensor(
            (self._steps.changes(rows) - self._start.change_mean) / self._start.change_std
        )

    def loss(self, model: Dynamics, rows: np.ndarray) -> torch.Tensor:
        if self._settings.dynamics_unroll == 1:
            rounded = with_hidden_type(model, self._dtype)
            mean, log_variance = rounded.gaussian(self._tensor(self._steps.inputs(rows)))
            weighted = self._settings.dynamics_loss == "weighted"
            return dynamics_loss(mean, log_variance, self._targets(rows), weighted)
        misses, (mean, log_variance) = self._unrolled(model, rows)
        # The noise is that of one step, and has no say in the mean.
        noise_loss = dynamics_loss(mean.detach(), log_variance, self._targets(rows))
        huber = torch.nn.functional.smooth_l1_loss(
            misses, torch.zeros_like(misses), reduction="none", beta=HUBER
        )
        return huber.mean((0, 2, 3)).sum() + NOISE_WEIGHT * noise_loss

    @torch.no_grad()
    def errors(self, model: Dynamics, rows: np.ndarray) -> torch.Tensor:
        """[M, B], on rows [B]."""
        if self._settings.dynamics_unroll == 1:
            mean, _ = model.gaussian(self._tensor(self._steps.inputs(rows)))
            return (mean - self._targets(rows)).square().mean(2)
        return self._unrolled(model, np.tile(rows, (model.size, 1)))[0].square().mean((0, 3))

    def _unrolled(
        self, model: Dynamics, rows: np.ndarray
    ) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
        """The misses [T, M, B, P] as each member follows the logged actions from its own
        predictions, and its first Gaussian. Past an episode's end a miss is 0."""
        data = self._steps.data
        stepper = self._stepper
        flat = rows.ravel()
        last = data.episode_ends[data.episode_of_row[flat]] - 1
        observations = self._tensor(data.observations[flat])
        misses = []
        gaussians = []
        for ahead in range(self._settings.dynamics_unroll or 1):
            now = np.minimum(flat + ahead, last)
            actions = self._tensor(data.actions[now])
            inputs = stepper.features(torch.cat([observations, actions], dim=1))
            gaussians.append(model.gaussian(inputs.view(*rows.shape, -1)))
            change = model.raw(gaussians[-1][0]).flatten(0, 1)
            observations = stepper.advance(observations, actions, change, self._tensor(now))
            miss = stepper.memory.changes(self._tensor(data.next_observations[now]), observations)
            counts = self._tensor((flat + ahead <= last) & data.has_next[now])[:, None]
            misses.append(miss * counts / (model.change_std * (ahead + 1) ** 0.5))
        return torch.stack(misses).view(len(misses), *rows.shape, -1), gaussians[0]


def _parameters(model: Dynamics) -> list[torch.Tensor]:
    return [*parameters_of(model), *([] if model.skip is None else [model.skip])]


def fit_dynamics(
    data: Transitions, settings: DynamicsSettings, seed: int, device: torch.device = CPU
) -> tuple[Dynamics, DynamicsRecord]:
    """The elites, and a record of their errors on held-out episodes. `data` has its past."""
    assert settings.dynamics_steps
    total = settings.dynamics_steps
    rng = Settings(seed).stream("dynamics")
    train, held_out = split_rows(data, rng)
    held_out = rng.choice(held_out, min(len(held_out), MAX_HELD_OUT_ROWS), replace=False)
    steps = _Steps(data, Stepper.of(data))
    start = _untrained(steps, settings, rng)
    objective = _Objective(steps, start, settings, device)
    model = to_tensors(start, device)
    best = to_tensors(start, device)

    tuned = settings.dynamics_training == "tuned"
    unrolled = settings.dynamics_unroll != 1
    shape = (
        model.size,
        max(settings.dynamics_batch_size // (UNROLLED_SHARE if unrolled else 1), 1),
    )
    draw = row_sampler(data, train, shape, rng) if tuned else lambda: rng.choice(train, shape)
    interval = int(np.clip(len(train) // settings.dynamics_batch_size, 100, 5000))
    patience = max(PATIENCE * interval, PATIENT_STEPS * tuned)
    best_errors = torch.full((model.size,), torch.inf, device=device)
    last_gain = 0

    @torch.no_grad()
    def keep_best(step: int) -> bool:
        nonlocal last_gain
        if step % interval and step < total:
            return False
        errors = objective.errors(model, held_out)
        # One held-out episode in which the robot flips would decide the mean, and no training
        # lowers its error. An early, poor checkpoint would then pass for the best.
        errors = errors.sort().values[:, len(held_out) // 2] if tuned else errors.mean(1)
        last_gain = step if (errors < 0.99 * best_errors).any() else last_gain
        better = errors < best_errors
        for old, new in zip(
            [best_errors, *_parameters(best)], [errors, *_parameters(model)], strict=True
        ):
            old.copy_(new.where(better.view(-1, *[1] * (new.ndim - 1)), old))
        return step - last_gain >= patience

    made = minimise(
        lambda: objective.loss(model, draw()),
        _parameters(model),
        steps=total,
        learning_rate=settings.dynamics_learning_rate * (UNROLLED_RATE if unrolled else 1),
        title="Transition model",
        decay=settings.dynamics_decay,
        done=keep_best,
        warm_up=min(total // 30, 100) * tuned,
    )
    elites = best_errors.argsort()[: settings.dynamics_elites].cpu()
    if not best_errors[elites].isfinite().all():
        raise LeaseError("The transition model diverged. Lower --dynamics-learning-rate.")
    dynamics = to_numpy(best).subset(elites.numpy())
    changes = steps.changes(held_out)
    misses = dynamics.raw(dynamics.gaussian(steps.inputs(held_out))[0]) - changes
    error, no_change = (float(np.square(x, dtype=float).sum(-1).mean()) for x in (misses, changes))
    if error >= no_change:
        warn(
            f"The transition model is no better than guessing that nothing changes: its error is "
            f"{error:.4g} against {no_change:.4g}. Do not trust its env or its estimates. Look for "
            "faulty values with `lease inspect`, or log more episodes."
        )
    return dynamics, {
        "steps": made,
        "held_out_rows": len(held_out),
        "held_out_error": error,
        "no_change_error": no_change,
        "elites": elites.tolist(),
        "key": dynamics_key(data, settings),
        "seed": seed,
    }
