"""Pairs and ratings of logged clips. The next pictures are made while the person watches."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from lease_envs.apps.labelling.collector import LabelCollector
from lease_envs.apps.labelling.desk import Cells, Desk, Receipt, Shown
from lease_envs.apps.labelling.questions import Subject, clips_of, subject_of
from lease_envs.apps.player.viewer import Viewer


class LabelDesk(Desk):
    def __init__(self, collector: LabelCollector, viewer: Viewer) -> None:
        self.form = collector.questions.form
        self._collector = collector
        self._parse = collector.questions.parse
        self._viewer = viewer
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(1)
        self._ready: dict[str | None, Future[tuple[Subject | None, Shown]]] = {}
        """By camera."""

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

    def status(self) -> dict[str, Any]:
        return self._collector.status()

    def after_reply(self, camera: str | None, changed: bool) -> None:
        """A question that is chosen early knows one answer less, so only images are worth it."""
        with self._lock:
            if self._viewer.has_images and camera not in self._ready:
                self._ready = {camera: self._worker.submit(self._fresh, camera)}
        if changed:
            self._collector.refit()
