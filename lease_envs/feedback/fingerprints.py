"""Short fingerprints of clips, by which labels find their clips again when the logs change.

A fingerprint covers observations alone, since actions are clipped to the limits of a task. Its
upper 24 bits come from the clip's first step, so that a search need not hash every candidate.
"""

import re
import warnings
import zlib
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from lease_envs.base.errors import LeaseError, LeaseWarning
from lease_envs.data.transitions import Transitions

UNKNOWN = -1
_TEXT = re.compile("h[0-9a-f]{14}")
_MAX_NAMED = 30
_HEADS: WeakKeyDictionary[Transitions, np.ndarray] = WeakKeyDictionary()


def _checksum(observations: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(observations + 0.0, "<f4").data)  # -0.0 becomes 0.0.


def clip_fingerprint(data: Transitions, rows: np.ndarray | slice) -> int:
    observations = data.readings[rows]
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

    @property
    def _heads(self) -> np.ndarray:
        """[N]: the upper bits of the fingerprint of a clip that starts at each row."""
        if self._data not in _HEADS:  # A page reads its file again at every answer.
            rows = np.ascontiguousarray(self._data.readings + 0.0, "<f4")
            _HEADS[self._data] = np.array([zlib.crc32(row) >> 8 for row in rows], np.int32)
        return _HEADS[self._data]

    def holds(self, fingerprint: int, rows: np.ndarray) -> bool:
        return rows[-1] < len(self._data) and clip_fingerprint(self._data, rows) == fingerprint

    def first_row(self, fingerprint: int, offsets: np.ndarray | None) -> int | None:
        """Find where a clip starts. `offsets` are its rows relative to its first, or None for an
        episode."""
        data = self._data
        rows = np.flatnonzero(self._heads == fingerprint >> 32)
        if offsets is None:
            rows = np.intersect1d(rows, data.episode_starts)
        for row in rows.tolist():
            room = data.episode_ends[data.episode_of_row[row]] - row
            steps = np.arange(room) if offsets is None else offsets
            if steps.max() < room and self.holds(fingerprint, row + steps):
                return row
        return None


def name_some(names: Sequence[object]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" * (len(names) > _MAX_NAMED)
    return ", ".join(map(str, names[:_MAX_NAMED])) + more


def report_gone(where: str, gone: Sequence[str], found: int) -> None:
    """Warn of the labels whose clips the data lacks, or refuse the data if it has none of them."""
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
