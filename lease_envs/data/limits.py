"""What binds a policy: its actions' links, rate limits and rules, and bounds on readings."""

from collections.abc import Sequence

import numpy as np

from lease_envs.base.arrays import Array, moments, namespace
from lease_envs.data.channels import Channel, Channels, Rule
from lease_envs.data.memory import Memory

ROUNDING = 1e-6
"""A rule is kept with this share of its terms' sizes to spare, for float32's rounding."""


def allowed_actions(memory: Memory, observations: Array, actions: Array) -> Array:
    """Make `actions` [N, A], which lie within their limits, obey their links, rates and rules."""
    actions = within_max_change(memory, observations, _linked(memory.channels, actions))
    rules = [rule for rule in memory.channels.rules if rule.actions]
    return _within_rules(memory, observations, actions, rules) if rules else actions


def _sum(values: Array, terms: tuple[tuple[int, float], ...]) -> Array:
    return sum(values[:, column : column + 1] * weight for column, weight in terms)


def _excess(rule: Rule, observations: Array, actions: Array) -> Array:
    return _sum(observations, rule.readings) + _sum(actions, rule.actions) - rule.most


def _row(like: Array, values: Sequence[float]) -> Array:
    """Repeat some values for each row of `like`, as its kind of array."""
    return namespace(like).concatenate([like[:, :1] * 0 + float(x) for x in values], axis=1)


def _within_rules(memory: Memory, observations: Array, actions: Array, rules: list[Rule]) -> Array:
    """Move the actions no further than each rule needs, towards the limits that suit it best.

    That can break an earlier rule. So at last they move towards actions that meet all the rules on
    actions alone: the last ones, which keeps the rate limits too, or else the channels' safe ones.
    """
    xp = namespace(actions)
    channels = memory.channels
    sizes = np.maximum(abs(channels.action_low), abs(channels.action_high)).tolist()

    def towards(wanted: Array, goal: Array, rule: Rule) -> Array:
        spare = ROUNDING * (abs(rule.most) + sum(abs(w) * sizes[i] for i, w in rule.actions))
        excess = _excess(rule, observations, wanted) + spare
        relief = _sum(wanted - goal, rule.actions).clip(spare, 1e30)
        moved = xp.where(excess < relief, wanted + (goal - wanted) * (excess / relief), goal)
        return xp.where(excess > 0, moved, wanted)

    low, high = (
        within_max_change(memory, observations, _row(actions, side.tolist()))
        for side in (channels.action_low, channels.action_high)
    )
    for rule in rules:
        signs = _row(actions, [dict(rule.actions).get(i, 0) for i in range(len(sizes))])
        actions = towards(
            actions, xp.where(signs > 0, low, xp.where(signs < 0, high, actions)), rule
        )
    own = [rule for rule in rules if not rule.readings]
    if own:
        safe = goal = _row(actions, channels.safe_actions)
        if channels.limits_changes:
            last = memory.last_actions(observations)
            goal = xp.where(memory.has_begun(observations), last, safe)
            for rule in own:
                goal = xp.where(_excess(rule, observations, last) > 0, safe, goal)
        for rule in own:
            is_broken = _excess(rule, observations, actions) > 0
            actions = xp.where(is_broken, towards(actions, goal, rule), actions)
    limits = (
        _row(actions, channels.action_low.tolist()),
        _row(actions, channels.action_high.tolist()),
    )
    return xp.minimum(xp.maximum(actions, limits[0]), limits[1])


def _linked(channels: Channels, actions: Array) -> Array:
    """Compute each action that follows another. Of two that exclude each other, the one that is
    further open stays open by the difference."""
    if not any(action.terms or action.excludes is not None for action in channels.actions):
        return actions
    xp = namespace(actions)
    columns = [actions[:, i : i + 1] for i in range(len(channels.actions))]
    lows = channels.action_low.tolist()
    highs = channels.action_high.tolist()
    for column, action in enumerate(channels.actions):
        if action.excludes is not None:
            pair = column, action.excludes
            both = xp.minimum(*((columns[i] - lows[i]) / (highs[i] - lows[i]) for i in pair))
            for i in pair:
                columns[i] = (columns[i] - both * (highs[i] - lows[i])).clip(lows[i], highs[i])
    for column, action in enumerate(channels.actions):
        for leader, weight in action.terms:
            followed = columns[leader] * weight + action.offset
            columns[column] = followed.clip(lows[column], highs[column])
    return xp.concatenate(columns, axis=1)


def within_max_change(memory: Memory, observations: Array, actions: Array) -> Array:
    """Clip `actions` [N, A] to their rate limits. An episode's first action is not limited."""
    if not memory.channels.limits_changes:
        return actions
    xp = namespace(actions)
    last = memory.last_actions(observations)
    columns = []
    for column, channel in enumerate(memory.channels.actions):
        wanted = actions[:, column : column + 1]
        if channel.max_change is not None:
            # Adding in float32 can round outwards, by up to one step of the largest action.
            largest = max(abs(channel.low or 0), abs(channel.high or 0), channel.max_change)
            allowed = max(channel.max_change - 2 * float(np.spacing(np.float32(largest))), 0)
            before = last[:, column : column + 1]
            wanted = xp.minimum(xp.maximum(wanted, before - allowed), before + allowed)
        columns.append(wanted)
    return xp.where(memory.has_begun(observations), xp.concatenate(columns, axis=1), actions)


def excesses(channels: Channels, observations: Array) -> Array:
    """Return how far the readings lie beyond each of `soft_limits`. Inside one it is negative."""
    xp = namespace(observations)
    columns = []
    for column in channels.kept:
        channel = channels.readings[column]
        below = (-np.inf if channel.low is None else channel.low) - observations[:, column]
        above = observations[:, column] - (np.inf if channel.high is None else channel.high)
        columns.append(xp.maximum(below, above))
    columns += [_excess(rule, observations, None)[:, 0] for rule in _soft_rules(channels)]
    return xp.stack(columns, axis=1)


def _soft_rules(channels: Channels) -> list[Rule]:
    return [rule for rule in channels.rules if not rule.actions]


def soft_limits(channels: Channels) -> list[str]:
    """Describe the conditions on readings alone, which a policy can only be trained to respect."""
    kept = (describe_kept(channels.readings[column]) for column in channels.kept)
    return [*kept, *(describe_rule(channels, rule) for rule in _soft_rules(channels))]


def soft_limit_sizes(channels: Channels, readings: np.ndarray) -> np.ndarray:
    """Return the standard deviation of what each of `soft_limits` bounds."""
    sums = (_sum(readings, rule.readings) for rule in _soft_rules(channels))
    return moments(np.hstack([readings[:, channels.kept], *sums]))[1]


def describe_rule(channels: Channels, rule: Rule) -> str:
    terms = [(channels.reading_names[column], weight) for column, weight in rule.readings]
    terms += [(channels.action_names[column], weight) for column, weight in rule.actions]
    parts = (
        f"{weight:+g}*".replace("+1*", "+").replace("-1*", "-") + name for name, weight in terms
    )
    return f"{''.join(parts).removeprefix('+')}<{rule.most + 0.0:g}"


def describe_kept(channel: Channel) -> str:
    low = "" if channel.low is None else f"{channel.low:g}<"
    high = "" if channel.high is None else f"<{channel.high:g}"
    return f"{low}{channel.name}{high}" if high else f"{channel.name}>{channel.low:g}"
