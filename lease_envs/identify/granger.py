"""Whether a channel answers to the rest of the plant: a test in the manner of Granger's."""

from typing import NamedTuple

import numpy as np

from lease_envs.base.arrays import moments, ridge
from lease_envs.data.memory import shortest
from lease_envs.data.transitions import Transitions, spread

ROWS = 12_000
SPANS = (1, 3, 8, 20, 35, 55)
"""The past is summed up as the mean over each of these numbers of steps."""
AHEAD = (1, 5, 20)
WAVES = 96
BLOCKS = 10
ROWS_A_REGRESSOR = 10
CLEAR = 0.25
"""A share that a linear fit shows needs no closer look."""


class Dependence(NamedTuple):
    """Shares of what a channel's own past leaves unpredicted, which the rest predicts."""

    next_step: float
    at_most: float


def _error(inputs: np.ndarray, targets: np.ndarray, blocks: int = BLOCKS) -> np.ndarray:
    """[T]: the mean squared error of ridge regression, on the blocks that it was not fitted to."""
    x = np.column_stack([inputs, np.ones(len(inputs))]).astype(np.float32)
    halves = np.arange(len(x)) * blocks // len(x) % 2
    errors = np.empty_like(targets)
    for half in (0, 1):
        train = halves != half
        weights = ridge(x[train], targets[train], 1e-4)
        errors[~train] = (x[~train] @ weights - targets[~train]) ** 2
    return errors.mean(axis=0)


def _waves(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    frequencies = rng.standard_normal((values.shape[1], WAVES)) * 1.5 / values.shape[1] ** 0.5
    return np.cos(values @ frequencies + rng.uniform(0, 2 * np.pi, WAVES)).astype(np.float32)


def _standardised(values: np.ndarray) -> np.ndarray:
    mean, std = moments(values)
    return ((values - mean) / std).clip(-10, 10)


def _summaries(values: np.ndarray, rows: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """[rows, channels, 1 + spans]: the present, and how the mean of each span differs from it."""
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
    """How far each of `columns` answers to the other ones and to the actions. A channel is left
    out if the logs are too short to tell."""
    rows = np.flatnonzero(data.has_next)
    rows = rows[spread(len(rows), ROWS)]
    count = (len(columns) + data.actions.shape[1]) * (len(SPANS) + 1) + 2 * WAVES
    if len(rows) < ROWS_A_REGRESSOR * count:
        return {}
    rng = np.random.default_rng(0)
    readings = _summaries(data.observations[:, columns], rows, data.ages)
    everything = np.hstack([readings, _summaries(data.actions, rows, data.ages)])
    targets = np.stack([_futures(data, rows, column) for column in columns], axis=1)
    flat = everything.reshape(len(rows), -1)
    linear_errors = _error(flat, targets.reshape(len(rows), -1)).reshape(len(columns), -1)
    # One step's surprise says nothing of the next one's, so here rows can alternate. That finds
    # what blocks miss in a few long and unlike episodes.
    next_errors = _error(flat, targets[:, :, 0], blocks=len(rows))
    ages = np.log1p(data.ages[rows])[:, None] / 3  # Set points often change by the clock.
    waves = _waves(everything[:, :, 0], rng)

    found = {}
    for place, column in enumerate(columns):
        future = targets[:, place]
        floor = 1e-3 * future.var(axis=0) + 1e-12
        own = np.hstack([readings[:, place], ages])
        next_alone = _error(own, future[:, :1], blocks=len(rows))[0]
        # Of a channel that drifts, the best guess can be a simple one, or none.
        simple = np.minimum(_error(own, future), future.var(axis=0))
        own = np.hstack([own, _waves(own[:, [0, 1, -1]], rng)])
        alone = np.minimum(_error(own, future), simple)
        shares = (alone - linear_errors[place]) / (alone + floor)
        shares[0] = max(shares[0], (next_alone - next_errors[place]) / (next_alone + floor[0]))
        if shares.max() < CLEAR:
            others = np.delete(everything, place, axis=1).reshape(len(rows), -1)
            others = np.hstack([others, waves])
            # More regressors cost accuracy by themselves, so the rival has as many, out of step.
            rival = _error(np.hstack([own, np.roll(others, len(rows) // 3, axis=0)]), future)
            helped = _error(np.hstack([own, others]), future)
            # Either baseline can be poor by chance, so the rival counts only as far as is usual.
            usual = alone * (1 + 2 * others.shape[1] / len(rows))
            baseline = np.minimum(rival, usual)
            shares = np.maximum(shares, (baseline - helped) / (baseline + floor))
        found[column] = Dependence(next_step=float(shares[0]), at_most=float(shares.max()))
    return found


def _futures(data: Transitions, rows: np.ndarray, column: int) -> np.ndarray:
    """[rows, 4]: how the channel moves over each span ahead, and whether it moves at once."""
    last = data.episode_ends[data.episode_of_row[rows]] - 1
    later = [data.next_observations[np.minimum(rows + span - 1, last), column] for span in AHEAD]
    moves = np.column_stack(later) - data.observations[rows, column, None]
    moves = shortest(moves, data.channels.turns.get(column))
    return np.column_stack([moves, moves[:, 0] != 0]).astype(np.float32)
