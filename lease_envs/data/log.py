"""What a reader makes of a format: named columns with one row a step, and their known roles."""

import importlib
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Frames, numbered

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
}  # fmt: skip
"""The usual keys for each role, best first. `dones` mix terminations and time limits."""


@dataclass(frozen=True)
class Column:
    """What is known of a column before its values are read."""

    shape: tuple[int, ...]
    """Of one step."""
    dtype: np.dtype
    names: tuple[str, ...] = ()

    @property
    def is_image(self) -> bool:
        shape = self.shape
        return len(shape) > 2 or (len(shape) == 2 and (self.dtype == np.uint8 or min(shape) >= 16))

    def channels(self, key: str) -> tuple[str, ...]:
        size = math.prod(self.shape)
        if len(self.names) == size:
            return self.names
        return numbered(key, size) if self.shape else (key,)


@dataclass(frozen=True)
class Log:
    format: str
    steps: int | None
    """None if only reading tells."""
    columns: Mapping[str, Column]
    """What a user can choose from."""
    read: Callable[[Collection[str]], Mapping[str, np.ndarray]]
    """Keys to their values, as [N, ...]. It is called once."""
    observations: tuple[str, ...] = ()
    """The keys that the format says hold the observation, if it says."""
    actions: tuple[str, ...] = ()
    successors: Mapping[str, str] = field(default_factory=dict)
    """For an observation's key, the key of its next value."""
    roles: Mapping[str, str] = field(default_factory=dict)
    """The key for each other role of `CONVENTIONS` that is present, `step` and `padding`."""
    videos: Mapping[str, Frames] = field(default_factory=dict)
    keyed: bool = False
    """Whether the robot's observations are dicts of these columns."""
    skips_gaps: bool = True
    """Whether a row with a missing value is left out, and not refused."""
    exact_ends: bool = False
    """Whether the format defines its ends and successors, so that none needs mending."""
    discrete: bool = False
    limits: tuple[ArrayLike, ArrayLike] = (-np.inf, np.inf)
    """Of the keys in `actions`."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Transitions` that the format states, such as `rate`."""


def conventional(keys: Iterable[str]) -> dict[str, Any]:
    """The fields of a `Log` that follow from the usual names among `keys`."""
    lower = {key.lower(): key for key in keys}
    roles = {
        role: lower[name]
        for role, usual in CONVENTIONS.items()
        for name in usual[::-1]
        if name in lower
    }
    observed, acted, following = (
        roles.pop(role, None) for role in ("observations", "actions", "successors")
    )
    return {
        "observations": (observed,) if observed else (),
        "actions": (acted,) if acted else (),
        "successors": {observed: following} if observed and following else {},
        "roles": roles,
    }


def natural_order(name: object) -> list[str | int]:
    """A sort key that puts demo_2 before demo_10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(23) == b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> None:
    if is_lfs_pointer(path):
        raise LeaseError(
            f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository."
        )


def optional_module(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise LeaseError(
            f"Reading this needs {name.partition('.')[0]} ({error}). Install it with "
            f"`pip install 'lease-rl[{extra}]'`."
        ) from error
