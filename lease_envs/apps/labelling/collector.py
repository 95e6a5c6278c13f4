"""The labelling loop: which question comes next, which tab gave an answer, and when to stop."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from lease_envs.apps.labelling.questions import PAIRS, Questions, Subject, clips_of, subject_of
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.csv_labels import Pair, Rating, Row, to_preferences
from lease_envs.feedback.numbering import Clip
from lease_envs.feedback.preferences import LABEL_WORDS, PAIR, RATING, STARS, Preferences
from lease_envs.rewards.active_queries import (
    MIN_LABELS,
    ActiveSampler,
    PoolPosterior,
    advise,
    agreement,
)

MIN_REVIEWED = 10
"""Fewer labels cannot show that one of them is mistaken."""
RECENT_QUESTIONS = 2
"""A question shares no step with this many before it, whose answers the reward may not know yet."""


class LabelCollector:
    """Collects answers in a label file, which is its only state, so a restart forgets nothing.

    Questions come from the latest finished fit. The next fit runs in a thread while the person
    watches.
    """

    def __init__(
        self,
        data: Transitions,
        questions: Questions,
        sampler: ActiveSampler,
        earlier: Preferences | None = None,
    ) -> None:
        """`earlier` holds a build's labels, to which the file adds."""
        self.questions = questions
        self._data = data
        self._sampler = sampler
        self._file: Any = questions.file
        self._earlier = earlier
        self._lock = threading.Lock()
        self._fitter = ThreadPoolExecutor(1)
        self._shown: dict[Subject, str] = {}
        """The questions that were shown, each with the reward's prediction if it is a test."""
        self._owners: dict[Subject, str | None] = {}
        self._posterior: PoolPosterior | None = None
        self._before: tuple[Preferences, PoolPosterior | None] | None = None
        self._steadiness: float | None = None
        self._waiting: Future[None] | None = None
        self._fit()

    def _labels(self, rows: list[Row | Rating]) -> Preferences:
        given = to_preferences(rows, self._data)
        if self._earlier is None:
            return given
        return self._earlier.without_withdrawn(self._file.path.name, given).merged(given)

    def _learn(self, labels: Preferences) -> PoolPosterior | None:
        return self._sampler.learn(labels, np.random.default_rng(len(labels)))

    def _fit(self) -> None:
        labels = self._labels(self._file.rows())
        self._posterior = now = self._learn(labels)
        if now is None or len(labels) < MIN_LABELS:
            self._steadiness = None
            return
        # About three quarters of the labels, in strides, so that most answers need no second fit.
        fewer = labels[: len(labels) // 8 * 6]
        if self._before is None or self._before[0] != fewer:
            self._before = fewer, self._learn(fewer)
        if (then := self._before[1]) is not None:
            self._steadiness = agreement(then.returns.mean(axis=0), now.returns.mean(axis=0))

    def refit(self) -> Future[None]:
        """Start a fit on the file as it will be by then. It replaces a fit that has not yet
        begun."""
        with self._lock:
            if self._waiting is not None:
                self._waiting.cancel()
            self._waiting = self._fitter.submit(self._fit)
            return self._waiting

    def first_rows(self, subject: Subject) -> list[int]:
        starts = self._data.episode_starts
        return [int(starts[clip.episode] + clip.start) for clip in clips_of(subject)]

    def _overlapping(self, subjects: list[Subject]) -> np.ndarray:
        starts = [row for subject in subjects for row in self.first_rows(subject)]
        lengths = [clip.length for subject in subjects for clip in clips_of(subject)]
        return self._sampler.pool.overlapping(np.array(starts, int), np.array(lengths, int))

    def is_answered(self, subject: Subject) -> bool:
        return any(
            {*clips_of(subject)} == {*clips_of(subject_of(row))} for row in self._file.rows()
        )

    def next_subject(self) -> Subject | None:
        """Choose a question that is not answered and, if possible, not open in another tab."""
        with self._lock:
            rows = self._file.rows()
            answered = {frozenset(self.first_rows(subject_of(row))) for row in rows}
            if (earlier := self._earlier) is not None:
                answered |= {*map(frozenset, np.c_[earlier.first[:, 0], earlier.second[:, 0]])}
            shown = {frozenset(self.first_rows(subject)) for subject in self._shown}
            # A skip teaches the reward nothing, so it would ask nearly the same again.
            skipped = [subject_of(row) for row in rows if row.skipped]
            avoided = self._overlapping([*skipped, *[*self._shown][-RECENT_QUESTIONS:]])
            for taken in (answered | shown, answered):
                number = len(self._shown)
                if found := self.questions.propose(self._posterior, taken, avoided, number):
                    subject, self._shown[subject] = found
                    return subject
            return None

    def answer(self, row: Row | Rating, tab: str | None) -> tuple[bool, bool]:
        """Store an answer, unless its question has one.

        Return whether the file now holds this answer, and whether it came from this `tab`.
        """
        subject = subject_of(row)
        row = replace(row, predicted=self._shown.get(subject, ""))
        with self._lock:
            held = self._file.add(row)
            if held is row:
                self._owners[subject] = tab
            stored = replace(held, predicted=row.predicted) == row
            return stored, stored and self._owners.get(subject, "") == tab

    def undo(self, row: Row | Rating, tab: str | None) -> bool:
        """Remove an answer. A tab can take back only the answer that it gave, and a script names no
        tab."""
        subject = subject_of(row)
        with self._lock:
            held = [replace(other, predicted="") for other in self._file.rows()]
            if tab is not None and (self._owners.get(subject, tab) != tab or row not in held):
                return False
            self._shown[subject] = ""  # The reward has learned from it, so it is no fair test.
            return self._file.remove(subject)

    def change(self, row: Row | Rating) -> None:
        with self._lock:
            self._file.change(row)

    def _row(self, labels: Preferences, scales: np.ndarray, index: int) -> Row | Rating | None:
        """Convert a build's label to a row, unless the page could not have asked its question."""
        length, other = labels.side_lengths[:, index].tolist()
        sides = labels.first[index, :length], labels.second[index, :other]
        episodes = self._data.episode_of_row
        is_clips = length == other and all(
            (np.diff(rows) == 1).all() and not np.ptp(episodes[rows]) for rows in sides
        )
        kind = PAIR if self.questions.form is PAIRS else RATING
        if not is_clips or labels.label_kinds[index] != kind or labels.place(index) is None:
            return None
        first, second = (self._data.locate(int(rows[0])) for rows in sides)
        if labels.grades is not None and kind == RATING:
            stars = np.interp(labels.grades[index], scales[index], STARS)
            return Rating(Clip(*first, length), round(float(stars), 6))
        words = {label: word for word, label in LABEL_WORDS.items()}
        return Row(Pair(*first, *second, length), words[float(labels.labels[index])])

    def review(self) -> list[tuple[Row | Rating, bool]]:
        """List the answers in the file and in the build, each with whether it is suspected.

        The suspected mistakes come first, the worst at the top, and then the newest answers.
        """
        rows = self._file.rows()
        labels = self._labels(rows)

        def key(row: Row | Rating) -> frozenset[Clip]:
            return frozenset(clips_of(subject_of(row)))

        def starts(index: int) -> frozenset[int]:
            return frozenset({int(labels.first[index, 0]), int(labels.second[index, 0])})

        scales = labels.rating_scales
        earlier = filter(None, (self._row(labels, scales, index) for index in range(len(labels))))
        answers = [*{key(row): row for row in (*earlier, *rows)}.values()][::-1]
        enough = len(labels) >= MIN_REVIEWED
        suspects = self._sampler.suspects(labels, np.random.default_rng(0)) if enough else []
        ranks = {starts(index): rank for rank, index in enumerate(suspects)}
        ranked = [ranks.get(frozenset(self.first_rows(subject_of(row))), np.inf) for row in answers]
        return [(answers[i], ranked[i] < np.inf) for i in np.argsort(ranked, kind="stable")]

    def status(self) -> dict[str, object]:
        rows = self._file.rows()
        given = sum(not row.skipped for row in rows)
        labels = given if self._earlier is None else len(self._labels(rows))
        # A file that the user made may have no column to keep the guesses in.
        guesses = (row.predicted or self._shown.get(subject_of(row), "") for row in rows)
        guessed = [replace(row, predicted=guess) for row, guess in zip(rows, guesses, strict=True)]
        predictions = self.questions.predictions(guessed)
        return {
            "labels": labels,
            "earlier": labels - given,
            "ties": sum(isinstance(row, Row) and row.preferred == "tie" for row in rows),
            "skips": len(rows) - given,
            "last": asdict(subject_of(rows[-1])) if rows else None,
            **advise(labels, self._steadiness, predictions)._asdict(),
        }
