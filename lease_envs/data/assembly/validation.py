"""Refusing values that are not finite, and warning of likely sentinel values."""

import re

import numpy as np

from lease_envs.base.arrays import chunks, column_range
from lease_envs.base.errors import LeaseError, warn
from lease_envs.data.transitions import Transitions

_SENTINEL = re.compile(r"9{3,}(\.9+)?|3276[78]|65535|2\.14748e\+09|4\.29497e\+09|.*e\+[1-3]\d")


def all_finite(values: np.ndarray) -> bool:
    return all(np.isfinite(values[rows]).all() for rows in chunks(len(values)))


def check_finite(data: Transitions) -> None:
    channels = {
        "observations": data.observation_names,
        "actions": data.action_names,
        "next_observations": data.observation_names,
        "rewards": ["reward"],
    }
    for field, names in channels.items():
        if (values := getattr(data, field)) is not None and not all_finite(values):
            row, channel = np.argwhere(~np.isfinite(values.reshape(len(data), -1)))[0]
            episode, step = data.source_numbers(row)
            raise LeaseError(
                f"The {field} of episode {episode} hold NaN, infinity or a value too large for "
                f"float32 at step {step}, in {names[channel]}. Repair or remove that episode."
            )


def _stands_apart(value: float, values: np.ndarray, ends: tuple[float, float]) -> bool:
    """Return whether `value`, one of the column's two extremes, is far from everything between
    them."""
    if not (rest := values[(values > ends[0]) & (values < ends[1])]).size:
        rest = values[values != value]
    if not rest.size:
        return False
    low, high = float(rest.min()), float(rest.max())
    distance = max(low - value, value - high)
    if _SENTINEL.fullmatch(f"{abs(value):g}"):
        return distance > 3 * (high - low)
    return distance > 100 * max(high - low, abs(low), abs(high)) > 0 and high > low


def warn_of_sentinels(data: Transitions) -> None:
    """Warn of numbers such as -9999, which loggers write for a failed reading and which ruin a
    model."""
    sample = data.spread_rows(1024)
    found = []
    for values, names in (
        (data.observations, data.observation_names),
        (data.actions, data.action_names),
    ):
        columns = zip(names, values.T, values[sample].T, *column_range(values), strict=True)
        for name, column, some, low, high in columns:
            for value in (float(low), float(high)):
                if all(_stands_apart(value, part, (low, high)) for part in (some, column)):
                    rows = np.flatnonzero(column == value)
                    episode, step = data.source_numbers(rows[0])
                    found.append(
                        f"{name!r} is {value:g} in {len(rows):,} of {len(data):,} rows (first: row "
                        f"{rows[0]}, which is episode {episode}, step {step})"
                    )
    if found:
        more = f", and {len(found) - 3} more like these" if len(found) > 3 else ""
        warn(
            f"{'; '.join(found[:3])}{more}, far from all other values. If that marks a failed "
            "reading, it will spoil the models: remove those steps, or in a table empty the cells."
        )
