"""Finding the actuators that the logs only ever move together, so that policies do the same."""

from itertools import combinations

import numpy as np

from lease_envs.data.channels import Channels
from lease_envs.data.transitions import Transitions
from lease_envs.identify.excitation import Excitation

ROWS = 50_000
LINKED = 0.01
"""A link holds in the logs up to this share of an actuator's variance, or of the overlap that
chance would give two actuators."""
LEAST_OVERLAP = 20
"""Two actuators exclude each other only if chance would have opened both in this many steps."""


def with_links(data: Transitions, excitation: Excitation | None) -> Channels:
    """Mark each actuator that follows another along a line, or is never open together with it."""
    channels = data.channels
    if channels.discrete:
        return channels
    actions = data.actions[data.spread_rows(ROWS)].astype(float)
    moving = np.flatnonzero(np.ptp(actions, axis=0)).tolist()
    is_open = actions > channels.action_low + LINKED * (channels.action_high - channels.action_low)
    linked: set[int] = set()
    for leader, follower in combinations(moving, 2):
        if {leader, follower} & linked:
            continue
        first, second = actions[:, [leader, follower]].T
        by_chance = is_open[:, leader].mean() * is_open[:, follower].sum()
        overlap = (is_open[:, leader] & is_open[:, follower]).sum()
        found = channels.actions[follower].found
        if np.corrcoef(first, second)[0, 1] ** 2 > 1 - LINKED:
            if not (excitation and excitation.is_excited(follower, [leader])):
                weight, offset = np.polyfit(first, second, 1).round(6).tolist()
                channels = channels.with_action(
                    follower,
                    terms=((leader, weight),),
                    offset=offset,
                    found=(*found, "terms", "offset"),
                )
                linked.add(follower)
        elif by_chance > LEAST_OVERLAP and overlap <= LINKED * by_chance:
            channels = channels.with_action(follower, excludes=leader, found=(*found, "excludes"))
            linked.add(follower)
    return channels
