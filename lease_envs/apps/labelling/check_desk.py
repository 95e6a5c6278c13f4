"""A run's blind check. Nothing that goes to the page tells which side is the policy's."""

from pathlib import Path
from typing import Any

import numpy as np

from lease_envs.apps.labelling.desk import PAIRS, Cells, Desk, Receipt, Shown
from lease_envs.apps.player.viewer import Viewer
from lease_envs.base.files import locked
from lease_envs.builds.checks import Answer, Check, read_check, write_answers
from lease_envs.feedback.imagined import IMAGINED, LOGGED
from lease_envs.learning.judging.sequential import MAX_ANSWERS

TITLES = ("First", "Second")


class CheckDesk(Desk):
    form = PAIRS

    def __init__(self, path: Path, viewer: Viewer) -> None:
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
            print(check, flush=True)
        return Receipt(stored=True, own=True)

    def undo(self, cells: Cells, tab: str | None) -> bool:
        number, _ = self._parse(cells)
        with locked(self._path):
            check = read_check(self._path)
            write_answers(self._path, check.without(number))
        return number in check.given

    def status(self) -> dict[str, Any]:
        """The score so far would tell the sides apart, so it is shown only at the end."""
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
            }
            return status | outcome
        return status
