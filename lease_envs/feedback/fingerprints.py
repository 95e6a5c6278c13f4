"""Short fingerprints of clips, by which labels find their clips again when the logs change.

A fingerprint covers observations alone, since actions are clipped to the limits of a task. Its
upper 24 bits come from the clip's first step, so that a search need not hash every candidate.
"""

import re
import warnings
import zlib
from collections.abc import Sequence

import numpy as np

from lease_envs.base.errors import LeaseError, LeaseWarning
from lease_envs.data.transitions import Transitions

UNKNOWN = -1
_TEXT = re.compile("h[0-9a-f]{14}")
_MAX_NAMED = 30


def _checksum(observations: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(observations + 0.0, "<f4").data)  # -0.0 becomes 0.0.


def clip_fingerprint(data: Transitions, rows: np.ndarray | slice) -> int:
    observations = data.observations[rows]
    return _checksum(observations[0]) >> 8 << 32 | _checksum(observations)


def to_text(fingerprint: int) -> str:
    """The leading letter keeps a spreadsheet from reading a number or a date."""
    return f"h{fingerprint:014x}"


def from_text(column: str, text: str) -> int:
    if text and not _TEXT.fullmatch(text.lower()):
        raise ValueError(
            f"{column} is {text[:40]!r}, which `lease label` did not write. Restore or empty it."
        )
    return int(text[1:], 16) if text else UNKNOWN


class ClipFinder:
    def __init__(self, data: Transitions) -> None:
        self._data = data
        self._heads: dict[int, np.ndarray] = {}

    def _heads_at(self, step: int) -> np.ndarray:
        """[episodes]: the upper bits of the fingerprint of a clip that starts at `step`."""
        data = self._data
        if step not in self._heads:
            self._heads[step] = heads = np.full(len(data.episode_lengths), UNKNOWN, np.int32)
            reached = data.episode_lengths > step
            firsts = (data.observations[data.episode_starts[reached] + step] + 0.0).astype("<f4")
            heads[reached] = [zlib.crc32(first) >> 8 for first in firsts]
        return self._heads[step]

    def holds(self, fingerprint: int, rows: np.ndarray) -> bool:
        return rows[-1] < len(self._data) and clip_fingerprint(self._data, rows) == fingerprint

    def episode(self, fingerprint: int, step: int, offsets: np.ndarray | None) -> int | None:
        """The first episode that has this clip at `step`. `offsets` are the clip's rows less its
        first; None stands for the whole episode."""
        data = self._data
        for episode in np.flatnonzero(self._heads_at(step) == fingerprint >> 32).tolist():
            steps = np.arange(data.episode_lengths[episode]) if offsets is None else offsets
            if self.holds(fingerprint, data.episode_starts[episode] + step + steps):
                return episode
        return None


def name_some(names: Sequence[object]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" * (len(names) > _MAX_NAMED)
    return ", ".join(map(str, names[:_MAX_NAMED])) + more


def report_gone(where: str, gone: Sequence[str], found: int) -> None:
    """Name the labels whose clips the data lacks. If it has none of the clips, it is other data."""
    if gone and not found:
        raise LeaseError(
            f"The labels{where} were given on other data: none of their clips is in this "
            "dataset. Pass the dataset that they were given on. If these are the same episodes in "
            "the same order, with other channels or units, load the labels from a file without "
            "the fingerprint columns."
        )
    if gone:
        warnings.warn(
            f"{len(gone):,} of the labels{where} are left out, because their clips are no "
            f"longer in the data: {name_some(gone)}. Restore those episodes to use them.",
            LeaseWarning,
            stacklevel=3,
        )
