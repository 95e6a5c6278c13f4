"""A test of Granger causality: whether the rest of the plant helps to predict a channel."""

from typing import NamedTuple

import numpy as np

from lease_envs.base.arrays import moments, ridge
from lease_envs.data.memory import shortest
from lease_envs.data.transitions import Transitions, spread

ROWS = 12_000
SPANS = (1, 3, 8, 20, 35, 55)
"""The history is summarised by its mean over each of these numbers of steps."""
AHEAD = (1, 5, 20)
FOURIER_FEATURES = 96
BLOCKS = 10
ROWS_A_REGRESSOR = 10
CLEAR = 0.25
"""If the linear model explains this share, the nonlinear test is skipped."""


class Dependence(NamedTuple):
    """The share of a channel's autoregression error that the other channels explain."""

    next_step: float
    at_most: float
    """The largest such share over all horizons."""


def _held_out_error(inputs: np.ndarray, targets: np.ndarray, blocks: int = BLOCKS) -> np.ndarray:
    """Return ridge regression's mean squared error [T], by two-fold blocked cross-validation."""
    x = np.column_stack([inputs, np.ones(len(inputs))]).astype(np.float32)
    halves = np.arange(len(x)) * blocks // len(x) % 2
    errors = np.empty_like(targets)
    for half in (0, 1):
        train = halves != half
        weights = ridge(x[train], targets[train], 1e-4)
        errors[~train] = (x[~train] @ weights - targets[~train]) ** 2
    return errors.mean(axis=0)


def _fourier_features(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    frequencies = (
        rng.standard_normal((values.shape[1], FOURIER_FEATURES)) * 1.5 / values.shape[1] ** 0.5
    )
    return np.cos(values @ frequencies + rng.uniform(0, 2 * np.pi, FOURIER_FEATURES)).astype(
        np.float32
    )


def _standardised(values: np.ndarray) -> np.ndarray:
    mean, std = moments(values)
    return ((values - mean) / std).clip(-10, 10)


def _summaries(values: np.ndarray, rows: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """Return [rows, channels, 1 + spans]: the present value, and each span's mean minus it."""
    present = values[rows]
    total = np.zeros_like(present)
    columns = [present]
    for lag in range(1, SPANS[-1] + 1):
        total += values[rows - np.minimum(lag, ages[rows])] - present
        if lag in SPANS:
            columns.append(total / lag)
    stacked = np.stack(columns, axis=-1)
    return _standardised(stacked.reshape(len(rows), -1)).reshape(stacked.shape)


def dependence(data: Transitions, columns: list[int]) -> dict[int, Dependence]:
    """Measure how much each of `columns` depends on the other ones and on the actions.

    The result is empty if the logs are too short to tell.
    """
    rows = np.flatnonzero(data.has_next)
    rows = rows[spread(len(rows), ROWS)]
    count = (len(columns) + data.actions.shape[1]) * (len(SPANS) + 1) + 2 * FOURIER_FEATURES
    if len(rows) < ROWS_A_REGRESSOR * count:
        return {}
    rng = np.random.default_rng(0)
    readings = _summaries(data.observations[:, columns], rows, data.ages)
    everything = np.hstack([readings, _summaries(data.actions, rows, data.ages)])
    targets = np.stack([_futures(data, rows, column) for column in columns], axis=1)
    flat = everything.reshape(len(rows), -1)
    linear_errors = _held_out_error(flat, targets.reshape(len(rows), -1)).reshape(len(columns), -1)
    # One-step innovations are uncorrelated, so here the folds can alternate by row. That finds
    # dependence which blocks miss when there are only a few long episodes that differ.
    next_errors = _held_out_error(flat, targets[:, :, 0], blocks=len(rows))
    ages = np.log1p(data.ages[rows])[:, None] / 3  # Set points often change by the clock.
    nonlinear = _fourier_features(everything[:, :, 0], rng)

    found = {}
    for place, column in enumerate(columns):
        future = targets[:, place]
        floor = 1e-3 * future.var(axis=0) + 1e-12
        own = np.hstack([readings[:, place], ages])
        next_alone = _held_out_error(own, future[:, :1], blocks=len(rows))[0]
        # For a drifting channel, a linear model or the mean can beat the nonlinear one.
        simple = np.minimum(_held_out_error(own, future), future.var(axis=0))
        own = np.hstack([own, _fourier_features(own[:, [0, 1, -1]], rng)])
        alone = np.minimum(_held_out_error(own, future), simple)
        shares = (alone - linear_errors[place]) / (alone + floor)
        shares[0] = max(shares[0], (next_alone - next_errors[place]) / (next_alone + floor[0]))
        if shares.max() < CLEAR:
            others = np.delete(everything, place, axis=1).reshape(len(rows), -1)
            others = np.hstack([others, nonlinear])
            # The null model has the same regressors, shifted in time, so it overfits as much.
            null_model = _held_out_error(
                np.hstack([own, np.roll(others, len(rows) // 3, axis=0)]), future
            )
            helped = _held_out_error(np.hstack([own, others]), future)
            # The null model can be poor by chance, so its error is capped at the expected one.
            usual = alone * (1 + 2 * others.shape[1] / len(rows))
            baseline = np.minimum(null_model, usual)
            shares = np.maximum(shares, (baseline - helped) / (baseline + floor))
        found[column] = Dependence(next_step=float(shares[0]), at_most=float(shares.max()))
    return found


def _futures(data: Transitions, rows: np.ndarray, column: int) -> np.ndarray:
    """Return [rows, 4]: the channel's change over each horizon, and whether it changes at once."""
    last = data.episode_ends[data.episode_of_row[rows]] - 1
    later = [data.next_observations[np.minimum(rows + span - 1, last), column] for span in AHEAD]
    moves = np.column_stack(later) - data.observations[rows, column, None]
    moves = shortest(moves, data.channels.turns.get(column))
    return np.column_stack([moves, moves[:, 0] != 0]).astype(np.float32)
