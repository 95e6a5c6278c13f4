"""The two things that the page can ask: which of two clips is better, or how good one clip is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.csv_labels import Clip, Pair, Rating, Row, parse_rating, parse_row
from lease_envs.feedback.label_file import LabelFile, RatingFile
from lease_envs.feedback.preferences import STARS, rating_scale
from lease_envs.rewards.active_queries import ActiveSampler, PoolPosterior, Predictions

Subject = Pair | Clip
Taken = set[frozenset[int]]
"""The first rows of each question that must not be asked."""

TEST_EVERY = 3
"""Every third pair is a random test question. Active pairs are the hardest, so they would
understate the reward's accuracy."""
RECENT_TESTS = 20
_OPPONENTS = 50


class Form(NamedTuple):
    mode: str
    """Which heading and buttons the page shows."""
    asks: str
    """The request's key for the question's subject. `answers` is its key for the answer."""
    answers: str


PAIRS = Form("pairs", "pair", "preferred")

RATINGS = Form("ratings", "clip", "rating")

ENDINGS = Form("endings", "ending", "success")


def _is_random(number: int) -> bool:
    return number % TEST_EVERY == TEST_EVERY - 1


def subject_of(row: Row | Rating) -> Subject:
    return row.pair if isinstance(row, Row) else row.clip


def answer_of(row: Row | Rating) -> str:
    """Return a row's answer, as the page's buttons name it."""
    if isinstance(row, Row):
        return row.preferred
    return "skip" if row.rating is None else f"{row.rating:g}"


def clips_of(subject: Subject) -> list[Clip]:
    return subject.clips if isinstance(subject, Pair) else [subject]


class Questions(ABC):
    form: Form
    titles: tuple[str, ...]
    file_type: type[LabelFile | RatingFile]

    def __init__(
        self,
        data: Transitions,
        path: Path,
        sampler: ActiveSampler,
        rng: np.random.Generator,
    ) -> None:
        self._data = data
        self._sampler = sampler
        self._rng = rng
        self.file = self.file_type(path, data, whole_episodes=sampler.pool.whole)
        self._require_answerable()

    def _require_answerable(self) -> None:  # noqa: B027
        """Refuse a file whose answers mean something else than the page's would."""

    @abstractmethod
    def parse(self, cells: Mapping[str, str]) -> Row | Rating: ...

    @abstractmethod
    def propose(
        self, posterior: PoolPosterior | None, taken: Taken, avoided: np.ndarray, number: int
    ) -> tuple[Subject, str] | None:
        """Return question `number`, and the reward's prediction if it is a test question.

        The clips that `avoided` marks in the pool are asked about only if no others are left.
        """

    @abstractmethod
    def predictions(self, rows: Sequence[Any]) -> Predictions:
        """Score the reward's predictions against the answers."""


class PairQuestions(Questions):
    form = PAIRS
    titles = ("First", "Second")
    file_type = LabelFile

    def parse(self, cells: Mapping[str, str]) -> Row:
        return parse_row(cells, self._data)

    def propose(
        self, posterior: PoolPosterior | None, taken: Taken, avoided: np.ndarray, number: int
    ) -> tuple[Pair, str] | None:
        is_test = _is_random(number)
        starts = self._sampler.propose(None if is_test else posterior, taken, self._rng, avoided)
        if starts is None:
            return None
        length = self._sampler.pool.length_at(starts[0])
        pair = Pair(*self._data.locate(starts[0]), *self._data.locate(starts[1]), length)
        if not is_test or posterior is None:
            return pair, ""
        return pair, "second" if self._sampler.probability(posterior, starts) > 0.5 else "first"

    def predictions(self, rows: Sequence[Row]) -> Predictions:
        sides = {"first", "second"}
        hits = [r.predicted == r.preferred for r in rows if {r.predicted, r.preferred} <= sides]
        count = len(hits[-RECENT_TESTS:])
        right = sum(hits[-RECENT_TESTS:])
        text = "Every third pair is a test: the reward predicts your answer before you give it."
        if hits:
            text = f"Recent test pairs that it predicted: {right} of {count}."
        above_chance = (2 * sum(hits) - len(hits)) / max(len(hits), 1) ** 0.5
        return Predictions(len(hits), above_chance, text)


class RatingQuestions(Questions):
    """Every clip is a test question. The prediction is its probability of beating a random other
    clip."""

    form = RATINGS
    titles = ("Clip",)
    file_type = RatingFile

    def _require_answerable(self) -> None:
        rows = [row for row in self.file.rows() if isinstance(row, Rating)]
        ratings = np.array([row.rating for row in rows if not row.skipped])
        if len(ratings) and (scale := rating_scale(ratings)) != STARS:
            raise LeaseError(
                f"{self.file.path} holds ratings from {scale[0]:g} to {scale[1]:g}, and the page "
                "gives 1 to 5 stars. Pass another file with --labels; a build takes several."
            )

    @cached_property
    def _opponents(self) -> np.ndarray:
        return self._rng.choice(self._sampler.pool.starts, _OPPONENTS)

    def parse(self, cells: Mapping[str, str]) -> Rating:
        row = parse_rating(
            {k: cells[k] for k in ("episode", "start", "length", "rating")}, self._data
        )
        if row.rating not in (None, 1, 2, 3, 4, 5):
            raise ValueError("a rating is 1, 2, 3, 4, 5 or skip.")
        return row

    def propose(
        self, posterior: PoolPosterior | None, taken: Taken, avoided: np.ndarray, number: int
    ) -> tuple[Clip, str] | None:
        starts = self._rng.permutation(self._sampler.pool.starts).tolist()
        fresh = [start for start in starts if frozenset([start]) not in taken]
        if not fresh:
            return None
        shunned = {*self._sampler.pool.starts[avoided].tolist()}
        fresh = [start for start in fresh if start not in shunned] or fresh
        # A clip of a new episode teaches more than another of the same one.
        seen = {self._data.locate(*starts)[0] for starts in taken if len(starts) == 1}
        start = min(fresh, key=lambda row: self._data.locate(row)[0] in seen)
        if posterior is not None and self._sampler.pool.whole and not _is_random(number):
            start = self._sampler.most_informative(posterior, np.array(fresh), self._rng)
        clip = Clip(*self._data.locate(start), self._sampler.pool.length_at(start))
        if posterior is None:
            return clip, ""
        against = np.stack([self._opponents, np.full_like(self._opponents, start)])
        return clip, f"{self._sampler.probability(posterior, against):.2f}"

    def predictions(self, rows: Sequence[Rating]) -> Predictions:
        points = []
        for row in rows:
            with suppress(ValueError):  # There was no guess, or a spreadsheet has rewritten it.
                points += [] if row.rating is None else [(float(row.predicted), row.rating)]
        if len(points) < 5 or not np.ptp(points, axis=0).min() > 0:
            return Predictions(len(points), 0, "The reward guesses each rating before you give it.")
        correlation = float(np.corrcoef(np.transpose(points))[0, 1])
        text = f"Its guesses and your ratings have a correlation of {correlation:.2f}."
        return Predictions(len(points), correlation * (len(points) - 1) ** 0.5, text)


MODES: dict[str, type[Questions]] = {
    "pairs": PairQuestions,
    "ratings": RatingQuestions,
    "episodes": RatingQuestions,
}
