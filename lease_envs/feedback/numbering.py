"""Converting between a label file's episode and step numbers and the clips of the data."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np

from lease_envs.base.text import escape_formula
from lease_envs.data.transitions import Transitions


@dataclass(frozen=True)
class Clip:
    """Consecutive steps of one episode. Episodes count from 0 in the order of loading, and steps
    from 0."""

    episode: int
    start: int
    length: int

    def rows(self, data: Transitions) -> np.ndarray:
        return data.episode_starts[self.episode] + self.start + np.arange(self.length)


def cells_of_clip(clip: Clip, data: Transitions) -> tuple[str, int]:
    """Return a clip's episode and start, as the source numbers them."""
    name, step = data.place(int(clip.rows(data)[0]))
    return escape_formula(name) if isinstance(name, str) else str(name), step


class Numbering:
    """Finds a source's episodes in the data. An episode that was cut has several pieces."""

    def __init__(self, names: np.ndarray, first_steps: np.ndarray, lengths: np.ndarray) -> None:
        self._first_steps: list[int] = first_steps.tolist()
        self._lengths: list[int] = lengths.tolist()
        self._pieces: dict[str, list[int]] = defaultdict(list)
        for episode, name in enumerate(names.tolist()):
            self._pieces[str(name).strip()].append(episode)
        self.is_text = names.dtype.kind == "U"

    @classmethod
    def of_source(cls, data: Transitions) -> Self:
        return cls(
            data.episode_names, data.source_numbers(data.episode_starts)[1], data.episode_lengths
        )

    @classmethod
    def by_order(cls, data: Transitions) -> Self:
        """Number the episodes from 0 in the order of loading, as the page and its server do."""
        count = len(data.episode_lengths)
        return cls(np.arange(count), np.zeros(count, int), data.episode_lengths)

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def pieces(self, name: str) -> list[int]:
        return self._pieces.get(name, [])

    def spelled(self, text: str) -> str | None:
        """Return the episode name that `text` matches literally, or None."""
        unguarded = re.sub(r"^'(?=[=+\-@])", "", text)
        return next((name for name in (text, unguarded) if name in self), None)

    def clip(self, name: str, start: int | None, length: int | None) -> Clip:
        """Find a clip. A ValueError says why there is none.

        Without a start and a length it is the whole episode, or the longest piece of a cut one.
        """
        if name not in self:
            names = [*self._pieces]
            raise ValueError(
                f"there is no episode {name}; the data has episodes {names[0]} to {names[-1]}. "
                "Name them as `lease inspect` does, and check that the labels are of this dataset."
            )
        pieces = self._pieces[name]
        if start is None or length is None:
            longest = max(pieces, key=self._lengths.__getitem__)
            return Clip(longest, 0, self._lengths[longest])
        piece = max((p for p in pieces if self._first_steps[p] <= start), default=pieces[0])
        first = self._first_steps[piece]
        last = first + self._lengths[piece] - 1
        if start < first or start + length - 1 > last:
            whose = "whose steps" if len(pieces) == 1 else "which is cut: its nearest steps"
            raise ValueError(
                f"steps {start} to {start + length - 1} lie outside episode {name}, {whose} are "
                f"{first} to {last}. Move or shorten the segment."
            )
        return Clip(piece, start - first, length)
