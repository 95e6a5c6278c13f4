"""Holding new logs against older ones: whether they are of the same plant, and what they repeat."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from lease_envs.base.arrays import chunks
from lease_envs.base.errors import LeaseError
from lease_envs.data.assembly.holding import MAX_BRIDGED
from lease_envs.data.channels import Channel
from lease_envs.data.transitions import Transitions

_WINDOW = 32
"""This many steps in a row identify a place in the logs, where one step alone does not."""
_OTHER_SCALE = 20
"""Units differ by factors such as 57, 60, 100 and 1,000. One plant's peaks differ by far less."""
_ELSEWHERE = 4
"""A channel is of another plant if its smallest size is this many times its largest before."""
_TEMPERATURES = {
    "°F where the others are in °C": lambda values: (values - 32) / 1.8,
    "°C where the others are in °F": lambda values: values * 1.8 + 32,
    "kelvin where the others are in °C": lambda values: values - 273.15,
    "°C where the others are in kelvin": lambda values: values + 273.15,
}


def _plain_unit(unit: str) -> str:
    return unit.lower().replace("percent", "%").removeprefix("deg").strip("° ")


def require_same_units(old: Transitions, new: Transitions, names: tuple[str, str]) -> None:
    """Refuse logs that state other units. Their channels are in the same order."""
    for before, after in zip(_channels(old), _channels(new), strict=True):
        if before.unit and after.unit and _plain_unit(before.unit) != _plain_unit(after.unit):
            raise LeaseError(
                f"{before.name!r} is in {before.unit} in {names[0]}, and in {after.unit} in "
                f"{names[1]}. Convert it to one unit."
            )


def _channels(data: Transitions) -> tuple[Channel, ...]:
    return (*data.channels.readings, *data.channels.actions)


def require_same_ranges(old: Transitions, new: Transitions) -> None:
    """Refuse new logs in which a channel has values that the old plant cannot have."""
    before, after = (data.inputs(data.spread_rows(100_000)).T for data in (old, new))
    for channel, was, now in zip(_channels(old), before, after, strict=True):
        # A channel that never moved has shown no range, and a counter leaves its range by itself.
        if channel.idle or not np.ptp(now) or (np.diff(was) >= 0).all():
            continue
        if cause := _other_units(channel, was, now):
            raise LeaseError(
                f"{channel.name!r} runs from {now.min():.4g} to {now.max():.4g} in the new logs, "
                f"and from {was.min():.4g} to {was.max():.4g} in the build's. They seem to be "
                f"{cause}. Convert them to the build's units. If they are right, make a new build "
                "from both logs."
            )


def _other_units(channel: Channel, was: np.ndarray, now: np.ndarray) -> str:
    """Say how the new values fail to be in the old ones' units, or nothing if they may be."""
    old_sizes = abs(was[was != 0])
    new_sizes = abs(now)
    is_smaller = new_sizes.max() < np.quantile(old_sizes, 0.9) / _OTHER_SCALE
    is_smaller &= (old_sizes <= new_sizes.max()).mean() < 0.05
    if is_smaller or np.median(new_sizes) > _OTHER_SCALE * old_sizes.max():
        return "in other units"
    # A disturbance, such as the weather, may leave its earlier range altogether.
    if channel.role != "measured" or not (now.min() > was.max() or now.max() < was.min()):
        return ""
    low, high = np.quantile(was, [0.05, 0.95])
    for cause, converted in _TEMPERATURES.items():
        if low <= np.median(converted(now)) <= high:
            return f"in {cause}"
    is_far = new_sizes.min() > _ELSEWHERE * old_sizes.max()
    is_far |= _ELSEWHERE * new_sizes.max() < abs(was).min()
    return "in other units, or of another plant" if is_far else ""


def _values(data: Transitions, rows: np.ndarray) -> np.ndarray:
    return np.hstack([data.readings[rows], data.actions[rows]], dtype=float)


def resolutions(*logs: Transitions) -> np.ndarray:
    """Return the last decimal place [O + A] that all these logs give of each channel, or 0."""
    found = np.zeros(len(_channels(logs[0])))
    for data in logs:
        values = _values(data, data.spread_rows(1000))
        for size in 10.0 ** np.arange(-6, 1):
            is_rounded = abs(values - (values / size).round() * size) <= 1e-7 * abs(values)
            found = np.where(is_rounded.mean(axis=0) > 0.95, np.maximum(found, size), found)
    return found


def step_hashes(data: Transitions, resolution: np.ndarray) -> np.ndarray:
    """Return a hash [N] of each step's readings and action, rounded to the `resolution`."""
    hashes = np.zeros(len(data), np.uint64)
    for column, size in zip((*data.readings.T, *data.actions.T), resolution, strict=True):
        rounded = (column / size).round() if size else column
        hashes = hashes * np.uint64(1_000_003) ^ pd.util.hash_array(rounded + np.float32(0))
    return hashes


def repeated_steps(old: Transitions, new: Transitions) -> np.ndarray:
    """Mark the steps [N] of `new` that `old` has too, as exports of overlapping periods do.

    Steps are recognised by their values. A steady plant repeats single steps by chance, so two
    episodes must agree all the way from the later of their starts to the earlier of their ends.
    """
    resolution = resolutions(old, new)  # One export may have fewer decimals than the other.
    old_hashes = step_hashes(old, resolution)
    new_hashes = step_hashes(new, resolution)

    def agree(rows: np.ndarray, shift: int) -> bool:
        before = _values(old, rows + shift)
        return np.allclose(_values(new, rows), before, rtol=2e-7, atol=0.51 * resolution)

    repeated = np.zeros(len(new), bool)
    for old_episode, new_episode, shift in _alignments(old, new, old_hashes, new_hashes):
        start = max(new.episode_starts[new_episode], old.episode_starts[old_episode] - shift)
        end = min(new.episode_ends[new_episode], old.episode_ends[old_episode] - shift)
        # What was bridged or held can differ at the edges of an export.
        edge = MAX_BRIDGED if end - start > _WINDOW else 0
        inner = np.arange(start + edge, end - edge)
        if all(agree(inner[rows], shift) for rows in (slice(_WINDOW), *chunks(len(inner)))):
            repeated[start:end] = True
    return repeated


def _alignments(
    old: Transitions, new: Transitions, old_hashes: np.ndarray, new_hashes: np.ndarray
) -> Iterator[tuple[int, int, int]]:
    """Yield an old and a new episode that share steps, and the old row minus the new one."""
    for width in (1, _WINDOW):
        known, asked = (_windows(hashes, width) for hashes in (old_hashes, new_hashes))
        distinct, firsts = np.unique(known, return_index=True)
        places = pd.Index(distinct).get_indexer(pd.Index(asked))
        new_rows = np.flatnonzero(places >= 0)
        old_rows = firsts[places[new_rows]]
        found = np.c_[
            old.episode_of_row[old_rows], new.episode_of_row[new_rows], old_rows - new_rows
        ]
        alignments, counts = np.unique(found, axis=0, return_counts=True)
        # Of the many alignments by chance, only those with the most support are worth testing.
        most = 10 * (len(old.episode_ends) + len(new.episode_ends))
        yield from alignments[np.argsort(-counts, kind="stable")[:most]]


def _windows(hashes: np.ndarray, width: int) -> np.ndarray:
    """Return a hash of each stretch of `width` steps."""
    count = max(len(hashes) - width + 1, 0)
    windows = np.zeros(count, np.uint64)
    for offset in range(width):
        windows = windows * np.uint64(1_000_003) ^ hashes[offset : offset + count]
    return windows
