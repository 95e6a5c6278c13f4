"""Deciding what a channel's value is at the steps at which nothing was written for it.

A channel that is sampled at every step has lost those values. One that is sampled more slowly, or
written only when it changes, still has its last value.
"""

import numpy as np

from lease_envs.data.assembly.spacing import spacing

MAX_BRIDGED = 3
"""A channel that misses more of its samples in a row than this has no value there."""
_ENOUGH = 10
"""The number of cases from which a pattern counts as a habit of the logger."""


def is_two_state(values: np.ndarray) -> bool:
    is_off, is_on = values == 0, values == 1
    return bool(is_off.any() and is_on.any() and (is_off | is_on | ~np.isfinite(values)).all())


def lifetimes(
    places: np.ndarray,
    values: np.ndarray,
    joined: np.ndarray,
    silences: np.ndarray,
    coverage: float,
) -> np.ndarray | None:
    """Return for how many steps each of W written values holds, or None if none does.

    Args:
        places: [W]: when each value was written, in steps. It may fall between two.
        values: [W]: the values.
        joined: [W - 1]: whether a value and the next are readings of the same episode.
        silences: [W]: the steps until the next value, or until the end of the run.
        coverage: The share of all steps for which a value was written.
    """
    forever = np.full(len(places), np.inf)
    waits = np.diff(places)[joined]
    period, share = spacing(waits)
    is_on_steps = (abs(places - places.round()) < 1e-3).mean() > 0.75
    is_slow = period > 1.25 and share >= 0.75 and (len(waits) >= 3 or not is_on_steps)
    is_sampled = period <= 1.25 and share >= 0.5 and share * len(waits) >= _ENOUGH
    is_sampled |= is_on_steps and coverage >= 0.4 and bool((waits <= 1.25).any())
    if is_sampled and not is_slow:
        return forever if _skips_repeats(waits, values, joined) else None
    if is_two_state(values) or len(waits) < _ENOUGH:
        return forever
    if is_slow and not _never_repeats(values[np.isfinite(values)]):
        return np.where(silences <= (MAX_BRIDGED + 1.25) * period, np.inf, period - 1e-3)
    # A channel that changed often, and is then silent for far longer than ever, has died.
    second_longest = np.partition(silences, -2)[-2]
    has_died = (silences > _ENOUGH * second_longest) & (len(waits) >= 3 * _ENOUGH)
    return np.where(has_died, second_longest, np.inf)


def _never_repeats(values: np.ndarray) -> bool:
    """Return whether no value is written twice in a row, although by chance some would be (p <
    0.01)."""
    counts = np.unique(values, return_counts=True)[1]
    expected = (counts * (counts - 1)).sum() / max(len(values), 1)
    return bool(expected >= 5 and np.diff(values).all())


def _skips_repeats(waits: np.ndarray, values: np.ndarray, joined: np.ndarray) -> bool:
    """Return whether a channel with values at most steps lacks those at which it did not change.

    Otherwise they were lost. Then it would sometimes repeat a value, or it would have moved further
    over a hole than over a single step.
    """
    moves = abs(np.diff(np.where(np.isfinite(values), values, np.nan)))[joined]
    over_holes = moves[(waits > 1.5) & ~np.isnan(moves)]
    over_steps = moves[(waits <= 1.5) & ~np.isnan(moves)]
    if len(over_holes) < _ENOUGH or len(over_steps) < 2 or (over_steps == 0).any():
        return False
    error = np.sqrt(over_holes.var() / len(over_holes) + over_steps.var() / len(over_steps))
    if over_holes.mean() - over_steps.mean() > 2 * error:
        return False
    return len(over_holes) > len(moves) / 5 or _never_repeats(values[np.isfinite(values)])
