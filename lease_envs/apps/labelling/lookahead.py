"""Getting the next question's pictures ready while the person watches this one's."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

from lease_envs.apps.labelling.collector import LabelCollector
from lease_envs.apps.labelling.questions import Subject, clips_of
from lease_envs.apps.player.viewer import Clip, Viewer

Shown = tuple[Subject | None, list[Clip]]


class Lookahead:
    """A question that is chosen early knows one answer less, so only images are worth it."""

    def __init__(self, collector: LabelCollector, viewer: Viewer) -> None:
        self._collector = collector
        self._viewer = viewer
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(1)
        self._ready: dict[str | None, Future[Shown]] = {}
        """By camera."""

    def show(self, subject: Subject | None, camera: str | None) -> Shown:
        if subject is None:
            return None, []
        titles = self._collector.questions.titles
        rows = self._collector.first_rows(subject)
        parts = zip(titles, rows, clips_of(subject), strict=True)
        return subject, [self._viewer.clip(t, row, clip.length, camera) for t, row, clip in parts]

    def _fresh(self, camera: str | None) -> Shown:
        return self.show(self._collector.next_subject(), camera)

    def prepare(self, camera: str | None) -> None:
        with self._lock:
            if self._viewer.has_images and camera not in self._ready:
                self._ready = {camera: self._worker.submit(self._fresh, camera)}

    def next(self, camera: str | None) -> Shown:
        with self._lock:
            ready = self._ready.pop(camera, None)
        if ready is not None and ready.exception() is None:
            subject, clips = ready.result()
            if subject is not None and not self._collector.is_answered(subject):
                return subject, clips
        return self._fresh(camera)
