"""Labelled pairs of segments: as rows of a dataset, and as values to fit a reward to."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint
from lease_envs.data.transitions import Transitions

FIRST, TIE, SECOND = 0.0, 0.5, 1.0
"""A label is the paper's y: the probability that the second segment is the better one."""
LABEL_WORDS = {"first": FIRST, "second": SECOND, "tie": TIE}

MAX_LABELS = 10_000
MAX_LABELLED_STEPS = 4_000_000
"""The number of labels times the longest segment."""


def check_label_count(count: int, length: int) -> None:
    if count > MAX_LABELS or count * length > MAX_LABELLED_STEPS:
        raise LeaseError(
            f"{count:,} labels on segments of up to {length:,} steps are past the limit of "
            f"{MAX_LABELS:,} labels, or {MAX_LABELLED_STEPS:,} for labels times steps. "
            "Use fewer labels or shorter segments."
        )


@dataclass(frozen=True, eq=False)
class _Pairs:
    first: np.ndarray
    second: np.ndarray
    lengths: np.ndarray
    """[P]. What a segment holds past its pair's length is padding."""
    labels: np.ndarray
    """[P]: `FIRST`, `SECOND` or `TIE`."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, pairs: slice | np.ndarray) -> Self:
        """The pairs that a slice, a mask or indices choose."""
        index = np.atleast_1d(np.arange(len(self))[pairs])
        width = self.lengths[index].max(initial=0)
        first, second = self.first[index, :width], self.second[index, :width]
        return type(self)(first, second, self.lengths[index], self.labels[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    @property
    def mask(self) -> np.ndarray:
        """[P, L]: true on real steps, false on padding."""
        return np.arange(self.first.shape[1]) < self.lengths[:, None]

    @property
    def fingerprint(self) -> str:
        return fingerprint(*(getattr(self, field.name) for field in fields(self)))


class SegmentPairs(_Pairs):
    """`first` and `second` [P, L, O + A] hold each step's raw observation and action."""


class Preferences(_Pairs):
    """`first` and `second` [P, L] hold the dataset rows of each step."""

    @classmethod
    def from_starts(
        cls, first: np.ndarray, second: np.ndarray, lengths: np.ndarray | int, labels: np.ndarray
    ) -> Self:
        """Segments of consecutive rows. Padding repeats a segment's last row."""
        lengths = np.broadcast_to(lengths, len(labels)).astype(np.int64)
        longest = int(lengths.max(initial=0))
        check_label_count(len(labels), longest)
        steps = np.minimum(np.arange(longest), lengths[:, None] - 1)
        first, second = (np.asarray(rows, np.int64)[:, None] + steps for rows in (first, second))
        return cls(first, second, lengths, np.asarray(labels, np.float32))

    def segments(self, data: Transitions) -> SegmentPairs:
        if max(self.first.max(initial=0), self.second.max(initial=0)) >= len(data):
            raise LeaseError(
                "The preferences name rows past the end of this dataset. Load them with the "
                "dataset that they were given on."
            )
        first, second = data.inputs(self.first), data.inputs(self.second)
        return SegmentPairs(first, second, self.lengths, self.labels)
