"""Settling the actions' type and limits.

A limit that the format declares is the actuator's, so it clipped what was logged. A limit that the
user states binds the policy, and leaves the logs as they are.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from lease_envs.base.arrays import column_range
from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.text import listing
from lease_envs.data.channels import Channel, numbered
from lease_envs.data.options import ReadOptions
from lease_envs.data.transitions import MAX_ACTION_SIZE, Transitions, one_hot


def as_choices(data: Transitions, count: int) -> Transitions:
    """Encode one column of whole numbers as one-hot. If `count` is 0, the largest number sets
    it."""
    choices = data.actions[:, 0]
    names = data.action_names
    if (
        len(names) > 1
        or choices.min() < 0
        or (choices % 1).any()
        or choices.max() >= MAX_ACTION_SIZE
    ):
        raise LeaseError(
            f"A discrete action is one whole number from 0 to {MAX_ACTION_SIZE - 1} a step, but "
            f"there are {len(names)} a step, from {data.actions.min():g} to "
            f"{data.actions.max():g}. Number the choices that way, or pass "
            "--action-type continuous if they are amounts."
        )
    count = count or int(choices.max()) + 1
    if not 2 <= count <= MAX_ACTION_SIZE:
        raise LeaseError(
            f"There are {count} discrete actions, where 2 to {MAX_ACTION_SIZE} are supported. "
            "Give the last one's number with --action-high."
        )
    stem = names[0].removesuffix("[0]")
    titles = numbered(stem, count) if stem == "action" else [f"{stem}={i}" for i in range(count)]
    actions = tuple(Channel(title, role="action", low=0.0, high=1.0) for title in titles)
    channels = replace(data.channels, actions=actions, discrete=True)
    return replace(data, actions=one_hot(choices, count), channels=channels)


def _plausible_size(least: np.ndarray, greatest: np.ndarray) -> np.ndarray:
    """A limit beyond this, such as 1e30, means "none", and would leave a policy no resolution."""
    return 100 * np.maximum(1, np.maximum(abs(least), abs(greatest)), dtype=float)


def within_limits(
    data: Transitions, low: ArrayLike, high: ArrayLike, quiet: bool = False
) -> Transitions:
    """Clip logged actions to their declared limits, as the robot did.

    Where no usable limit is declared, the logged range stands in.
    """
    actions = data.actions
    names = np.array(data.action_names)
    least, greatest = column_range(actions)

    low, high = (np.broadcast_to(np.asarray(side, float), len(names)) for side in (low, high))
    plausible = _plausible_size(least, greatest)
    low = np.where(abs(low) <= plausible, low, -np.inf)
    high = np.where(abs(high) <= plausible, high, np.inf)
    if (odd := (low > high) | ((low == high) & ((least != low) | (greatest != low)))).any():
        warn(
            f"The declared limits of {listing(names[odd].tolist(), 5)} are reversed or leave no "
            "room, so the logged range is used. Correct them with --action-low and --action-high."
        )
        low, high = np.where(odd, -np.inf, low), np.where(odd, np.inf, high)
    low, high = low.astype(np.float32), high.astype(np.float32)
    if (least < low).any() or (greatest > high).any():
        actions = actions.clip(low, high)
        span = np.where(np.isfinite(high - low), high - low, greatest - least)
        excess = abs(data.actions - actions)
        beyond = excess > 1e-3 * span
        worst = int(beyond.mean(axis=0).argmax())
        problem = (
            f"{beyond.mean():.1%} of the logged action values lie beyond the declared limits: "
            f"{str(names[worst])!r} runs from {least[worst]:.4g} to {greatest[worst]:.4g}, where "
            f"{low[worst]:.4g} to {high[worst]:.4g} is allowed."
        )
        if (excess > span).mean() > 0.25 or beyond.mean() > 0.9:
            raise LeaseError(
                f"{problem} They seem to be in other units. Rescale them, or correct the limits "
                "that the file or the --task declares."
            )
        if beyond.any() and not quiet:
            warn(f"{problem} They are clipped.")
        least = least.clip(low, high)
        greatest = greatest.clip(low, high)
    bottom = np.where(np.isfinite(low), low, least)
    top = np.where(np.isfinite(high), high, greatest)
    # An action that never varied still needs a range to be scaled by.
    room = np.where(bottom == top, 1e-3 * (1 + np.abs(actions[0])), 0)
    bottom = (bottom - room * ((low == high) | np.isinf(low))).astype(np.float32)
    top = (top + room * ((low == high) | np.isinf(high))).astype(np.float32)
    channels = replace(data.channels, discrete=False).with_action_limits(bottom, top)
    return replace(data, actions=actions, channels=channels)


def settle_actions(data: Transitions, options: ReadOptions) -> Transitions:
    """Decide the actions' type and limits from the logs and the options, and convert them."""
    high = np.array(options.action_high or data.action_high)
    if options.action_type == "discrete" or (data.discrete and options.action_type is None):
        count = int(high[0]) + 1 if np.isfinite(high[0]) else len(options.action_names)
        return as_choices(data, count)
    # A stated limit that is wider than the declared one corrects it.
    low = np.minimum(data.action_low, _stated(data, options.action_low, np.inf))
    high = np.maximum(data.action_high, _stated(data, options.action_high, -np.inf))
    return with_stated_limits(within_limits(data, low, high), options)


def _stated(data: Transitions, limits: Sequence[float], default: ArrayLike) -> np.ndarray:
    count = len(data.action_names)
    if len(limits) not in (0, 1, count):
        raise LeaseError(f"An action has {count} values. Give one limit, or one for each.")
    return np.broadcast_to(np.asarray(limits or default, np.float32), count)


def with_stated_limits(data: Transitions, options: ReadOptions) -> Transitions:
    """Give the policy the user's limits. The logged actions stay, even where they lie beyond."""
    if data.discrete or not (options.action_low or options.action_high):
        return data
    least, greatest = column_range(data.actions)
    plausible = _plausible_size(least, greatest)
    low = _stated(data, options.action_low, data.action_low)
    high = _stated(data, options.action_high, data.action_high)
    low = np.where(abs(low) <= plausible, low, data.action_low)
    high = np.where(abs(high) <= plausible, high, data.action_high)
    beyond = ((data.actions < low) | (data.actions > high)).mean(axis=0)
    for column, name in enumerate(data.action_names):
        stated = f"{name!r} {low[column]:.4g} to {high[column]:.4g}"
        logged = f"{least[column]:.4g} to {greatest[column]:.4g}"
        if low[column] > high[column] or (
            beyond[column] > 0.9 and least[column] < greatest[column]
        ):
            raise LeaseError(
                f"--action-low and --action-high allow {stated}, where the logs run from {logged}. "
                "The limits seem to be reversed, or in other units. Correct them."
            )
    # An action that is pinned to one value still needs a range to be scaled by.
    room = np.where(low == high, 1e-3 * (1 + abs(low)), 0).astype(np.float32)
    return replace(data, channels=data.channels.with_action_limits(low - room, high + room))
