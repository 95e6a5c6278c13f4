"""How evenly instants are spaced: their period, their gaps, and those that fall between steps."""

from typing import NamedTuple

import numpy as np

from lease_envs.data.transitions import spread

GAP = 1.75
"""A step that takes this many times the usual one has missed a sample."""
_BLOCK = 25
_OTHER_RATE = 1.4


class Spacing(NamedTuple):
    period: float
    """The median interval. It is NaN if there is none."""
    share: float
    """The share of the intervals that are within a quarter of it."""


def spacing(intervals: np.ndarray) -> Spacing:
    """Measure the intervals between instants. Zeros and NaN are ignored."""
    intervals = intervals[abs(intervals) > 0]
    sample = intervals[spread(len(intervals), 20_000)]
    if not (sample > 0).any():
        return Spacing(np.nan, 0.0)
    period = float(np.quantile(sample[sample > 0], 0.5, method="lower"))
    return Spacing(period, float((abs(sample - period) <= period / 4).mean()))


def other_rate(intervals: np.ndarray, period: float) -> tuple[int, float] | None:
    """Find a stretch of instants with another period. Returns its position and that period."""
    places = np.flatnonzero(intervals > 0)
    blocks = intervals[places[: len(places) // _BLOCK * _BLOCK]].reshape(-1, _BLOCK)
    # Both quartiles must be off, so that neither jitter nor a few lost samples count.
    low, middle, high = np.sort(blocks, axis=1)[:, [_BLOCK // 4, _BLOCK // 2, -_BLOCK // 4]].T
    odd = np.flatnonzero((low > _OTHER_RATE * period) | (high < period / _OTHER_RATE))
    return (int(places[odd[0] * _BLOCK]), float(middle[odd[0]])) if odd.size else None


def on_steps(instants: np.ndarray, period: float) -> np.ndarray:
    """Mark the sorted instants that are steps, as against events that were logged between them."""
    kept = np.ones(len(instants), bool)
    short = np.flatnonzero(np.diff(instants) < period / GAP)
    for place in np.union1d(short, short + 1):
        before = place - 1
        while before >= 0 and not kept[before]:
            before -= 1
        since = instants[place] - instants[before] if before >= 0 else np.inf
        following = instants[place + 1 : place + 3] - instants[place]
        if since > GAP * period:  # The first of a stretch is an event if the next two are in step.
            kept[place] = len(following) < 2 or abs(np.diff(following)[0] - period) > period / 10
            kept[place] |= not following.size or following[0] >= period / GAP
        else:
            next_is_nearer = following.size and abs(since + following[0] - period) < abs(
                since - period
            )
            kept[place] = since >= period / GAP and not next_is_nearer
    return kept


def find_gaps(intervals: np.ndarray, period: float) -> np.ndarray:
    """Mark the intervals in which a sample is missing, or in which time runs back."""
    gaps = (intervals > GAP * period) | (intervals < 0)
    # A clock that runs a little slow, stamped in whole seconds, skips one at regular distances.
    skips = np.flatnonzero(intervals == 2) if period == 1 else np.zeros(0, int)
    distances = np.diff(skips)
    if (
        len(skips) > 2
        and (abs(distances - np.median(distances)) <= 1 + distances / 10).mean() > 0.8
    ):
        gaps[skips] = False
    return gaps


def rate_of(intervals: np.ndarray) -> float | None:
    """Return the steps a second, from intervals that hold no gaps."""
    intervals = intervals[intervals >= 0]
    return float(f"{1 / intervals.mean():.4g}") if intervals.any() else None
