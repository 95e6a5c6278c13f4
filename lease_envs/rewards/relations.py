"""The reward's candidate inputs beyond the raw channels: distances, products and changes."""

from itertools import chain, combinations

import numpy as np

from lease_envs.base.arrays import moments, ridge
from lease_envs.data.channels import Channels
from lease_envs.data.features import Feature, Features, action_features, value_features
from lease_envs.data.transitions import Transitions

MAX_DISTANCES = 24
FEW_CHANNELS = 6
"""With more channels than this, or with set points, no two measured channels are compared."""
MAX_CHANGES = 16
MAX_PRODUCTS = 24


def stated_features(channels: Channels) -> Features:
    """List the channels that are not idle, and the distance from each set point."""
    readings = [column for column, channel in enumerate(channels.readings) if not channel.idle]
    actions = [a for a in action_features(channels) if not channels.actions[a.column].idle]
    distances = [Feature("distance", *pair) for pair in channels.loops]
    return Features(channels, (*value_features(channels, readings), *actions, *distances))


def with_relations(data: Transitions) -> Features:
    """Add the distances between channels whose ranges overlap. The sparse prior selects among
    them."""
    channels = data.channels
    stated = stated_features(channels)
    low, high = np.quantile(data.readings[data.spread_rows(10_000)], [0.05, 0.95], axis=0)
    unpaired = {*range(len(low))} - {*chain(*channels.loops)}
    free = [c for c in sorted(unpaired - {*channels.computed}) if not channels.readings[c].idle]
    few = len(low) <= FEW_CHANNELS and not channels.loops
    overlaps = {}
    for pair in map(list, combinations(free, 2)):
        first, second = (channels.readings[column] for column in pair)
        roles = {first.role, second.role}
        comparable = first.turn == second.turn and len({first.unit, second.unit} - {""}) < 2
        if comparable and "measured" in roles and (few or "exogenous" in roles):
            shared = high[pair].min() - low[pair].max()
            overlaps[Feature("distance", *pair)] = shared / (np.ptp([*low[pair], *high[pair]]) or 1)
    ranked = sorted(overlaps, key=overlaps.__getitem__, reverse=True)[:MAX_DISTANCES]
    distances = sorted(feature for feature in ranked if overlaps[feature] > 0.2)
    return Features(channels, (*stated.listed, *distances))


def products(data: Transitions) -> list[Feature]:
    """List each disturbance times each measured channel and each action, as a price times a use.

    Only a disturbance that is never negative can be a price.
    """
    channels = data.channels
    taken = {*chain(*channels.loops), *channels.turns}
    free = {c for c, channel in enumerate(channels.readings) if c not in taken and not channel.idle}
    sample = data.readings[data.spread_rows(10_000)]
    prices = [c for c in sorted(free & {*channels.exogenous}) if sample[:, c].min() >= 0]
    prices = [column for column in prices if np.ptp(sample[:, column])]
    amounts = [("product", column) for column in sorted(free - {*channels.exogenous})]
    amounts += [("action product", column) for column in range(len(channels.actions))]
    listed = [Feature(*amount, price) for amount in amounts for price in prices]
    return [] if data.discrete else listed[:MAX_PRODUCTS]


def with_changes(states: Transitions, features: Features) -> Features:
    """Add each action's travel, and each measured channel's change.

    A change is left out if the present step already predicts it, as a velocity does for a position.
    `states` must have a history.
    """
    channels = states.channels
    travels = [Feature("travel", a.column) for a in features.listed if a.kind == "action"]
    changes = [Feature("change", c) for c in channels.measured if not channels.readings[c].idle]
    steps = states.inputs(states.spread_rows(10_000))
    present, moves = (
        Features(channels, tuple(part))(steps) for part in (features.listed, changes or travels)
    )
    present, moves = (
        (values - moments(values)[0]) / moments(values)[1] for values in (present, moves)
    )
    unexplained = (moves - present @ ridge(present, moves, 1e-4)).var(axis=0)
    hidden = [change for change, share in zip(changes, unexplained, strict=False) if share > 0.5]
    return Features(channels, (*features.listed, *[*travels, *hidden][:MAX_CHANGES]))
