"""Keeping the page's clips to some of the episodes. A choice is a mask [E], or None for all."""

from collections.abc import Sequence

import numpy as np

from lease_envs.base.console import progress
from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions

_PROBED = 8


def episodes_named(data: Transitions, names: Sequence[str]) -> np.ndarray:
    """By the logs' own numbers or names."""
    known = data.episode_names.astype(str)
    if unknown := [name for name in names if name not in known]:
        raise LeaseError(
            f"The logs have no episode {unknown[0]!r}. Pass --episodes as they number them, from "
            f"{known[0]} to {known[-1]}."
        )
    return np.isin(known, names)


def episodes_with_video(data: Transitions, camera: str, length: int) -> np.ndarray | None:
    """For logs whose videos are partly downloaded. None if all have one, or none that could serve.

    All episodes are tried only if one of a few lacks its video.
    """

    def has_video(row: int) -> bool:
        try:
            return len(data.frames(camera, row)) > 0
        except (LeaseError, OSError):
            return False

    starts = data.episode_starts
    if all(map(has_video, starts[:: max(len(starts) // _PROBED, 1)])):
        return None
    found = np.array([has_video(row) for row in progress(starts, "Finding videos", "episode")])
    return found if (data.episode_lengths[found] > length).any() else None
