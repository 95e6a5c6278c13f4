"""Choosing the memory length (the model order) by the held-out error of one step.

Several steps with the logged actions would not do: under feedback, later actions have seen the
disturbances that the model missed. The regression is linear in the history and has random Fourier
features of the present step, so that the history gets no credit for making up for a nonlinearity.
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from lease_envs.data.features import Features
from lease_envs.data.memory import Memory
from lease_envs.data.transitions import Transitions, spread
from lease_envs.identify.regression import (
    EXACT,
    FOURIER_FEATURES,
    MATERIAL,
    ROWS_A_REGRESSOR,
    Regression,
    fourier_features,
    gain,
)

LENGTHS = (0, 1, 2, 4, 8, 12, 16, 20, 24, 32, 40, 48, 56)
ROWS = 20_000
CLEAR = 0.75
"""Without a set point or a disturbance, a memory must remove this share of the error. The history
of a gait helps any model that is too simple for it, even if the present holds the whole state."""


def memory_length(data: Transitions) -> int:
    """Return a memory that no longer one improves on significantly.

    It is 0 unless the history's gain is material by more than its standard error. Where the whole
    state is observed, a history only teaches a clone to repeat its last action.
    """
    residuals = residuals_by_length(data)
    if len(residuals) < 2:
        return 0
    best = min(residuals.values(), key=lambda found: np.log(found.var(axis=0) + EXACT).sum())
    shares, errors = gain(residuals[0], best, EXACT)
    is_material = (shares - errors > MATERIAL).any()
    if not (is_material if data.channels.is_plant else shares.mean() > CLEAR):
        return 0

    def is_enough(length: int) -> bool:
        lost = gain(residuals[length], best, EXACT)
        return bool((lost.share <= np.maximum(lost.error, MATERIAL / 5)).all())

    lengths = [*residuals]
    shortest = next(filter(is_enough, lengths))
    # Where there is noise, too few lags bias an action's effect long before they raise the error.
    spare = bool(shortest and best.var(axis=0).max() > MATERIAL)
    return lengths[min(lengths.index(shortest) + spare, len(lengths) - 1)]


def residuals_by_length(data: Transitions) -> dict[int, np.ndarray]:
    """Return the held-out residuals [rows, P] of each length that the logs are long enough for.

    They are of the measured channels' next change, in its standard deviations.
    """
    channels = replace(data.channels, memory=0)
    measured = channels.measured
    known = np.flatnonzero(data.has_next)
    signals = len(measured) + data.actions.shape[1]

    def is_affordable(length: int) -> bool:
        rows = min(int(np.count_nonzero(data.ages[known] >= length)), ROWS)
        width = (length + 1) * signals + FOURIER_FEATURES
        enough = max(ROWS_A_REGRESSOR * width, min(len(known), ROWS) / 2)
        return data.holds_past(length) and rows >= enough

    if not (lengths := [*filter(is_affordable, LENGTHS)]):
        return {}
    rows = known[data.ages[known] >= lengths[-1]]
    rows = rows[spread(len(rows), ROWS)]
    memory = Memory(channels)
    readings = data.readings
    present = Features.for_dynamics(channels)(np.hstack([readings[rows], data.actions[rows]]))
    groups: dict[Hashable, np.ndarray] = {0: present}
    for lag in range(1, lengths[-1] + 1):
        changes = memory.changes(readings[rows - lag], readings[rows - lag + 1])
        groups[lag] = np.hstack([changes, data.actions[rows - lag]])
    targets = memory.changes(readings[rows], data.next_observations[rows]).astype(float)
    targets /= np.where(targets.std(axis=0) > 0, targets.std(axis=0), 1)
    regression = Regression(groups, {"mixed": fourier_features(present)}, one_step=True)
    return {n: regression.residuals(["mixed", *range(n + 1)], targets) for n in lengths}
