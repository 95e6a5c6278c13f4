"""What a user can say about logs that their format does not. Every command has these flags."""

from dataclasses import asdict, dataclass, fields
from typing import Literal, Self

from lease_envs.base.options import Count, Positive, check_choice, validated


@dataclass(frozen=True)
class ReadOptions:
    """How to read the logs."""

    observations: tuple[str, ...] = ()
    """The columns or keys that hold the observation. * and ? are wildcards."""
    actions: tuple[str, ...] = ()
    """The columns or keys that hold the action. * and ? are wildcards."""
    episode: str | None = None
    """A table's column whose value changes with each episode."""
    time: str | None = None
    """A table's column of seconds or dates. It gives the rate, and a gap in it ends an episode."""
    episode_length: Count | None = None
    """Cut longer episodes into ones of this many steps."""
    observation_names: tuple[str, ...] = ()
    """A name for each observation value, in place of the file's."""
    action_names: tuple[str, ...] = ()
    """A name for each action value or discrete choice, in place of the file's."""
    action_type: Literal["continuous", "discrete"] | None = None
    """Whether an action is a vector of amounts or one choice, numbered from 0."""
    action_low: tuple[float, ...] = ()
    """The least action that the robot allows: one number, or one for each value."""
    action_high: tuple[float, ...] = ()
    """The greatest action that the robot allows: one number, or one for each value."""
    rate: Positive | None = None
    """Steps a second, where the logs do not say."""

    def updated(self, **changes: object) -> Self:
        """A checked copy. One name or number may stand for a list of one."""
        values = asdict(self)
        for name, value in changes.items():
            check_choice("option", name, OPTION_NAMES)
            single = isinstance(values[name], tuple) and isinstance(value, str | int | float)
            values[name] = values[name] if value is None else (value,) if single else value
        return validated(type(self), values)


OPTION_NAMES = tuple(field.name for field in fields(ReadOptions))
