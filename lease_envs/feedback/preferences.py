"""Labels of every kind: as rows of a dataset, and as values to fit a reward to.

A label is one answer: a pair with its preference, or one clip with its grade.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.fingerprints import UNKNOWN, ClipFinder, clip_fingerprint, report_gone

FIRST, TIE, SECOND = 0.0, 0.5, 1.0
"""A label is the paper's y: the probability that the second segment is the better one."""
LABEL_WORDS = {"first": FIRST, "second": SECOND, "tie": TIE}

PAIR, RATING, SUCCESS, RANKING = range(4)
"""A label's scale. Grades are compared only within one scale. Each ranking is a scale of its own,
numbered from `RANKING`. Ratings on any further scales are numbered from -1 down."""

MAX_LABELS = 10_000
MAX_LABELLED_STEPS = 4_000_000
"""The number of labels times the longest segment."""
SEGMENT_LENGTH = 50
"""The default number of steps in a clip. A graded clip counts as at most this long."""
_MAX_COMPARED = 40

_BLANKS = {
    "grades": np.nan,
    "scales": PAIR,
    "files": 0,
    "lines": 0,
    "clip_fingerprints": UNKNOWN,
    "clip_starts": 0,
    "whole": False,
}
"""The value of each optional field for a label that it does not apply to."""


STARS = (1.0, 5.0)
RATING_SCALES = (STARS, (0, 1), (0, 5), (1, 10), (0, 10), (0, 100))
"""The scales that people rate on. Ratings are read on the first one that holds them all."""


def rating_scale(ratings: np.ndarray) -> tuple[float, float]:
    """Return the worst and the best rating of the scale that these were given on."""
    least, most = float(ratings.min()), float(ratings.max())
    own = (min(least, -most), max(most, -least)) if least < 0 else (least, most)
    return next(((low, high) for low, high in RATING_SCALES if low <= least <= most <= high), own)


def check_label_count(count: int, length: int) -> None:
    if count > MAX_LABELS or count * length > MAX_LABELLED_STEPS:
        raise LeaseError(
            f"{count:,} labels on segments of up to {length:,} steps are past the limit of "
            f"{MAX_LABELS:,} labels, or {MAX_LABELLED_STEPS:,} for labels times steps. "
            "Use fewer labels or shorter segments."
        )


class Comparisons(NamedTuple):
    """Q pairs that the labels state or imply. They score a reward, and nothing is fitted to
    them."""

    first: np.ndarray
    """[Q]: the label whose first clip is the first here."""
    second: np.ndarray
    """[Q]: the label whose second clip is the second here."""
    labels: np.ndarray


@dataclass(frozen=True, eq=False)
class _Labels:
    first: np.ndarray
    second: np.ndarray
    """A graded clip is both the first and the second."""
    lengths: np.ndarray
    """[P]: the lengths of the first clips. The values past a clip's length are padding."""
    labels: np.ndarray
    """[P]: `FIRST`, `SECOND` or `TIE`; NaN for a graded clip."""
    second_lengths: np.ndarray | None = None
    """[P], or None if they equal `lengths`."""
    grades: np.ndarray | None = None
    """[P]: a rating, 1 or 0 for success, or minus a rank; NaN for a pair. None if all are pairs."""
    scales: np.ndarray | None = None

    def __post_init__(self) -> None:
        """Normalise the fields, so that equal labels are equal however they were sliced or
        joined."""
        if self.second_lengths is not None and (self.second_lengths == self.lengths).all():
            object.__setattr__(self, "second_lengths", None)
        if self.scales is not None and not self.scales.any():
            object.__setattr__(self, "scales", None)
            object.__setattr__(self, "grades", None)
        if self.scales is not None:
            object.__setattr__(self, "scales", _in_order_of_appearance(self.scales))

    def _arrays(self) -> dict[str, np.ndarray]:
        return {f.name: x for f in fields(self) if (x := getattr(self, f.name)) is not None}

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, labels: slice | np.ndarray) -> Self:
        """Return the labels that a slice, a mask or indices choose."""
        index = np.atleast_1d(np.arange(len(self))[labels])
        width = self.side_lengths[:, index].max(initial=0)
        chosen = {
            name: array[index, :width] if name in ("first", "second") else array[index]
            for name, array in self._arrays().items()
        }
        return type(self)(**chosen)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    @property
    def fingerprint(self) -> str:
        """A hash of what the labels say, which ignores the files that they came from."""
        said = (getattr(self, field.name) for field in fields(_Labels))
        return fingerprint(*(array for array in said if array is not None))

    @property
    def side_lengths(self) -> np.ndarray:
        """[2, P]: the lengths of the first and the second clips."""
        second = self.lengths if self.second_lengths is None else self.second_lengths
        return np.stack([self.lengths, second])

    @property
    def label_scales(self) -> np.ndarray:
        return np.full(len(self), PAIR) if self.scales is None else self.scales

    @property
    def label_kinds(self) -> np.ndarray:
        """[P]: the scales, with every scale of ratings given as `RATING`."""
        return np.where(self.label_scales < 0, RATING, self.label_scales)

    @property
    def graded(self) -> np.ndarray:
        """[P]: true for a rated, flagged or ranked clip, and false for a pair."""
        return self.label_scales != PAIR

    def by_scale(self) -> dict[int, np.ndarray]:
        """Return the indices of the graded labels, for each scale."""
        scales = self.label_scales
        return {s: np.flatnonzero(scales == s) for s in np.unique(scales[self.graded]).tolist()}

    @property
    def typical_length(self) -> float:
        pairs = self.side_lengths.min(axis=0)[~self.graded]
        return float(pairs.mean() if len(pairs) else min(self.lengths.mean(), SEGMENT_LENGTH))

    @property
    def step_weights(self) -> np.ndarray:
        """[2, P, L]: a clip's score is the sum of its rewards times these.

        That is its mean reward, times the steps of the pair's shorter clip, or times the typical
        length if it is graded. So a constant added to the reward changes no comparison.
        """
        lengths = self.side_lengths[..., None]
        counted = lengths.min(axis=0)
        if self.graded.any():
            counted = np.where(self.graded[:, None], self.typical_length, counted)
        return ((np.arange(self.first.shape[1]) < lengths) * (counted / lengths)).astype(np.float32)

    def comparisons(self) -> Comparisons:
        """List the pairs, and then each graded clip against a sample of the others on its scale."""
        pairs = np.flatnonzero(~self.graded)
        found = [(pairs, pairs, self.labels[pairs])]
        for members in self.by_scale().values():
            assert self.grades is not None
            members = np.random.default_rng(0).permutation(members)
            for gap in range(1, min(len(members), _MAX_COMPARED + 1)):
                first, second = members[:-gap], members[gap:]
                signs = np.sign(self.grades[second] - self.grades[first])
                found.append((first[signs != 0], second[signs != 0], signs[signs != 0] > 0))
        first, second, labels = map(np.concatenate, zip(*found, strict=True))
        return Comparisons(first, second, labels)

    @property
    def informative(self) -> bool:
        """Whether any clip is said to be better than another."""
        return bool((self.comparisons().labels != TIE).any())


class SegmentPairs(_Labels):
    """`first` and `second` [P, L, O + A] hold each step's raw observation and action."""


@dataclass(frozen=True, eq=False)
class Preferences(_Labels):
    """P labels on some logs: pairs, ratings, success flags and rankings.

    They can be counted with `len`, and sliced, as in `preferences[:100]`.

    Attributes:
        first: [P, L]: the dataset rows of each first clip, padded past its length.
        second: [P, L]: the same for each second clip. A graded clip is on both sides.
        lengths: [P]: the lengths of the first clips.
        labels: [P]: 0 if the first is better, 1 if the second is, 0.5 for a tie, and NaN for a
            grade.
        second_lengths: [P]: the lengths of the second clips, or None if they equal `lengths`.
        grades: [P]: a rating, 1 or 0 for success, or minus a rank. None if all labels are pairs.
        scales: [P]: which grades are compared with each other.
        files: [P, W]: the name of each label's file in UTF-8, padded with zeros.
        lines: [P]: each label's line in that file.
        clip_fingerprints: [P, 2]: hashes by which the clips are found again in changed logs.
        clip_starts: [P, 2]: the step of its episode at which each clip starts.
        whole: [P]: true for a rating of a whole episode that is cut. Its clip is the longest piece.
    """

    files: np.ndarray | None = None
    lines: np.ndarray | None = None
    clip_fingerprints: np.ndarray | None = None
    clip_starts: np.ndarray | None = None
    whole: np.ndarray | None = None

    @classmethod
    def from_starts(
        cls,
        first: np.ndarray,
        second: np.ndarray,
        lengths: np.ndarray | int,
        labels: np.ndarray,
        second_lengths: np.ndarray | None = None,
    ) -> Self:
        """Make pairs of clips of consecutive rows. Padding repeats a clip's last row."""
        lengths = np.broadcast_to(lengths, len(labels)).astype(np.int64)
        both = np.array([lengths, lengths if second_lengths is None else second_lengths], np.int64)
        longest = int(both.max(initial=0))
        check_label_count(len(labels), longest)
        steps = np.minimum(np.arange(longest), both[..., None] - 1)
        first, second = np.array([first, second], np.int64)[..., None] + steps
        return cls(first, second, lengths, np.asarray(labels, np.float32), both[1])

    @classmethod
    def from_grades(
        cls,
        starts: np.ndarray,
        lengths: np.ndarray | int,
        grades: np.ndarray,
        scales: np.ndarray | int = RATING,
    ) -> Self:
        """Make labels on single clips. Within a scale, the higher grade is the better."""
        clips = cls.from_starts(starts, starts, lengths, np.full(len(grades), np.nan))
        scales = np.broadcast_to(scales, len(grades))
        return replace(clips, grades=np.asarray(grades, np.float64), scales=scales)

    @classmethod
    def joined(cls, parts: Sequence["Preferences"]) -> Self:
        """Concatenate the labels of all parts, in order."""
        width = max(part.first.shape[1] for part in parts)
        check_label_count(sum(map(len, parts)), width)
        parts = [part for part in parts if len(part)] or parts[:1]
        stored = [part._arrays() | {"second_lengths": part.side_lengths[1]} for part in parts]
        for number, arrays in enumerate(stored):
            if (scales := arrays.get("scales")) is not None:
                arrays["scales"] = scales + (scales >= RANKING) * number * MAX_LABELS
        joined = {}
        for name in {name for arrays in stored for name in arrays}:
            widest = max((a[name] for a in stored if name in a), key=lambda x: x.shape[1:])
            joined[name] = np.concatenate(
                [_widened(name, a.get(name), len(a["labels"]), widest) for a in stored]
            )
        return cls(**joined)

    @property
    def rating_scales(self) -> np.ndarray:
        """[P, 2]: the two ends of each rating's scale, and NaN for other labels."""
        ends = np.full((len(self), 2), np.nan)
        for members in self.by_scale().values():
            if self.grades is not None and self.label_kinds[members[0]] == RATING:
                ends[members] = rating_scale(self.grades[members])
        return ends

    @property
    def distinct_rating_scales(self) -> list[tuple[float, float]]:
        ends = self.rating_scales[self.label_kinds == RATING]
        return [*dict.fromkeys(map(tuple, ends.tolist()))]

    @classmethod
    def joined_by_scale(cls, parts: Sequence["Preferences"]) -> Self:
        """Concatenate the parts, and keep ratings apart that seem to be on different scales.

        A scale is only inferred: 2 to 5 could be stars or marks out of ten. So no rating is
        converted, and a wrong guess merely leaves out the comparisons between two parts.
        """
        return cls.joined(parts)._on_scales(np.vstack([part.rating_scales for part in parts]))

    def _on_scales(self, ends: np.ndarray) -> Self:
        """Give the ratings one scale for each distinct row of `ends` [P, 2]."""
        rated = self.label_kinds == RATING
        scales = self.label_scales.copy()
        scales[rated] = -1 - np.unique(ends[rated], axis=0, return_inverse=True)[1].ravel()
        return replace(self, scales=scales)

    def contradicted_by(self, other: "Preferences") -> np.ndarray:
        """Mark the labels [P] to whose question `other` gives another answer."""
        theirs = defaultdict(set)
        for question, answer in zip(other._identities(), other._answers(), strict=True):
            theirs[question].add(answer)
        mine = zip(self._identities(), self._answers(), strict=True)
        return np.array([bool(theirs[question] - {answer}) for question, answer in mine], bool)

    def _answers(self) -> list[float]:
        """List each grade, or each pair's label with the earlier clip taken as the first."""
        swapped = self.first[:, 0] > self.second[:, 0]
        labels = np.where(swapped, 1 - self.labels, self.labels)
        return np.where(self.graded, self.grades if self.grades is not None else 0, labels).tolist()

    def _identities(self) -> list[Hashable]:
        """Identify what each label is about, regardless of its answer and of which side a clip is
        on."""
        sides = zip((self.first, self.second), self.side_lengths.tolist(), strict=True)
        clips = ([*zip(rows[:, :1].ravel().tolist(), n, strict=True)] for rows, n in sides)
        about = [frozenset(pair) for pair in zip(*clips, strict=True)]
        ranked = defaultdict(set)
        for scale, clip in zip(scales := self.label_kinds.tolist(), about, strict=True):
            ranked[scale].add(clip)
        kinds = {s: frozenset(found) if s >= RANKING else s for s, found in ranked.items()}
        return [(kinds[scale], clip) for scale, clip in zip(scales, about, strict=True)]

    def merged(self, other: "Preferences") -> Self:
        """Join two sets of labels on the same logs.

        Args:
            other: The newer labels. Where both hold the same pair, rated clip or ranking, its
                answer replaces the earlier one. Ratings on different scales are kept apart.

        Returns:
            The labels of both.
        """
        mine = self._identities()
        theirs = other._identities()
        places = {key: i for i, key in enumerate(_numbered(mine))}
        replaced = {*theirs}
        kept = [i for i, key in enumerate(mine) if key not in replaced]
        order = kept + [places.get(key, len(mine)) for key in _numbered(theirs)]
        ends = np.vstack([self.rating_scales[kept], other.rating_scales])
        both = self.joined([self[np.array(kept, int)], other])._on_scales(ends)
        return both[np.argsort(order, kind="stable")]

    def without_withdrawn(self, file: str, present: "Preferences") -> Self:
        """Remove the labels from `file` that it no longer holds.

        A file that lacks most of them is taken to have been started afresh, and withdraws none.
        """
        places = map(self.place, range(len(self)))
        own = np.array([place is not None and place[0] == file for place in places], bool)
        held = {*present._identities()}
        withdrawn = own & np.array([key not in held for key in self._identities()], bool)
        return self[~withdrawn] if 2 * withdrawn.sum() <= own.sum() else self

    def from_file(self, name: str, lines: Sequence[int]) -> Self:
        """Record the file and the lines, counted from 1, that these labels came from."""
        files = np.tile(np.frombuffer(name.encode(errors="replace"), np.uint8), (len(self), 1))
        return replace(self, files=files, lines=np.array(lines, np.int64))

    def place(self, index: int) -> tuple[str, int] | None:
        """Return the file name and line of label `index`, or None if it came from no file."""
        if self.files is None or self.lines is None or not self.lines[index]:
            return None
        return self.files[index].tobytes().rstrip(b"\0").decode(), int(self.lines[index])

    def _clips(self) -> list[tuple[int, int, np.ndarray]]:
        """List each clip's label, side and rows."""
        sides = (self.first, self.second)
        lengths = self.side_lengths
        return [(i, s, sides[s][i, : lengths[s, i]]) for i in range(len(self)) for s in (0, 1)]

    def given_on(self, data: Transitions) -> Self:
        """Record the fingerprints of the clips in `data`, so that `on` can find them again."""
        self._check_rows(data)
        found = [(clip_fingerprint(data, r), data.locate(r[0])[1]) for *_, r in self._clips()]
        prints, starts = np.array(found, np.int64).reshape(-1, 2, 2).transpose(2, 0, 1).copy()
        return replace(self, clip_fingerprints=prints, clip_starts=starts)

    def on(self, data: Transitions) -> Self:
        """Find the labelled clips in logs whose episodes may have been added, moved or removed.

        Args:
            data: The changed logs.

        Returns:
            The labels as rows of `data`. Those whose clips are gone are left out, with a warning.

        Raises:
            LeaseError: If none of the clips is in `data`.
        """
        if self.clip_fingerprints is None or self.clip_starts is None:
            return self.given_on(data)
        finder = ClipFinder(data)
        sides = np.stack([self.first, self.second])
        gone = np.zeros(len(self), bool)
        known = self.clip_fingerprints[:, 0] != UNKNOWN
        for i, side, rows in self._clips():
            wanted = int(self.clip_fingerprints[i, side])
            if known[i] and not finder.holds(wanted, rows):
                if (start := finder.first_row(wanted, rows - rows[0])) is None:
                    gone[i] = True
                else:
                    sides[side, i] += start - rows[0]
        places = {i: self.place(i) for i in np.flatnonzero(gone).tolist()}
        names = [f"{at[0]} line {at[1]}" if at else f"label {i + 1}" for i, at in places.items()]
        report_gone("", names, int((known & ~gone).sum()))
        return replace(self, first=sides[0], second=sides[1])[~gone].given_on(data)

    def _check_rows(self, data: Transitions) -> None:
        if max(self.first.max(initial=0), self.second.max(initial=0)) >= len(data):
            raise LeaseError(
                "The preferences name rows past the end of this dataset. Load them with the "
                "dataset that they were given on."
            )

    def segments(self, data: Transitions) -> SegmentPairs:
        self._check_rows(data)
        if (prints := self.clip_fingerprints) is not None and any(
            prints[i, side] not in (UNKNOWN, clip_fingerprint(data, rows))
            for i, side, rows in self._clips()
        ):
            raise LeaseError(
                "The preferences were given on other data, or its episodes have moved. Load them "
                "with this dataset, or follow their clips with `preferences.on(data)`."
            )
        said: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(_Labels)}
        steps = {"first": data.inputs(self.first), "second": data.inputs(self.second)}
        return SegmentPairs(**said | steps)


def _numbered(keys: list[Hashable]) -> list[tuple[Hashable, int]]:
    """Pair each key with the number of times that it has occurred before."""
    seen: Counter[Hashable] = Counter()
    numbered = []
    for key in keys:
        numbered.append((key, seen[key]))
        seen[key] += 1
    return numbered


def _in_order_of_appearance(scales: np.ndarray) -> np.ndarray:
    """Renumber the rankings and the scales of ratings, so that neither has gaps."""
    appearing = [*dict.fromkeys(scales.tolist())]
    of_ratings = (scale for scale in appearing if scale < 0 or scale == RATING)
    of_rankings = (scale for scale in appearing if scale >= RANKING)
    numbers = {scale: -index or RATING for index, scale in enumerate(of_ratings)}
    numbers |= {scale: RANKING + index for index, scale in enumerate(of_rankings)}
    return np.array([numbers.get(scale, scale) for scale in scales.tolist()], np.int64)


def _widened(name: str, array: np.ndarray | None, count: int, like: np.ndarray) -> np.ndarray:
    if array is None:
        return np.full((count, *like.shape[1:]), _BLANKS[name], like.dtype)
    if array.shape[1:] == like.shape[1:]:
        return array
    padding = (0, 0), (0, like.shape[1] - array.shape[1])
    return np.pad(array, padding) if name == "files" else np.pad(array, padding, "edge")
