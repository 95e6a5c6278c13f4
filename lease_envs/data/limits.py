"""What binds a policy: its actions' limits, links and rate limits, and bounds on readings."""

import numpy as np

from lease_envs.base.arrays import Array, namespace
from lease_envs.data.channels import Channel, Channels
from lease_envs.data.memory import Memory


def allowed_actions(memory: Memory, observations: Array, actions: Array) -> Array:
    """Make `actions` [N, A], which lie within their limits, obey their links and rate limits."""
    return within_max_change(memory, observations, _linked(memory.channels, actions))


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
    """Return how far each bounded reading lies beyond its bounds [N, kept]. Inside them it is
    negative."""
    xp = namespace(observations)
    columns = []
    for column in channels.kept:
        channel = channels.readings[column]
        below = (-np.inf if channel.low is None else channel.low) - observations[:, column]
        above = observations[:, column] - (np.inf if channel.high is None else channel.high)
        columns.append(xp.maximum(below, above))
    return xp.stack(columns, axis=1)


def describe_kept(channel: Channel) -> str:
    low = "" if channel.low is None else f"{channel.low:g}<"
    high = "" if channel.high is None else f"<{channel.high:g}"
    return f"{low}{channel.name}{high}" if high else f"{channel.name}>{channel.low:g}"
