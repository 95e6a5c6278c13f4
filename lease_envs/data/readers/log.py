"""What every reader returns: named columns with one row a step, and what is known of their
roles."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lease_envs.base.errors import LeaseError
from lease_envs.data.channels import numbered
from lease_envs.data.transitions import Frames

CONVENTIONS = {
    "observations": ("observations", "observation", "obs", "observation.state", "states", "state"),
    "successors": ("next_observations", "next_observation", "next_obs", "next_state"),
    "actions": ("actions", "action", "acts"),
    "rewards": ("rewards", "reward", "next.reward"),
    "episode": ("episode_index", "episode_id", "episode"),
    "terminations": ("terminals", "terminations", "terminated", "terminal", "is_terminal"),
    "truncations": ("timeouts", "truncations", "truncated", "timeout"),
    "dones": ("dones", "done"),
    "ends": ("episode_terminals", "is_last"),
    "starts": ("episode_starts", "is_first"),
    "success": ("success", "successes", "is_success", "next.success", "infos/success"),
}
"""The usual keys for each part, in order of preference. `dones` mix terminations and time
limits."""

FLAGS = ("terminations", "truncations", "dones", "ends", "starts")
"""The parts that mark where episodes end."""

SECTION = "\0section"
"""The key that numbers the sections of a text file in which the header comes again."""

_STATE_PAIRS = (
    "true/false on/off yes/no open/closed running/stopped run/stop active/inactive "
    "enabled/disabled occupied/unoccupied"
)
STATES = {
    word: value
    for pair in _STATE_PAIRS.split()
    for word, value in zip(pair.split("/"), (1.0, 0.0), strict=True)
}
"""The words that stand for 1 and 0."""

Cells = Any
"""A column's values: a NumPy array [N, ...], or an Arrow column of text."""


@dataclass(frozen=True)
class Column:
    """What is known of a column before its values are read."""

    shape: tuple[int, ...]
    """The shape of one step."""
    dtype: np.dtype
    names: tuple[str, ...] = ()
    unit: str = ""

    @property
    def is_image(self) -> bool:
        shape = self.shape
        return len(shape) > 2 or (len(shape) == 2 and (self.dtype == np.uint8 or min(shape) >= 16))

    def channels(self, key: str) -> tuple[str, ...]:
        size = math.prod(self.shape)
        if len(self.names) == size:
            return self.names
        return numbered(key, size) if self.shape else (key,)


@dataclass(frozen=True, kw_only=True)
class Log:
    format: str
    steps: int | None
    """The number of rows, or None if it is known only after reading."""
    columns: Mapping[str, Column]
    """The columns that a user can choose from."""
    read: Callable[[Collection[str]], Mapping[str, Cells]]
    """Reads the values of some keys."""
    observations: tuple[str, ...] = ()
    """The keys that hold the observation, if the format says."""
    actions: tuple[str, ...] = ()
    successors: Mapping[str, str] = field(default_factory=dict)
    """For an observation's key, the key of its next value."""
    parts: Mapping[str, str] = field(default_factory=dict)
    """The key for each other part of `CONVENTIONS` that is present, and for these: `step`
    numbers, `padding`, and `finals`, the rows that hold only an episode's last observation."""
    videos: Mapping[str, Frames] = field(default_factory=dict)
    keyed: bool = False
    """Whether the robot's observations are dicts of these columns."""
    is_table: bool = False
    """Whether its rows are stamped records, which must first be put on one time axis."""
    skipped: Counter[str] = field(default_factory=Counter)
    """The rows that the reader itself leaves out, counted by reason."""
    skips_gaps: bool = True
    """Whether a row with a missing value is left out, and not refused."""
    exact_successors: bool = False
    """Whether the format defines its next observations, so that none needs correcting."""
    discrete: bool = False
    limits: tuple[ArrayLike, ArrayLike] = (-np.inf, np.inf)
    """The lower and the upper limits of the keys in `actions`."""
    rate: float | None = None
    simulator: Mapping[str, str | float] = field(default_factory=dict)


def conventional(keys: Iterable[str]) -> dict[str, Any]:
    """Return the fields of a `Log` that follow from the conventional names among `keys`."""
    lower = {key.lower(): key for key in keys}
    parts = {
        part: lower[name]
        for part, usual in CONVENTIONS.items()
        for name in usual[::-1]
        if name in lower
    }
    observed = parts.pop("observations", None)
    acted = parts.pop("actions", None)
    following = parts.pop("successors", None)
    return {
        "observations": (observed,) if observed else (),
        "actions": (acted,) if acted else (),
        "successors": {observed: following} if observed and following else {},
        "parts": parts,
    }


def natural_order(name: object) -> list[str | int]:
    """Return a sort key that puts demo_2 before demo_10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(23) == b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> None:
    if is_lfs_pointer(path):
        raise LeaseError(
            f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository."
        )
