"""Fitting the transition ensemble (line 2 of Algorithm 1) and the termination rule."""

import warnings
from collections.abc import Callable
from dataclasses import asdict

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from lease_envs.base.arrays import chunks, column_range, moments, new_layers
from lease_envs.base.errors import LeaseError, LeaseWarning
from lease_envs.base.files import fingerprint
from lease_envs.data.transitions import Transitions
from lease_envs.learning.devices import CPU, hidden_type
from lease_envs.learning.dynamics import (
    Dynamics,
    DynamicsRecord,
    Termination,
    TerminationRecord,
    dynamics_loss,
    split_rows,
)
from lease_envs.learning.settings import DynamicsSettings, Settings
from lease_envs.learning.training import minimise, to_numpy, to_tensors, with_hidden_type

MAX_HELD_OUT_ROWS = 4096
PATIENCE = 5
"""Training stops when no member's held-out error has fallen by 1% in this many checks."""
PATIENT_STEPS = 3000
"""Tuned training also waits this long, since a falling rate brings most of its gain at the end."""
RANGE_MARGIN = 2.0
"""How far a predicted state may leave the data's range, in widths of that range."""
EARLY_STEPS, EARLY_SHARE, EARLY_BOOST = 30, 0.25, 10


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


def _untrained(
    data: Transitions, rows: np.ndarray, settings: DynamicsSettings, rng: np.random.Generator
) -> Dynamics:
    inputs, changes = data.inputs(rows), data.next_observations[rows] - data.observations[rows]
    hidden = [settings.dynamics_width] * settings.dynamics_depth
    sizes = [inputs.shape[1], *hidden, 2 * changes.shape[1]]
    extremes = np.vstack([column_range(data.observations), column_range(data.next_observations)])
    low, high = column_range(extremes)
    margin = np.where(low < high, RANGE_MARGIN * (high - low), 1e-3 * (1 + np.abs(high)))
    change_mean, change_std = moments(changes)
    # A value that never changes must not drift by the noise of a unit deviation.
    change_std = np.where(np.ptp(changes, axis=0) > 0, change_std, 1e-4 * margin)
    weights, biases = new_layers(settings.dynamics_members, sizes, rng)
    if settings.dynamics_training == "tuned":  # Else the signal fades in each layer of SiLUs.
        weights[:-1] = [2 * weight for weight in weights[:-1]]
    return Dynamics(
        weights, biases, *moments(inputs),
        change_mean, change_std, low - margin, high + margin,
    )  # fmt: skip


def fit_dynamics(
    data: Transitions, settings: DynamicsSettings, seed: int, device: torch.device = CPU
) -> tuple[Dynamics, DynamicsRecord]:
    """The elites, and a record of their errors on held-out episodes."""
    rng = Settings(seed).stream("dynamics")
    train, held_out = split_rows(data, rng)
    held_out = rng.choice(held_out, min(len(held_out), MAX_HELD_OUT_ROWS), replace=False)
    start = _untrained(data, data.spread_rows(200_000), settings, rng)
    model, best = to_tensors(start, device), to_tensors(start, device)

    dtype = hidden_type(settings.dynamics_precision, device)

    def batch(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        change = data.next_observations[rows] - data.observations[rows]
        target = (change - start.change_mean) / start.change_std
        return torch.from_numpy(data.inputs(rows)).to(device), torch.from_numpy(target).to(device)

    tuned, shape = settings.dynamics_training == "tuned", (model.size, settings.dynamics_batch_size)
    draw = row_sampler(data, train, shape, rng) if tuned else lambda: rng.choice(train, shape)

    def loss() -> torch.Tensor:
        inputs, target = batch(draw())
        mean, log_variance = with_hidden_type(model, dtype).gaussian(inputs)
        return dynamics_loss(mean, log_variance, target, settings.dynamics_loss == "weighted")

    test_inputs, test_target = batch(held_out)
    best_errors, last_gain = torch.full((model.size,), torch.inf, device=device), 0
    interval = int(np.clip(len(train) // settings.dynamics_batch_size, 100, 5000))
    patience = max(PATIENCE * interval, PATIENT_STEPS * tuned)

    @torch.no_grad()
    def keep_best(step: int) -> bool:
        nonlocal last_gain
        if step % interval and step < settings.dynamics_steps:
            return False
        errors = (model.gaussian(test_inputs)[0] - test_target).square().mean(2)
        # One held-out episode in which the robot flips would decide the mean, and no training
        # lowers its error. An early, poor checkpoint would then pass for the best.
        errors = errors.sort().values[:, len(held_out) // 2] if tuned else errors.mean(1)
        last_gain = step if (errors < 0.99 * best_errors).any() else last_gain
        better = errors < best_errors
        kept = [best_errors, *best.weights, *best.biases]
        for old, new in zip(kept, [errors, *model.weights, *model.biases], strict=True):
            old.copy_(new.where(better.view(-1, *[1] * (new.ndim - 1)), old))
        return step - last_gain >= patience

    steps = minimise(
        loss, model, settings.dynamics_steps, settings.dynamics_learning_rate,
        "Transition model", settings.dynamics_decay, keep_best,
        warm_up=min(settings.dynamics_steps // 30, 100) * tuned,
    )  # fmt: skip
    elites = best_errors.argsort()[: settings.dynamics_elites].cpu()
    if not best_errors[elites].isfinite().all():
        raise LeaseError("The transition model diverged. Lower --dynamics-learning-rate.")
    dynamics = to_numpy(best).subset(elites.numpy())
    still = data.next_observations[held_out] - data.observations[held_out]
    miss = dynamics.advance(0, dynamics.gaussian(data.inputs(held_out))[0]) - still
    error, no_change = (float(np.square(x, dtype=float).sum(axis=-1).mean()) for x in (miss, still))
    if error >= no_change:
        warnings.warn(
            f"The transition model is no better than guessing that nothing changes: its error is "
            f"{error:.4g} against {no_change:.4g}. Do not trust its env or its estimates. Look for "
            "faulty values with `lease inspect`, or log more episodes.",
            LeaseWarning,
            stacklevel=2,
        )
    return dynamics, {
        "steps": steps,
        "held_out_rows": len(held_out),
        "held_out_error": error,
        "no_change_error": no_change,
        "elites": elites.tolist(),
        "key": fingerprint(data.fingerprint, asdict(settings)),
        "seed": seed,
    }


NEAR_END = 5
"""Steps this close to an end are drawn as often as the ends: they show where the border lies."""


def fit_termination(
    data: Transitions,
    dynamics: Dynamics,
    rng: np.random.Generator,
    steps: int = DynamicsSettings.termination_steps,
) -> tuple[Termination | None, TerminationRecord]:
    """None if no logged episode terminates. The record scores the rule on its training data."""
    ends = np.flatnonzero(data.terminations)
    others = np.flatnonzero(~data.terminations & data.has_next)
    if not len(ends) or not len(others):
        return None, {"rule": "none"}
    finals = data.next_observations[ends]
    for part in chunks(len(ends)):  # Where the log omits the final state, predict it.
        rows = ends[part]
        change = dynamics.gaussian(data.inputs(rows))[0].mean(0)
        predicted = dynamics.advance(data.observations[rows], change)
        finals[part] = np.where(data.has_next[rows, None], finals[part], predicted)
    near = np.intersect1d(ends[:, None] - np.arange(1, NEAR_END + 1), others)
    near = near if len(near) else others
    scalers = moments(data.observations[data.spread_rows(200_000)])
    model = to_tensors(Termination(*new_layers(1, [finals.shape[1], 64, 64, 1], rng), *scalers))
    targets = (torch.arange(384) < 64).float()

    def loss() -> torch.Tensor:
        rows = np.concatenate([rng.choice(near, 64), rng.choice(others, 256)])
        states = np.concatenate([rng.choice(finals, 64), data.next_observations[rows]])
        return binary_cross_entropy_with_logits(model.logits(torch.from_numpy(states)), targets)

    minimise(loss, model, steps, 3e-3, "Termination rule", decay=True)
    rule = to_numpy(model)
    sample = data.next_observations[rng.choice(others, 50_000)]
    return rule, {
        "rule": "learned",
        "ends_found": float(rule(finals[:50_000]).mean()),
        "false_ends_per_step": float(rule(sample).mean()),
    }
