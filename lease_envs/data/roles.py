"""Applying the roles, limits and reason for terminations that the user states."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.text import listing, matching, suggestion
from lease_envs.data.channels import Channels
from lease_envs.data.options import Condition, ReadOptions
from lease_envs.data.transitions import FAILED, SUCCEEDED, Transitions

ROLE_OPTIONS = ("angles", "exogenous", "setpoints")


def with_stated_roles(data: Transitions, options: ReadOptions) -> Transitions:
    stated = [name for name in ROLE_OPTIONS if getattr(options, name) is not None]
    # Inferred roles are dropped, so that they are inferred again around the stated ones.
    channels = data.channels.as_stated() if stated else data.channels
    names = channels.reading_names
    for pattern in _listed(options.angles):
        for column in _columns(names, pattern, "--angles"):
            channels = channels.with_reading(column, turn=turn_of(data.observations[:, column]))
    for pattern in _listed(options.exogenous):
        for column in _columns(names, pattern, "--exogenous"):
            channels = channels.with_reading(column, role="exogenous")
    for text in _listed(options.setpoints):
        channels = _with_setpoint(channels, text)
    if not channels.measured:
        raise LeaseError(
            "Every reading is stated to be exogenous. Leave out those that the actions move."
        )
    for text in options.keep:
        channels = _with_kept(channels, text)
    for text in options.max_change:
        channels = _with_max_change(channels, text)
    memory = channels.memory if options.memory is None else options.memory
    if memory == 0 and channels.limits_changes:
        raise LeaseError("--max-change needs the last action. Pass --memory 1 or more, or neither.")
    stated += [] if options.memory is None else ["memory"]
    channels = replace(channels, memory=memory, settled=tuple(sorted({*channels.settled, *stated})))
    data = data if channels == data.channels else replace(data, channels=channels)
    return _with_ends(data, options.ends) if options.ends else data


def turn_of(angles: np.ndarray) -> tuple[float, float]:
    """Return the range within which these angles wrap: radians or degrees, centred on 0 or from
    0."""
    turn = 2 * math.pi if abs(angles).max() < 2.1 * math.pi else 360.0
    return (0.0, turn) if angles.min() >= 0 and angles.max() > turn / 2 else (-turn / 2, turn / 2)


def _listed(given: Sequence[str] | None) -> Sequence[str]:
    return () if given is None or [*given] == ["none"] else given


def _columns(names: Sequence[str], pattern: str, flag: str) -> list[int]:
    found = matching(names, pattern.strip())
    if not found:
        raise LeaseError(
            f"Nothing matches {flag} {pattern!r}. {suggestion(pattern, names)}Choose from "
            f"{listing(names)}."
        )
    return [*map(names.index, found)]


def _number(condition: Condition, flag: str) -> float:
    try:
        value = float(condition.value)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise LeaseError(f"{flag} {''.join(condition)!r} needs a plain number after its sign.")
    return value


def _with_setpoint(channels: Channels, text: str) -> Channels:
    condition = Condition.parse(text, "--setpoints", "PV=SP")
    followers = _columns(channels.reading_names, condition.name, "--setpoints")
    setpoints = _columns(channels.reading_names, condition.value, "--setpoints")
    if condition.sign != "=" or len(followers) != len(setpoints) or {*followers} & {*setpoints}:
        raise LeaseError(
            f"--setpoints {text!r} must pair each channel with one other, as in PV=SP."
        )
    for follower, setpoint in zip(followers, setpoints, strict=True):
        channels = channels.with_reading(follower, setpoint=setpoint)
        channels = channels.with_reading(setpoint, role="exogenous")
    return channels


def _with_kept(channels: Channels, text: str) -> Channels:
    condition = Condition.parse(text, "--keep", "PV<85")
    if condition.sign[0] not in "<>":
        raise LeaseError(f'--keep {text!r} is not a limit. Write it as in "PV<85" or "PV>20".')
    side = "high" if condition.sign[0] == "<" else "low"
    for column in _columns(channels.reading_names, condition.name, "--keep"):
        channels = channels.with_reading(column, **{side: _number(condition, "--keep")})
        channel = channels.readings[column]
        if channel.low is not None and channel.high is not None and channel.low >= channel.high:
            raise LeaseError(f"--keep leaves {channel.name!r} no room. Widen its limits.")
    return channels


def _with_max_change(channels: Channels, text: str) -> Channels:
    condition = Condition.parse(text, "--max-change", "Valve=5")
    limit = _number(condition, "--max-change")
    if channels.discrete or limit <= 0 or condition.sign[0] not in "=<":
        raise LeaseError("--max-change takes a continuous action and an amount above 0: Valve=5.")
    actions = [*channels.actions]
    for column in _columns(channels.action_names, condition.name, "--max-change"):
        actions[column] = replace(actions[column], max_change=limit)
    return replace(channels, actions=tuple(actions))


def _with_ends(data: Transitions, reason: str) -> Transitions:
    if not data.terminations.any():
        raise LeaseError(
            f"--ends {reason} says why episodes terminate, and none of these does. Mark the last "
            "step of those that did in a column or array named 'terminated', or leave it out."
        )
    return data.ending_in(SUCCEEDED if reason == "success" else FAILED)
