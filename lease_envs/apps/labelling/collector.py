"""The labelling loop: which question comes next, which tab gave an answer, and when to stop."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from lease_envs.apps.labelling.questions import Questions, Subject, clips_of, subject_of
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.csv_labels import Rating, Row, to_preferences
from lease_envs.feedback.preferences import Preferences
from lease_envs.rewards.active_queries import (
    MIN_LABELS,
    ActiveSampler,
    PoolPosterior,
    advise,
    agreement,
)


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

    def is_answered(self, subject: Subject) -> bool:
        return any(
            {*clips_of(subject)} == {*clips_of(subject_of(row))} for row in self._file.rows()
        )

    def next_subject(self) -> Subject | None:
        """Choose a question that is not answered and, if possible, not open in another tab."""
        with self._lock:
            answered = {frozenset(self.first_rows(subject_of(row))) for row in self._file.rows()}
            if (earlier := self._earlier) is not None:
                answered |= {*map(frozenset, np.c_[earlier.first[:, 0], earlier.second[:, 0]])}
            shown = {frozenset(self.first_rows(subject)) for subject in self._shown}
            for taken in (answered | shown, answered):
                if found := self.questions.propose(self._posterior, taken, len(self._shown)):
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
