"""Asking whether a few episodes ended well, where nothing else says why episodes end."""

from dataclasses import asdict
from pathlib import Path

from lease_envs.apps.labelling.desk import ENDINGS, Cells, Desk, Receipt, Shown
from lease_envs.apps.player.viewer import Viewer
from lease_envs.feedback.csv_labels import Rating, parse_rating
from lease_envs.feedback.label_file import FlagFile
from lease_envs.feedback.numbering import Clip


class EndingDesk(Desk):
    form = ENDINGS

    def __init__(self, viewer: Viewer, episodes: list[int], length: int, path: Path) -> None:
        """It shows the last `length` steps of `episodes`. The first answer makes the file."""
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
        return self._file().remove(self._parse(cells).clip)
