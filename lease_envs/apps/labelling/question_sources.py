"""The page's three sources of questions: labels, episodes' endings, and a blind check."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lease_envs.apps.labelling.collector import LabelCollector
from lease_envs.apps.labelling.questions import (
    ENDINGS,
    PAIRS,
    Form,
    Subject,
    answer_of,
    clips_of,
    subject_of,
)
from lease_envs.apps.player.viewer import Playback, Viewer, place
from lease_envs.base.files import locked
from lease_envs.data.transitions import Transitions
from lease_envs.evaluation.blind_check import (
    MAX_ANSWERS,
    Answer,
    Check,
    Tally,
    read_check,
    write_answers,
)
from lease_envs.feedback.csv_labels import Rating, Row, parse_rating
from lease_envs.feedback.imagined import IMAGINED, LOGGED
from lease_envs.feedback.label_file import FlagFile
from lease_envs.feedback.numbering import Clip

Cells = Mapping[str, str]
"""A question as it was shown, with its answer. A source raises `ValueError` if they are invalid."""

TITLES = ("First", "Second")


class Shown(NamedTuple):
    subject: dict[str, Any] | None
    """What the question is about, or None if nothing is left to ask."""
    clips: list[Playback]


class Receipt(NamedTuple):
    stored: bool
    """Whether the file now holds this answer. An earlier answer is never overwritten."""
    own: bool
    """Whether it came from the tab that is asking."""


class Given(NamedTuple):
    """An answer that can be reviewed."""

    subject: dict[str, Any]
    answer: str
    places: list[str]
    """Where each of its clips begins in the logs."""
    suspected: bool = False


def _given(row: Row | Rating, data: Transitions, suspected: bool = False) -> Given:
    subject = subject_of(row)
    places = [place(data, int(clip.rows(data)[0])) for clip in clips_of(subject)]
    return Given(asdict(subject), answer_of(row), places, bool(suspected))


class QuestionSource(ABC):
    """What the server needs of each kind of question."""

    form: Form

    @abstractmethod
    def next(self, camera: str | None) -> Shown: ...

    @abstractmethod
    def show(self, cells: Cells, camera: str | None) -> Shown: ...

    @abstractmethod
    def answer(self, cells: Cells, tab: str | None) -> Receipt: ...

    @abstractmethod
    def undo(self, cells: Cells, tab: str | None) -> bool: ...

    def review(self) -> list[Given]:
        """List the answers that can be changed, in the order in which to look at them."""
        return []

    def change(self, cells: Cells) -> None:
        raise ValueError("these answers cannot be changed, other than by undoing them.")

    def status(self) -> dict[str, Any]:
        return {}

    def after_reply(self, camera: str | None, changed: bool) -> None:  # noqa: B027
        """Do any work that must not delay the reply."""


class LabelSource(QuestionSource):
    """Pairs or ratings of logged clips. The next pictures are prepared while the person watches."""

    def __init__(self, collector: LabelCollector, viewer: Viewer) -> None:
        self.form = collector.questions.form
        self._collector = collector
        self._parse = collector.questions.parse
        self._viewer = viewer
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(1)
        self._ready: dict[str | None, Future[tuple[Subject | None, Shown]]] = {}
        """The question that has been prepared ahead, by camera."""

    def _shown(self, subject: Subject | None, camera: str | None) -> Shown:
        if subject is None:
            return Shown(None, [])
        titles = self._collector.questions.titles
        parts = zip(titles, self._collector.first_rows(subject), clips_of(subject), strict=True)
        clips = [self._viewer.clip(title, row, clip.length, camera) for title, row, clip in parts]
        return Shown(asdict(subject), clips)

    def _fresh(self, camera: str | None) -> tuple[Subject | None, Shown]:
        subject = self._collector.next_subject()
        return subject, self._shown(subject, camera)

    def next(self, camera: str | None) -> Shown:
        with self._lock:
            ready = self._ready.pop(camera, None)
        if ready is not None and ready.exception() is None:
            subject, shown = ready.result()
            if subject is not None and not self._collector.is_answered(subject):
                return shown
        return self._fresh(camera)[1]

    def show(self, cells: Cells, camera: str | None) -> Shown:
        return self._shown(subject_of(self._parse(cells)), camera)

    def answer(self, cells: Cells, tab: str | None) -> Receipt:
        return Receipt(*self._collector.answer(self._parse(cells), tab))

    def undo(self, cells: Cells, tab: str | None) -> bool:
        return self._collector.undo(self._parse(cells), tab)

    def review(self) -> list[Given]:
        data = self._viewer.data
        return [_given(row, data, suspected) for row, suspected in self._collector.review()]

    def change(self, cells: Cells) -> None:
        self._collector.change(self._parse(cells))

    def status(self) -> dict[str, Any]:
        return self._collector.status()

    def after_reply(self, camera: str | None, changed: bool) -> None:
        """Refit, and prepare the next question if it has images.

        A question that is chosen early misses the latest answer, which only slow pictures justify.
        """
        with self._lock:
            if self._viewer.has_images and camera not in self._ready:
                self._ready = {camera: self._worker.submit(self._fresh, camera)}
        if changed:
            self._collector.refit()


class EndingSource(QuestionSource):
    """Asks whether a few episodes ended well, if nothing else says why episodes terminate."""

    form = ENDINGS

    def __init__(self, viewer: Viewer, episodes: list[int], length: int, path: Path) -> None:
        """Show the last `length` steps of `episodes`. The first answer creates the file."""
        self._viewer = viewer
        self._path = path
        totals = viewer.data.episode_lengths[episodes].tolist()
        self._clips = [
            Clip(episode, max(total - length, 0), min(total, length))
            for episode, total in zip(episodes, totals, strict=True)
        ]

    def _file(self) -> FlagFile:
        return FlagFile(self._path, self._viewer.data)

    def _parse(self, cells: Cells) -> Rating:
        place = {key: cells[key] for key in ("episode", "start", "length")}
        row = parse_rating(place | {"rating": cells["success"]}, self._viewer.data)
        if row.rating not in (None, 0, 1):
            raise ValueError("success is 1, 0 or skip.")
        return row

    def _shown(self, clip: Clip, camera: str | None) -> Shown:
        start = int(clip.rows(self._viewer.data)[0])
        return Shown(asdict(clip), [self._viewer.clip("Its end", start, clip.length, camera)])

    def next(self, camera: str | None) -> Shown:
        answered = {row.clip.episode for row in self._file().rows()} if self._path.exists() else ()
        waiting = [clip for clip in self._clips if clip.episode not in answered]
        if waiting and len(answered) < len(self._clips):
            return self._shown(waiting[0], camera)
        return Shown(None, [])

    def show(self, cells: Cells, camera: str | None) -> Shown:
        return self._shown(self._parse(cells).clip, camera)

    def answer(self, cells: Cells, tab: str | None) -> Receipt:
        row = self._parse(cells)
        held = self._file().add(row)
        return Receipt(stored=held == row, own=held is row)

    def undo(self, cells: Cells, tab: str | None) -> bool:
        row = self._parse(cells)
        return (tab is None or row in self._file().rows()) and self._file().remove(row.clip)

    def review(self) -> list[Given]:
        rows = self._file().rows() if self._path.exists() else []
        return [_given(row, self._viewer.data) for row in reversed(rows)]

    def change(self, cells: Cells) -> None:
        self._file().change(self._parse(cells))


class CheckSource(QuestionSource):
    """A run's blind check. Nothing that is sent to the page says which side is the policy's."""

    form = PAIRS

    def __init__(self, path: Path, viewer: Viewer, next_step: Callable[[Tally], str]) -> None:
        """`next_step` words what to do once the check has finished."""
        self._next_step = next_step
        self._path = path
        self._viewer = viewer
        self._pairs = read_check(path).in_order_of(viewer.data.input_names).pairs
        rng = np.random.default_rng(self._pairs.checks[0])
        self._policy_is_first = rng.random(len(self._pairs)) < 0.5

    def _read(self) -> Check:
        with locked(self._path):
            return read_check(self._path)

    def _parse(self, cells: Cells) -> tuple[int, Answer]:
        if not 0 <= (number := int(cells["number"])) < len(self._pairs):
            raise ValueError(f"there is no pair {number}.")
        words: dict[str, Answer] = {"first": "logs", "second": "policy"}
        if self._policy_is_first[number]:
            words = {"first": "policy", "second": "logs"}
        words |= {"tie": "tie", "skip": "skip"}
        return number, words[cells["preferred"]]

    def _shown(self, number: int) -> Shown:
        sides = (IMAGINED, LOGGED) if self._policy_is_first[number] else (LOGGED, IMAGINED)
        episodes = (self._pairs.episode(number, side) for side in sides)
        return Shown({"number": number}, [*map(self._viewer.unlogged, TITLES, episodes)])

    def next(self, camera: str | None) -> Shown:
        if (check := self._read()).tally.finished:
            return Shown(None, [])
        return self._shown(min({*range(len(self._pairs))} - {*check.given}))

    def show(self, cells: Cells, camera: str | None) -> Shown:
        return self._shown(self._parse(cells)[0])

    def answer(self, cells: Cells, tab: str | None) -> Receipt:
        number, said = self._parse(cells)
        with locked(self._path):
            check = read_check(self._path)
            if number in check.given or check.tally.finished:
                return Receipt(stored=check.given.get(number) == said, own=False)
            write_answers(self._path, check := check.answered(number, said))
        if check.tally.finished:
            print(check, self._next_step(check.tally), sep="\n", flush=True)
        return Receipt(stored=True, own=True)

    def undo(self, cells: Cells, tab: str | None) -> bool:
        number, said = self._parse(cells)
        with locked(self._path):
            check = read_check(self._path)
            if number not in check.given or (tab is not None and check.given[number] != said):
                return False
            write_answers(self._path, check.without(number))
        return True

    def status(self) -> dict[str, Any]:
        """Report the progress. The score would give the sides away, so it is shown only at the
        end."""
        check = self._read()
        tally = check.tally
        status = {
            "labels": tally.answers,
            "earlier": 0,
            "ties": tally.ties,
            "skips": len(check.given) - tally.answers,
            "stop": tally.finished,
            "advice": "A blind check: one of these is the policy's, imagined",
            "evidence": f"It stops as soon as it can tell, after {MAX_ANSWERS} answers at most.",
        }
        if tally.finished:
            outcome = {
                "advice": f"Finished: {tally.verdict}",
                "evidence": "",
                "outcome": str(tally),
                "next": self._next_step(tally),
            }
            return status | outcome
        return status
