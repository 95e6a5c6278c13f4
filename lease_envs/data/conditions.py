"""Parsing `--keep`: a bound on one channel, or a linear condition on readings and actions."""

import re
from dataclasses import replace

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.text import listing, matching, suggestion
from lease_envs.data.channels import Channels, Rule
from lease_envs.data.options import Condition

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


def _terms(side: str, names: tuple[str, ...], text: str) -> np.ndarray:
    """Parse a sum such as `2*A - B + 5` into each name's weight, and then the constant.

    A tag may hold a sign itself, so the longest name that fits is taken.
    """
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    term = re.compile(
        rf"\s*([-+])\s*(?:(?:({_NUMBER})\s*\*\s*)?({known})|({_NUMBER}))\s*(?=[-+]|$)"
    )
    side = side if side[0] in "+-" else f"+{side}"
    weights = np.zeros(len(names) + 1)
    while side:
        if (found := term.match(side)) is None or not np.isfinite(float(found[2] or found[4] or 1)):
            word = re.split(r"[-+]", side[1:])[0].strip()
            raise LeaseError(
                f"Nothing matches {word!r} in --keep {text!r}. {suggestion(word, names)}Write "
                f'a sum such as "PV-SP<2" or "2*A+B<100", of plain numbers and '
                f"{listing(names)}."
            )
        sign, factor, name, number = found.groups()
        weights[names.index(name) if name else -1] += float(sign + (factor or number or "1"))
        side = side[found.end() :]
    return weights


def with_kept(channels: Channels, text: str) -> Channels:
    """Add a condition. Where two bound the same channel, the tighter one holds."""
    condition = Condition.parse(text, "--keep", "PV<85")
    if condition.sign[0] not in "<>":
        raise LeaseError(f'--keep {text!r} is not a limit. Write it as in "PV<85" or "PV>20".')
    names = (*channels.reading_names, *(() if channels.discrete else channels.action_names))
    direction = 1 if condition.sign[0] == "<" else -1
    right = _terms(condition.value, names, text)
    for left in matching(names, condition.name) or [condition.name]:
        *weights, constant = direction * (_terms(left, names, text) - right)
        channels = _with_condition(channels, np.array(weights), float(-constant), text)
    return replace(channels, safe_actions=_safe_actions(channels, text))


def _with_condition(channels: Channels, weights: np.ndarray, most: float, text: str) -> Channels:
    count = len(channels.readings)
    terms = [(int(column), float(weights[column])) for column in np.flatnonzero(weights)]
    if not terms:
        raise LeaseError(f'--keep {text!r} names no channel. Write it as in "PV<85".')
    if len(terms) > 1:
        rule = Rule(
            readings=tuple(term for term in terms if term[0] < count),
            actions=tuple((column - count, w) for column, w in terms if column >= count),
            most=most,
        )
        return replace(channels, rules=tuple(dict.fromkeys([*channels.rules, rule])))
    ((column, weight),) = terms
    channel = (*channels.readings, *channels.actions)[column]
    side, tighter = ("high", min) if weight > 0 else ("low", max)
    bound = tighter(x for x in (most / weight + 0.0, getattr(channel, side)) if x is not None)
    bounded = replace(channel, **{side: bound})  # type: ignore[arg-type]
    if bounded.low is not None and bounded.high is not None and bounded.low >= bounded.high:
        raise LeaseError(f"--keep leaves {channel.name!r} no room. Widen its limits.")
    if column < count:
        return channels.with_reading(column, **{side: bound})
    # An action is a float32, which must not round outwards.
    single = np.float32(bound)
    single = (
        np.nextafter(single, single - weight) if (float(single) - bound) * weight > 0 else single
    )
    return channels.with_action(column - count, **{side: float(single)})


def _safe_actions(channels: Channels, text: str) -> tuple[float, ...]:
    """Find the actions that lie furthest inside the limits and the rules on actions alone."""
    rules = [rule for rule in channels.rules if not rule.readings]
    if not rules:
        return ()
    from scipy.optimize import linprog  # It is slow to import.

    low, high = channels.action_low.astype(float), channels.action_high.astype(float)
    rows = np.array([[dict(r.actions).get(column, 0) for column in range(len(low))] for r in rules])
    rows = np.vstack([rows, np.eye(len(low)), -np.eye(len(low))])
    bounds = [*(rule.most for rule in rules), *high, *-low]
    margins = np.linalg.norm(rows * (high - low), axis=1)
    found = linprog([0] * len(low) + [-1], np.c_[rows, margins], bounds, bounds=(None, None))
    if not found.success or found.x[-1] < 1e-4:
        raise LeaseError(f"--keep {text!r} leaves the actions no room. Widen a limit.")
    return tuple(found.x[:-1].tolist())
