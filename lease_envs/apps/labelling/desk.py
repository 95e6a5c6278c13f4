"""What the server needs of each kind of question."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from lease_envs.apps.player.viewer import Clip


class Form(NamedTuple):
    mode: str
    """Which heading and buttons the page shows."""
    asks: str
    """With `answers`, the keys under which a request holds the subject and what was said of it."""
    answers: str


PAIRS = Form("pairs", "pair", "preferred")
RATINGS = Form("ratings", "clip", "rating")
ENDINGS = Form("endings", "ending", "success")

Cells = Mapping[str, str]
"""A subject as it was shown, with its answer. A desk raises `ValueError` if they make no sense."""


class Shown(NamedTuple):
    subject: dict[str, Any] | None
    """None if nothing is left to ask."""
    clips: list[Clip]


class Receipt(NamedTuple):
    stored: bool
    """Whether the file now holds this answer. One that was there before stays."""
    own: bool
    """Whether it came from the tab that asks."""


class Desk(ABC):
    form: Form

    @abstractmethod
    def next(self, camera: str | None) -> Shown: ...

    @abstractmethod
    def show(self, cells: Cells, camera: str | None) -> Shown: ...

    @abstractmethod
    def answer(self, cells: Cells, tab: str | None) -> Receipt: ...

    @abstractmethod
    def undo(self, cells: Cells, tab: str | None) -> bool: ...

    def status(self) -> dict[str, Any]:
        return {}

    def after_reply(self, camera: str | None, changed: bool) -> None:  # noqa: B027
        """Work that must not slow a reply."""
