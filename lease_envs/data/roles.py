"""Applying the roles, limits and reason for terminations that the user states."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.text import listing, matching, suggestion
from lease_envs.data.channels import Channels
from lease_envs.data.conditions import with_kept
from lease_envs.data.options import Condition, ReadOptions
from lease_envs.data.transitions import FAILED, SUCCEEDED, Transitions

ROLE_OPTIONS = ("angles", "exogenous", "setpoints")
ADDING_OPTIONS = ("effect", "keep", "max_change")
"""When a build is updated, these add to what it was made with."""


def with_stated_roles(data: Transitions, options: ReadOptions) -> Transitions:
    stated = [name for name in ROLE_OPTIONS if getattr(options, name) is not None]
    # Inferred roles are dropped, so that they are inferred again around the stated ones.
    channels = data.channels.as_stated() if stated or options.effect else data.channels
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
    for text in options.effect:
        channels = _with_effect(channels, text)
    for text in options.keep:
        channels = with_kept(channels, text)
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
    is_number = re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", condition.value, re.IGNORECASE)
    if is_number and condition.sign == "=" and condition.value not in channels.reading_names:
        for follower in followers:
            target = _number(condition, "--setpoints")
            channels = channels.with_reading(follower, target=target, setpoint=None)
        return channels
    setpoints = _columns(channels.reading_names, condition.value, "--setpoints")
    if condition.sign != "=" or len(followers) != len(setpoints) or {*followers} & {*setpoints}:
        raise LeaseError(
            f"--setpoints {text!r} must pair each channel with one other, as in PV=SP or PV=65."
        )
    for follower, setpoint in zip(followers, setpoints, strict=True):
        channels = channels.with_reading(follower, setpoint=setpoint, target=None)
        channels = channels.with_reading(setpoint, role="exogenous")
    return channels


def _with_effect(channels: Channels, text: str) -> Channels:
    condition = Condition.parse(text, "--effect", "Cooling:SAT=-")
    name = condition.name
    # A tag may hold a colon of its own, so the one after an action's name is taken.
    cuts = [found.start() for found in re.finditer(":", name)]
    cuts.sort(key=lambda cut: not matching(channels.action_names, name[:cut].strip()))
    if not cuts or condition.sign != "=" or condition.value not in ("+", "-") or channels.discrete:
        raise LeaseError(
            f"--effect {text!r} is not understood. Give a continuous action, a reading and a sign, "
            'as in "Cooling:SAT=-" or "Valve:PV=+".'
        )
    sign = 1 if condition.value == "+" else -1
    for action in _columns(channels.action_names, name[: cuts[0]], "--effect"):
        for column in _columns(channels.reading_names, name[cuts[0] + 1 :], "--effect"):
            effects = dict(channels.actions[action].effects)
            if effects.setdefault(column, sign) != sign or column not in channels.measured:
                raise LeaseError(
                    f"--effect {text!r} contradicts another --effect, --exogenous or --setpoints. "
                    "Leave one of them out."
                )
            channels = channels.with_action(action, effects=tuple(sorted(effects.items())))
    return channels


def _with_max_change(channels: Channels, text: str) -> Channels:
    condition = Condition.parse(text, "--max-change", "Valve=5")
    limit = _number(condition, "--max-change")
    if channels.discrete or limit <= 0 or condition.sign[0] not in "=<":
        raise LeaseError("--max-change takes a continuous action and an amount above 0: Valve=5.")
    for column in _columns(channels.action_names, condition.name, "--max-change"):
        tighter = min(limit, channels.actions[column].max_change or limit)
        channels = channels.with_action(column, max_change=tighter)
    return channels


def _with_ends(data: Transitions, reason: str) -> Transitions:
    if not data.terminations.any():
        raise LeaseError(
            f"--ends {reason} says why episodes terminate, and none of these does. Mark the last "
            "step of those that did in a column or array named 'terminated', or leave it out."
        )
    return data.ending_in(SUCCEEDED if reason == "success" else FAILED)
