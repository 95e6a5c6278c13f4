"""Pairing channels for display: each loop with its actuator, and each x with its y and heading.

No model depends on these pairs.
"""

import re

import numpy as np

from lease_envs.base.arrays import moments
from lease_envs.data.channels import TARGET, Channels
from lease_envs.data.transitions import Transitions

MAX_PATHS = 3
FOLLOWS = 0.9
"""The correlation above which an action is a reading's target position."""
_X = re.compile(r"(?<![A-Za-z])[xX](?![A-Za-z])|(?<=[a-z])X$")
_HEADING = re.compile("angle|heading|theta|yaw", re.IGNORECASE)
_NO_POSITION = re.compile(
    r"vel|speed|acc|gyr|quat|rot|ori|ang|force|torque|(?<![a-z])[vdqw].?x", re.IGNORECASE
)


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    left, right = ((values - moments(values)[0]) / moments(values)[1] for values in (first, second))
    return left.T @ right / len(left)


def actuators(data: Transitions) -> dict[int, int]:
    """Map each controlled variable to the action that correlates most with its set point error."""
    loops = dict(data.channels.loops)
    if not loops or data.discrete:
        return {}
    rows = data.spread_rows(20_000)
    rows = rows[data.ages[rows] > 0]
    steps = data.inputs(rows) - data.inputs(rows - 1)
    setpoints = np.array([*loops.values()])
    gaps = steps[:, [*loops]] - steps[:, setpoints] * (setpoints != TARGET)
    strengths = abs(_correlations(gaps, steps[:, -data.actions.shape[1] :]))
    found = {}
    for _ in range(min(strengths.shape)):
        loop, action = np.unravel_index(strengths.argmax(), strengths.shape)
        found[[*loops][loop]] = int(action)
        strengths[loop] = -1
        strengths[:, action] = -1
    return found


def planar_pairs(data: Transitions) -> list[tuple[int, int]]:
    """Find the readings that are x and y coordinates, by their names or else by the actions."""
    return (_by_name(data.channels.reading_names) or _by_targets(data))[:MAX_PATHS]


def heading(channels: Channels, x: int, y: int) -> int | None:
    """Find the angle of the thing at columns `x` and `y`, by its name or as the next column."""
    if x >= len(channels.readings):
        return None
    names = channels.reading_names
    stem = _X.sub("", names[x]).lower()
    named = (c for c in channels.turns if _HEADING.sub("", names[c], count=1).lower() == stem)
    following = max(x, y) + 1
    return next(named, following if following in channels.turns else None)


def _by_name(names: tuple[str, ...]) -> list[tuple[int, int]]:
    pairs = []
    for column, name in enumerate(names):
        other = _X.sub(lambda found: "y" if found[0] == "x" else "Y", name)
        if other != name and other in names and not _NO_POSITION.search(name):
            pairs.append((column, names.index(other)))
    return pairs


def _by_targets(data: Transitions) -> list[tuple[int, int]]:
    """Find coordinates where the two actions are a target position, which two readings follow.

    Other adjacent readings that cover the same area count as positions too.
    """
    if data.actions.shape[1] != 2 or data.discrete or data.channels.loops:
        return []
    rows = data.spread_rows(20_000)
    readings = data.readings[rows]
    actions = data.actions[rows]
    low, high = np.quantile(readings, [0.01, 0.99], axis=0)
    side = np.ptp(actions)
    inside = (low > actions.min() - side / 10) & (high < actions.max() + side / 10)
    places = np.flatnonzero(inside & (high - low > side / 4)).tolist()
    places = [column for column in places if column not in data.channels.turns]
    pairs = [(x, y) for x, y in zip(places[::2], places[1::2], strict=False) if y == x + 1]
    follows = _correlations(readings, actions) > FOLLOWS
    return pairs if any(follows[x, 0] and follows[y, 1] for x, y in pairs) else []
