"""What the logs cannot tell: actuators that are not excited or move together, and stuck sensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lease_envs.base.text import listing, with_unit
from lease_envs.data.transitions import Transitions
from lease_envs.identify.excitation import SWITCH_LEVELS, Excitation
from lease_envs.identify.regression import SIGNIFICANT
from lease_envs.identify.roles import find_roles

ROWS = 2_000_000
LEAST_HOLD = 20
"""A reading is never called stuck for holding its value over fewer steps than this."""
TOO_SHORT = "These logs are too short to tell whether they show what each actuator does."
PLANT_TEST = "`lease plan-test` plans a short test that would show it."


@dataclass(frozen=True)
class Problem:
    """Something that keeps the logs from supporting a new controller. Printing it explains it.

    Attributes:
        kind: `unexcited`, `collinear` or `stuck`.
        channels: The names of the channels concerned.
        finding: What the logs show.
        advice: What to do about it.
        blocks: Whether it keeps every policy from being called better than the logs.
    """

    kind: Literal["unexcited", "collinear", "stuck"]
    channels: tuple[str, ...]
    finding: str
    advice: str
    blocks: bool = False

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}"


def diagnose(data: Transitions) -> list[Problem]:
    """Find what keeps some logs from supporting a new controller. It needs no labels.

    Args:
        data: The logs. Roles that they lack are inferred first.

    Returns:
        The problems. Excitation is tested only if the logs have about 100 steps for each channel.

    Examples:
        >>> diagnose(lease_envs.load_build("tank").data)
        []
    """
    return problems_of(find_roles(data))


def problems_of(data: Transitions) -> list[Problem]:
    """Diagnose logs under the roles that they have."""
    data = data.without_past()
    return [*_constant(data), *_unexcited(data), *_linked(data), *_stuck(data)]


def describe_support(data: Transitions, problems: list[Problem]) -> str:
    """Say whether the logs can support a new controller."""
    if any(problem.blocks for problem in problems):
        return "These logs cannot support a new controller yet."
    if Excitation.of(data.without_past()) is None:
        return TOO_SHORT
    each = "actuator that moves" if any(p.kind == "unexcited" for p in problems) else "actuator"
    return f"Each {each} is excited, so a model may learn its effect."


def _constant(data: Transitions) -> Iterator[Problem]:
    for column in np.flatnonzero(np.ptp(data.actions, axis=0) == 0):
        action = data.channels.actions[column]
        # Unless wider limits were given, a policy is held to the logged value.
        is_free = data.action_high[column] - data.action_low[column] > 3e-3 * (
            1 + abs(data.actions[0, column])
        )
        finding = f"{action.name!r} never moves, so the logs do not show its effect."
        blocks = bool(is_free and data.channels.is_plant and not data.discrete)
        yield Problem("unexcited", (action.name,), finding, PLANT_TEST, blocks)


def _unexcited(data: Transitions) -> Iterator[Problem]:
    if (excitation := Excitation.of(data)) is None:
        return
    actions = data.channels.actions
    free = [c for c, a in enumerate(actions) if np.ptp(data.actions[:, c]) and not a.terms]
    excited = [column for column in free if excitation.is_excited(column)]
    if data.discrete and excited:  # One-hot choices are collinear by construction.
        return
    for column in sorted({*free} - {*excited}):
        finding = (
            f"{actions[column].name!r} is not excited: it moves only in answer to the readings, so "
            "its effect cannot be told from that of the disturbances."
        )
        yield Problem("unexcited", (actions[column].name,), finding, PLANT_TEST, blocks=True)
    together = [c for c in excited if not excitation.is_excited(c, {*excited} - {c})]
    if names := tuple(actions[column].name for column in together):
        finding = (
            f"{listing(names)} never move apart from the other actuators, so their own effects "
            "cannot be told."
        )
        yield Problem("collinear", names, finding, PLANT_TEST, blocks=True)


def _linked(data: Transitions) -> Iterator[Problem]:
    names = data.action_names
    for action in data.channels.actions:
        for leader, _ in action.terms:
            yield Problem(
                "collinear",
                (names[leader], action.name),
                f"{names[leader]!r} and {action.name!r} always move together.",
                "Policies keep them linked. To free them, test both with `lease plan-test`.",
            )


def _stuck(data: Transitions) -> Iterator[Problem]:
    """Find the readings that hold one value for far longer than they ever do otherwise.

    A set point or a switch holds by design, and a reading that often rests at an end of its range
    has only reached its limit.
    """
    channels = data.channels
    for column in sorted(
        {*channels.measured, *channels.exogenous} - {*channels.setpoints.values()}
    ):
        reading = channels.readings[column]
        values = data.readings[:ROWS, column]
        firsts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
        lengths = np.diff(firsts, append=len(values))
        held = values[firsts]
        # Holds are about geometric in length, so this is how long the longest is by chance.
        by_chance = SIGNIFICANT * np.quantile(lengths, 0.75) * np.log(len(lengths) + 1)
        is_long = lengths >= max(by_chance, LEAST_HOLD)
        for end in np.quantile(values, [0.01, 0.99]):
            is_limit = is_long & (abs(held - end) <= 0.01 * np.ptp(values))
            is_long &= ~is_limit | (is_limit.sum() <= SIGNIFICANT)
        if len(lengths) == 1 and len(values) >= LEAST_HOLD:
            finding = f"{reading.name!r} never changes."
        elif is_long.any() and len(np.unique(held)) > SWITCH_LEVELS:
            longest = np.argmax(lengths * is_long)
            episode, step = data.place(int(firsts[longest]))
            finding = (
                f"{reading.name!r} looks stuck in {lengths[is_long].sum() / len(values):.0%} of "
                f"the steps. It holds {with_unit(f'{held[longest]:g}', reading.unit)} for "
                f"{lengths[longest]:,} steps from episode {episode}, step {step}."
            )
        else:
            continue
        advice = "If that sensor had failed, leave out the channel, or those rows with --where."
        yield Problem("stuck", (reading.name,), finding, advice)
