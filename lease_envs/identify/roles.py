"""Inferring the channels' roles from the logs. Where the logs cannot tell, a channel is measured.

The order of the channels makes no difference, except between exact copies.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, combinations
from typing import Any

import numpy as np

from lease_envs.data.channels import Channel, Channels
from lease_envs.data.roles import turn_of
from lease_envs.data.transitions import Transitions, spread
from lease_envs.identify.causes import (
    FOLLOWS,
    Causes,
    holds_levels,
    named_disturbances,
    named_pairs,
    nearness,
)
from lease_envs.identify.excitation import Excitation
from lease_envs.identify.links import with_links
from lease_envs.identify.regression import MATERIAL, LaggedLogs

ROWS = 50_000
IDLE = 0.07
"""An idle channel's range is below this share of the usual range of comparable channels."""
SMALL = 0.05
"""Its range is also below this in its own unit, since one vector can mix metres with degrees."""
MAX_SEARCHED = 64
"""With more channels than this, computed channels are not searched for."""


def find_roles(data: Transitions) -> Transitions:
    """Infer each channel's role, and which actuators are linked, as a build does.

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
    logs = LaggedLogs.of(replace(bare, channels=channels))
    causes = None if logs is None else Causes(logs)
    if "setpoints" not in stated:
        channels = _with_setpoints(channels, now, moves, causes)
    exogenous = {column for column in channels.measured if not moves[:, column].any()}
    excitation = Excitation.of(replace(bare, channels=channels))
    if "exogenous" not in stated:
        settled = _known_to_be_measured(channels) | {*channels.setpoints.values()}
        named = {*named_disturbances(channels)} & {*channels.measured}
        exogenous |= {*filter(causes.is_sudden, named)} if causes else named
        if causes and excitation:
            exogenous = causes.exogenous(exogenous - settled, settled, excitation)
        channels = _with_exogenous(channels, exogenous - settled)
    channels = with_links(replace(bare, channels=channels), excitation)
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
    return column in {*channels.measured} - _known_to_be_measured(channels) and not is_term


def _derivedness(values: np.ndarray, steps: np.ndarray) -> tuple[bool, float]:
    """Score how derived a channel looks.

    A set point is piecewise constant, whereas an error moves as far as its terms do within a
    smaller range.
    """
    return bool((steps != 0).mean() > MATERIAL), round(float(steps.std() / values.std()), 3)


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


def _known_to_be_measured(channels: Channels) -> set[int]:
    """List the controlled variables, and the readings on which an action has a stated effect."""
    affected = {column for action in channels.actions for column, _ in action.effects}
    return affected | {column for column, _ in channels.loops}


def _with_exogenous(channels: Channels, columns: set[int]) -> Channels:
    found = channels
    for column in columns & {*channels.measured}:
        found = _found(found, column, role="exogenous")
    return found if found.measured else channels


def _setpoint_scores(
    channels: Channels, now: np.ndarray, moves: np.ndarray, causes: Causes | None
) -> Iterator[tuple[float, int, int]]:
    """Yield the score, the controlled variable and the set point of each possible pair.

    Where the logs are too short for the tests, a set point must hold its levels and be followed.
    """
    holding = {c for c in range(now.shape[1]) if holds_levels(now[:, c], moves[:, c])}
    eligible = {*channels.exogenous}
    if "exogenous" not in channels.settled:
        eligible |= {*channels.measured} - _known_to_be_measured(channels)
    for setpoint in sorted(filter(causes.is_free if causes else holding.__contains__, eligible)):
        for follower in sorted({*channels.measured} - holding - {setpoint}):
            if causes:
                score = causes.setpoint_score(follower, setpoint)
            else:
                turn = channels.turns.get(follower)
                score = FOLLOWS - nearness(now[:, follower], now[:, setpoint], turn)
            # A gap drives an action either way round. The set point is the one that moves less.
            moving = np.count_nonzero(moves[:, [follower, setpoint]], axis=0)
            if score > 0 and moving[0] >= moving[1]:
                yield score, follower, setpoint


def _with_setpoints(
    channels: Channels, now: np.ndarray, moves: np.ndarray, causes: Causes | None
) -> Channels:
    """Pair controlled variables with set points one to one: by name, then by the best score."""
    scored = sorted(_setpoint_scores(channels, now, moves, causes), reverse=True)
    named = [] if "exogenous" in channels.settled else [*named_pairs(channels)]
    paired = {*channels.computed}
    for follower, setpoint in [*named, *(pair[1:] for pair in scored)]:
        if not {follower, setpoint} & paired and follower in channels.measured:
            paired |= {follower, setpoint}
            channels = _with_exogenous(_found(channels, follower, setpoint=setpoint), {setpoint})
    return channels


def _with_idle(channels: Channels, data: Transitions) -> Channels:
    """Mark the idle channels. Ranges are compared only within one named vector or one stated
    unit."""
    rows = data.spread_rows(ROWS)
    before = rows - (data.ages[rows] > 0)
    in_use = {*chain(*channels.loops), *channels.kept}
    for column in _idle(channels.readings, data.observations[rows], data.observations[before]):
        if column not in in_use:
            channels = _found(channels, column, idle=True)
    for column in _idle(channels.actions, data.actions[rows], data.actions[before]):
        found = (*channels.actions[column].found, "idle")
        channels = channels.with_action(column, idle=True, found=found)
    return channels


def _idle(channels: tuple[Channel, ...], values: np.ndarray, before: np.ndarray) -> list[int]:
    """List the channels that only jitter. One that is small, but moves far more than it jitters
    from one step to the next, is in use: a gripper in metres among joints in radians is."""
    ranges = np.ptp(values, axis=0)
    jitters = np.quantile(abs(values - before), 0.75, axis=0) >= IDLE * values.std(axis=0)
    families = np.array([c.unit or re.sub(r"[^.]*$", "", c.name) for c in channels])
    idle = []
    for column in np.flatnonzero((families != "") & jitters).tolist():
        alike = ranges[families == families[column]]
        usual = np.quantile(alike, 0.75)
        if len(alike) >= 4 and ranges[column] < min(IDLE * usual, SMALL):
            idle.append(column)
    return idle
