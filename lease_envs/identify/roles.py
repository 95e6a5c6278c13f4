"""Roles that nobody stated, from the logs alone. Where the logs cannot tell, a channel is measured.

The order of the channels makes no difference, except between exact copies.
"""

import re
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from lease_envs.data.channels import Channel, Channels
from lease_envs.data.memory import shortest
from lease_envs.data.roles import turn_of
from lease_envs.data.transitions import Transitions, spread
from lease_envs.identify.granger import Dependence, dependence

ROWS = 50_000
HOLDS = 0.05
"""A channel that moves in fewer of its steps than this holds its value between jumps."""
INDEPENDENT = 0.06
"""A channel is exogenous if the rest of the plant predicts less than this share of it."""
FOLLOWS = 0.75
"""A follower is this much nearer to its set point than to that set point at other times."""
IDLE = 0.07
"""A channel may be idle if it covers less than this share of what its like usually cover."""
SMALL = 0.05
"""And less than this in its own unit, since one vector can mix metres with degrees."""
MAX_SEARCHED = 64
"""Among more channels than this, no sums are looked for."""


def find_roles(data: Transitions) -> Transitions:
    """`data` with the angles, set points, exogenous, computed and idle channels that it shows.
    What was stated stays."""
    if "found" in data.channels.settled or not data.has_next.any():
        return data
    stated = data.channels.settled
    bare = data.without_past()
    rows = np.flatnonzero(data.has_next)
    rows = rows[spread(len(rows), ROWS)]
    now = bare.observations[rows].astype(float)
    moves = bare.next_observations[rows] - now

    channels = data.channels
    if "angles" not in stated:
        channels = _with_angles(channels, now, moves)
    channels = _with_computed(channels, now, moves)
    free = [column for column in range(now.shape[1]) if column not in channels.computed]
    answers = dependence(replace(bare, channels=channels), free)
    if "exogenous" not in stated:
        channels = _with_exogenous(channels, now, moves, answers)
    if "setpoints" not in stated:
        channels = _with_setpoints(channels, now, moves)
    channels = _with_idle(channels, bare)
    return replace(bare, channels=replace(channels, settled=(*stated, "found")))


def _found(channels: Channels, column: int, **changes: Any) -> Channels:
    found = (*channels.readings[column].found, *changes)
    return channels.with_reading(column, found=found, **changes)


def _with_angles(channels: Channels, now: np.ndarray, moves: np.ndarray) -> Channels:
    """An angle stays within one turn, and its few large moves are nearly whole turns."""
    for column, (values, steps) in enumerate(zip(now.T, moves.T, strict=True)):
        low, high = turn_of(values)
        turn = high - low
        inside = values.min() > low - 1e-3 * turn and values.max() < high + 1e-3 * turn
        large = abs(steps[abs(steps) > 0.5 * turn])
        if (
            inside
            and len(large) >= 2
            and (large > 0.8 * turn).all()
            and np.ptp(values) > 0.97 * turn
        ):
            channels = _found(channels, column, turn=(low, high))
    return channels


def _with_computed(channels: Channels, now: np.ndarray, moves: np.ndarray) -> Channels:
    """Of channels that add up, the computed one is that which shares the others' jumps."""
    varied = [c for c in range(now.shape[1]) if np.ptp(now[:, c]) and c not in channels.turns]
    if not 2 <= len(varied) <= MAX_SEARCHED or len(now) < 50:
        return channels
    correlations = np.corrcoef(now.T[varied])
    for size in (2, 3):
        places = np.array([*combinations(range(len(varied)), size)], int).reshape(-1, size)
        least = np.linalg.eigvalsh(correlations[places[:, :, None], places[:, None]])[:, 0]
        for group in np.array(varied)[places[least < 1e-4]].tolist():
            free = [column for column in group if _may_be_computed(channels, column)]
            if free and not {*group} & {*channels.computed}:
                column = max(free, key=lambda c: (_derivedness(now[:, c], moves[:, c]), c))
                channels = _with_sum(
                    channels, column, [c for c in group if c != column], now, moves
                )
    return channels


def _may_be_computed(channels: Channels, column: int) -> bool:
    is_term = any(column == term for c in channels.readings for term, _ in c.terms)
    return column in channels.measured and column not in channels.setpoints and not is_term


def _derivedness(values: np.ndarray, steps: np.ndarray) -> tuple[bool, float]:
    """A set point holds still. An error moves as far as its parts do, within a smaller range."""
    return bool((steps != 0).mean() > HOLDS), round(float(steps.std() / values.std()), 3)


def _with_sum(
    channels: Channels, column: int, terms: list[int], now: np.ndarray, moves: np.ndarray
) -> Channels:
    """Only if the sum is exact but for rounding: small beside the channel's own moves too."""
    centred = now[:, terms] - now[:, terms].mean(axis=0)
    weights = np.linalg.lstsq(centred, now[:, column] - now[:, column].mean())[0]
    weights = np.where(abs(weights - weights.round()) < 2e-3, weights.round(), weights)
    misses = now[:, column] - now[:, terms] @ weights
    rounding = max(
        _resolution(now[:, c]) * abs(w)
        for c, w in zip([column, *terms], [1, *weights], strict=True)
    )
    if not weights.all() or misses.std() > max(rounding, 0.01 * moves[:, column].std()):
        return channels
    offset = 0.0 if abs(misses.mean()) < misses.std() else float(misses.mean())
    weighted = tuple(zip(terms, weights.tolist(), strict=True))
    return _found(channels, column, role="computed", terms=weighted, offset=offset)


def _resolution(values: np.ndarray) -> float:
    """The last decimal place that a table kept, or else float32's."""
    exact = float(np.spacing(np.float32(abs(values).max())))
    for decimals in range(1, 5):
        if abs(values - values.round(decimals)).max() <= exact:
            return 10.0**-decimals
    return exact


def _nearness(now: np.ndarray, follower: int, setpoint: int, channels: Channels) -> float:
    """The mean distance between two channels, as a share of what it is when they are unrelated."""
    turn = channels.turns.get(follower)
    unrelated = np.random.default_rng(0).permutation(now[:, setpoint])
    distance = abs(shortest(now[:, follower] - now[:, setpoint], turn)).mean()
    by_chance = abs(shortest(now[:, follower] - unrelated, turn)).mean()
    return float(distance / by_chance) if by_chance else 1.0


def _followers(
    channels: Channels, now: np.ndarray, moves: np.ndarray, setpoint: int
) -> dict[int, float]:
    moving = [c for c in channels.measured if c != setpoint and (moves[:, c] != 0).mean() > HOLDS]
    nearness = {column: _nearness(now, column, setpoint, channels) for column in moving}
    return {column: share for column, share in nearness.items() if share < FOLLOWS}


def _with_exogenous(
    channels: Channels, now: np.ndarray, moves: np.ndarray, answers: dict[int, Dependence]
) -> Channels:
    """A set point's jumps can be a little foreseen, since the plant shows how long it has held."""
    found = channels
    for column in channels.measured:
        moving = (moves[:, column] != 0).mean()
        answer = answers.get(column)
        independent = answer is not None and answer.at_most < INDEPENDENT
        sudden = answer is None or answer.next_step < INDEPENDENT
        # A flag that a measurement trips also holds, and is also near that measurement.
        has_levels = moving < HOLDS and len(np.unique(now[:, column])) > 2
        followed = has_levels and sudden and _followers(channels, now, moves, column)
        if (moving == 0 or independent or followed) and column not in channels.setpoints:
            found = _found(found, column, role="exogenous")
    return found if found.measured else channels


def _with_setpoints(channels: Channels, now: np.ndarray, moves: np.ndarray) -> Channels:
    """The nearest pairs first. A channel has one set point, and a set point one follower."""
    pairs = [
        (share, follower, setpoint)
        for setpoint in channels.exogenous
        for follower, share in _followers(channels, now, moves, setpoint).items()
    ]
    for _, follower, setpoint in sorted(pairs):
        if follower not in channels.setpoints and setpoint not in channels.setpoints.values():
            channels = _found(channels, follower, setpoint=setpoint)
    return channels


def _with_idle(channels: Channels, data: Transitions) -> Channels:
    """Sizes compare only within one vector of named joints, or one stated unit."""
    rows = data.spread_rows(ROWS)
    in_use = {*channels.setpoints, *channels.setpoints.values(), *channels.kept}
    for column in _idle(channels.readings, data.observations[rows]):
        if column not in in_use:
            channels = _found(channels, column, idle=True)
    idle = _idle(channels.actions, data.actions[rows])
    actions = [
        replace(action, idle=True, found=("idle",)) if column in idle else action
        for column, action in enumerate(channels.actions)
    ]
    return replace(channels, actions=tuple(actions))


def _idle(channels: tuple[Channel, ...], values: np.ndarray) -> list[int]:
    ranges = np.ptp(values, axis=0)
    families = np.array([c.unit or re.sub(r"[^.]*$", "", c.name) for c in channels])
    idle = []
    for column in np.flatnonzero(families != "").tolist():
        alike = ranges[families == families[column]]
        usual = np.quantile(alike, 0.75)
        if len(alike) >= 4 and ranges[column] < min(IDLE * usual, SMALL):
            idle.append(column)
    return idle
