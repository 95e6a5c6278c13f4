"""Holding the model to the values that the logs allow: switches, counters and saturation."""

from dataclasses import replace

import numpy as np

from lease_envs.data.transitions import Transitions, spread
from lease_envs.dynamics.ensemble import Dynamics
from lease_envs.identify.regression import (
    ROWS_A_REGRESSOR,
)


def _whole_steps(data: Transitions) -> np.ndarray:
    """Return [3, P]: the size of each switch's or counter's steps, and its least and greatest
    change. The size is 0 for any other channel."""
    found = np.zeros((3, len(data.channels.measured)), np.float32)
    sample = data.readings[data.spread_rows(1000)]
    for place, column in enumerate(data.channels.measured):
        if (sample[:, column] % 1).any():
            continue
        before, after = (x[data.has_next, column] for x in (data.readings, data.next_observations))
        levels = np.unique([before, after])
        changes = after - before
        counts = not (levels % 1).any() and (after[changes < 0] == levels[0]).all()
        if len(levels) == 2 or (counts and len(levels) > 2):
            size = np.ptp(levels) if len(levels) == 2 else 1
            found[:, place] = size, min(changes.min(), 0), changes.max()
    return found


def _saturating(data: Transitions, model: Dynamics) -> Dynamics:
    """Stop each channel at any end of its range where the logs pile up, as an empty store does."""
    bounds = np.array([model.low, model.high])
    rows = np.flatnonzero(data.has_next)
    sample = data.next_observations[rows[spread(len(rows), 100_000)]]
    for place, column in enumerate(data.channels.measured):
        levels, counts = np.unique(sample[:, column], return_counts=True)
        logged = data.readings[:, column]
        for end, is_extreme in ((0, levels[0] <= logged.min()), (-1, levels[-1] >= logged.max())):
            others = np.delete(counts, end).max(initial=len(sample) // 1000)
            if is_extreme and len(levels) > 2 and counts[end] > ROWS_A_REGRESSOR * others:
                bounds[end, place] = levels[end]
    return replace(model, low=bounds[0], high=bounds[1])


def on_logged_levels(data: Transitions, model: Dynamics) -> Dynamics:
    """Keep each switch at one of its two values, each counter whole, and each store in range."""
    if data.channels.is_plant:
        model = _saturating(data, model)
    if not (whole := _whole_steps(data))[0].any():
        return model
    values = data.readings[:, data.channels.measured]
    least, greatest = values.min(axis=0), values.max(axis=0)
    is_switch = (whole[0] > 0) & (greatest - least == whole[0])
    low = np.where(whole[0] > 0, least, model.low)
    high = np.where(is_switch, greatest, np.where(whole[0] > 0, model.high // 1, model.high))
    return replace(model, whole_steps=whole, low=low, high=high)
