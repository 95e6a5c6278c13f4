"""What a user can say about logs that their format does not. Every command has these flags."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Literal, NamedTuple, Self

from annotated_types import Interval

from lease_envs.base.errors import LeaseError
from lease_envs.base.options import Count, Positive, check_choice, validated
from lease_envs.data.memory import MAX_MEMORY


@dataclass(frozen=True)
class ReadOptions:
    """How to read the logs, and what their channels are.

    Each field is also a flag of the commands, and a keyword of `load_dataset` and `build`.
    """

    observations: tuple[str, ...] = ()
    """The columns or keys that hold the observation. * and ? are wildcards."""
    actions: tuple[str, ...] = ()
    """The columns or keys that hold the action. * and ? are wildcards."""
    episode: str | None = None
    """A table's column whose value changes with each episode."""
    time: str | None = None
    """A table's column of times or dates, or none. By default it is found by its type or name."""
    time_format: str | None = None
    """How its dates are spelled, such as %d/%m/%Y %H:%M:%S."""
    time_zone: str | None = None
    """The zone of its local times, such as Europe/Berlin. By default a change of the clock is
    recognised from the stamps."""
    where: tuple[str, ...] = ()
    """Use only the rows that meet all these conditions, such as MODE=AUTO, "MODE=AUTO|CAS" or
    "Load>10"."""
    tag: str | None = None
    """In a long table of time, tag and value: the column of tags."""
    value: str | None = None
    """In a long table: the column of values."""
    hold: tuple[str, ...] = ()
    """The channels that are written only when they change, or none. Others are inferred."""
    episode_length: Count | None = None
    """Cut longer episodes into ones of this many steps."""
    observation_names: tuple[str, ...] = ()
    """A name for each observation value, in place of the file's."""
    action_names: tuple[str, ...] = ()
    """A name for each action value or discrete choice, in place of the file's."""
    action_type: Literal["continuous", "discrete"] | None = None
    """Whether an action is a vector of amounts or one choice, numbered from 0."""
    action_low: tuple[float, ...] = ()
    """The lowest action that a policy may take: one number for all, or one for each."""
    action_high: tuple[float, ...] = ()
    """The highest action that a policy may take: one number for all, or one for each."""
    rate: Positive | None = None
    """Steps a second, where the logs do not say. A table with times is resampled to it."""
    setpoints: tuple[str, ...] | None = None
    """Each controlled variable with its set point, such as PV=SP or PV=65, or none. By default they
    are inferred."""
    effect: tuple[str, ...] = ()
    """The known sign of an action's effect on a reading, such as "Cooling:SAT=-"."""
    exogenous: tuple[str, ...] | None = None
    """The disturbances, which no action moves, or none. By default they are inferred."""
    angles: tuple[str, ...] | None = None
    """The angles that wrap around, in radians or degrees, or none. By default they are inferred."""
    ends: Literal["failure", "success"] | None = None
    """Why episodes terminate. By default it is taken from a success column, the task or the
    labels."""
    memory: Annotated[int, Interval(ge=0, le=MAX_MEMORY)] | None = None
    """How many past steps models and policies see. By default a build finds what is needed."""
    max_change: tuple[str, ...] = ()
    """Rate limits: how far an action may move in one step, such as Valve=5."""
    keep: tuple[str, ...] = ()
    """Linear conditions, such as "PV<85", "PV-SP<2" or "Heat+Cool<100". Those on actions hold
    exactly. A policy is trained to respect those on readings alone."""

    def updated(self, **changes: object) -> Self:
        """Return a validated copy with `changes`, which are given by their fields' names.

        A single value may stand for a list, and a dict for texts of the form KEY=VALUE.
        """
        values = asdict(self)
        for name, value in changes.items():
            check_choice("option", name, OPTION_NAMES)
            if isinstance(value, Mapping):
                value = [f"{key}={part}" for key, part in value.items()]
            if name in _LISTS and isinstance(value, str | int | float):
                value = [value]
            if value is not None:
                values[name] = value
        return validated(type(self), values)

    def given(self) -> dict[str, object]:
        """Return the options that differ from their defaults."""
        defaults = asdict(ReadOptions())
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}


OPTION_NAMES = tuple(field.name for field in fields(ReadOptions))
_LISTS = {field.name for field in fields(ReadOptions) if "tuple" in str(field.type)}


class Condition(NamedTuple):
    name: str
    sign: str
    value: str

    @classmethod
    def parse(cls, text: str, flag: str, example: str) -> "Condition":
        match = re.fullmatch(r"(.*[^<>=!])(<=|>=|!=|==|<|>|=)([^<>=]+)", text.strip())
        if match is None:
            raise LeaseError(f'{flag} {text!r} is not understood. Write it as in "{example}".')
        name, sign, value = (part.strip() for part in match.groups())
        return cls(name, "=" if sign == "==" else sign, value)


def conditions(options: ReadOptions) -> list[Condition]:
    return [Condition.parse(text, "--where", "MODE=AUTO") for text in options.where]
