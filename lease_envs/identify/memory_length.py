"""Choosing the memory length (the model order) by held-out error over several steps.

Each length is tried with a quick ridge regression. It is linear in the history and has random
Fourier features of the present step, so that the history gets no credit for making up for a
nonlinearity.
"""

from dataclasses import replace

import numpy as np

from lease_envs.base.arrays import moments, ridge
from lease_envs.data.features import Features
from lease_envs.data.memory import Memory
from lease_envs.data.stepping import Stepper
from lease_envs.data.transitions import Transitions, spread

LENGTHS = (0, 1, 2, 4, 8, 12, 16, 20, 24, 32, 40, 48, 56)
ROWS = 40_000
STEPS_AHEAD = 20
STARTS = 600
FOURIER_FEATURES = 256
WORTH = 0.75
"""Memory must bring the error below this share of the error without memory."""
CLOSE = 0.15
CLEAR = 0.4
"""If the error stays above `CLOSE` standard deviations, it must fall to this share instead. The
history of a gait helps any model that is too simple for it, even where the present holds the whole
state."""
EXACT = 0.005
NEAR_BEST = 1.15
"""The shortest memory is chosen whose error is within this factor of the smallest error."""


def memory_length(data: Transitions) -> int:
    """Return the number of past steps that a model of these logs needs."""
    errors = errors_by_length(data)
    if not errors:
        return 0
    least = min(errors.values())
    if least > (WORTH if least < CLOSE else CLEAR) * errors[0]:
        return 0
    near_best = NEAR_BEST * least + 0.01 * errors[0]
    return min(length for length, error in errors.items() if error <= near_best)


def errors_by_length(data: Transitions) -> dict[int, float]:
    """Return the held-out error of each length, or nothing if the logs are too short to tell.

    If the present step alone predicts almost exactly, no longer memory is tried.
    """
    lengths = [length for length in LENGTHS if data.holds_past(length)]
    data = data.without_past().only(slice(ROWS))
    rows = np.flatnonzero(data.has_next)
    is_held_out = np.arange(len(data)) * 20 // len(data) % 4 == 3
    steps = min(STEPS_AHEAD, int(np.median(data.episode_lengths)) // 2)
    ends = data.episode_ends[data.episode_of_row[rows]]
    starts = rows[is_held_out[rows] & (rows + steps < ends)]
    train = rows[~is_held_out[rows]]
    errors = {}
    for length in lengths:
        width = Memory(replace(data.channels, memory=length)).width
        fits = len(train) >= 5 * (width + FOURIER_FEATURES)
        if fits and steps > 1 and len(starts) >= 50:
            tested = starts[spread(len(starts), STARTS)]
            errors[length] = _error(data.with_past(length), train, tested, steps)
        if errors.get(0, np.inf) < EXACT:
            break
    return errors


def _error(states: Transitions, train: np.ndarray, starts: np.ndarray, steps: int) -> float:
    """Return the root mean square error in standard deviations, without the worst 2% of starts.

    If some channels have set points, only those count.
    """
    stepper = Stepper.of(states)
    present = Features.for_dynamics(replace(states.channels, memory=0))
    width = len(states.channels.readings)
    sample = train[spread(len(train), 5000)]
    scalers = moments(stepper.features(states.inputs(sample)))
    present_scalers = moments(present(np.hstack([states.readings[sample], states.actions[sample]])))
    rng = np.random.default_rng(0)
    frequencies = (
        rng.standard_normal((len(present), FOURIER_FEATURES), np.float32) / len(present) ** 0.5
    )
    phases = rng.uniform(0, 2 * np.pi, FOURIER_FEATURES).astype(np.float32)

    def regressors(observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        linear = (stepper.features(np.hstack([observations, actions])) - scalers[0]) / scalers[1]
        now = present(np.hstack([observations[:, :width], actions]))
        fourier = np.cos((now - present_scalers[0]) / present_scalers[1] @ frequencies + phases)
        return np.hstack([linear, 0.1 * fourier, np.ones_like(linear[:, :1])])

    memory = stepper.memory
    changes = memory.changes(states.observations[train], states.next_observations[train])
    weights = ridge(regressors(states.observations[train], states.actions[train]), changes, 1e-5)
    scale = moments(states.readings[sample])[1][states.channels.measured]
    observations = states.observations[starts]
    channels = states.channels
    watched = [c in channels.setpoints or not channels.setpoints for c in channels.measured]
    squares = []
    for rows in starts + np.arange(steps)[:, None]:
        actions = states.actions[rows]
        change = regressors(observations, actions) @ weights
        observations = stepper.advance(observations, actions, change, rows)
        errors = memory.changes(states.next_observations[rows], observations) / scale
        squares.append((errors[:, watched] ** 2).mean(axis=1))
    by_start = np.sort(np.mean(squares, axis=0))
    return float(by_start[: int(0.98 * len(by_start))].mean() ** 0.5)
