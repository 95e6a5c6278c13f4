"""Inferring the channels' roles from the logs. Where the logs cannot tell, a channel is measured.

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
"""A channel that changes in less than this share of its steps is piecewise constant."""
INDEPENDENT = 0.06
"""A channel is exogenous if the rest of the plant explains less than this share of it."""
FOLLOWS = 0.75
"""A controlled variable's mean distance from its set point is below this share of its distance from
the shuffled set point."""
IDLE = 0.07
"""An idle channel's range is below this share of the usual range of comparable channels."""
SMALL = 0.05
"""Its range is also below this in its own unit, since one vector can mix metres with degrees."""
MAX_SEARCHED = 64
"""With more channels than this, computed channels are not searched for."""


def find_roles(data: Transitions) -> Transitions:
    """Infer the angles, set points, and exogenous, computed and idle channels, as a build does.

    Args:
        data: The logs. The roles that were stated when they were loaded are kept.

    Returns:
        The same steps, with the roles in their `channels`.

    Examples:
        >>> data = lease_envs.load_dataset("tank.csv", observations=["PV", "SP"], actions="Valve")
        >>> find_roles(data).channels.setpoints
        {0: 1}
    """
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
    """Mark the angles: they stay within one turn, and their few large jumps are nearly whole
    turns."""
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
    """Among channels that are linearly dependent, mark the one that looks derived as computed."""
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
    """Score how derived a channel looks.

    A set point is piecewise constant, whereas an error moves as far as its terms do within a
    smaller range.
    """
    return bool((steps != 0).mean() > HOLDS), round(float(steps.std() / values.std()), 3)


def _with_sum(
    channels: Channels, column: int, terms: list[int], now: np.ndarray, moves: np.ndarray
) -> Channels:
    """Mark `column` as a weighted sum of `terms`, if the residual is no more than rounding."""
    centred = now[:, terms] - now[:, terms].mean(axis=0)
    weights = np.linalg.lstsq(centred, now[:, column] - now[:, column].mean())[0]
    weights = np.where(abs(weights - weights.round()) < 2e-3, weights.round(), weights)
    residuals = now[:, column] - now[:, terms] @ weights
    rounding = max(
        _resolution(now[:, c]) * abs(w)
        for c, w in zip([column, *terms], [1, *weights], strict=True)
    )
    if not weights.all() or residuals.std() > max(rounding, 0.01 * moves[:, column].std()):
        return channels
    offset = 0.0 if abs(residuals.mean()) < residuals.std() else float(residuals.mean())
    weighted = tuple(zip(terms, weights.tolist(), strict=True))
    return _found(channels, column, role="computed", terms=weighted, offset=offset)


def _resolution(values: np.ndarray) -> float:
    """Return the size of the last decimal place in the values, or else float32's resolution."""
    exact = float(np.spacing(np.float32(abs(values).max())))
    for decimals in range(1, 5):
        if abs(values - values.round(decimals)).max() <= exact:
            return 10.0**-decimals
    return exact


def _nearness(now: np.ndarray, follower: int, setpoint: int, channels: Channels) -> float:
    """Return the mean distance between two channels, divided by that when one is shuffled."""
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
    """Mark the constant channels, the independent ones, and the set points as exogenous.

    Set points need their own rule. Their jumps are slightly predictable, because the plant shows
    how long they have held.
    """
    found = channels
    for column in channels.measured:
        moving = (moves[:, column] != 0).mean()
        answer = answers.get(column)
        independent = answer is not None and answer.at_most < INDEPENDENT
        sudden = answer is None or answer.next_step < INDEPENDENT
        # A binary flag that a measurement trips would otherwise pass for its set point.
        has_levels = moving < HOLDS and len(np.unique(now[:, column])) > 2
        followed = has_levels and sudden and _followers(channels, now, moves, column)
        if (moving == 0 or independent or followed) and column not in channels.setpoints:
            found = _found(found, column, role="exogenous")
    return found if found.measured else channels


def _with_setpoints(channels: Channels, now: np.ndarray, moves: np.ndarray) -> Channels:
    """Pair controlled variables with set points one to one, beginning with the closest pair."""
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
    """Mark the idle channels. Ranges are compared only within one named vector or one stated
    unit."""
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
