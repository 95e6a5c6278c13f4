"""Which pair to show next, and how well the reward predicts the person."""

import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from lease_envs.data.transitions import Transitions
from lease_envs.feedback.csv_labels import Pair, Row, to_preferences
from lease_envs.feedback.label_file import LabelFile
from lease_envs.learning.active import ActiveSampler, PoolPosterior
from lease_envs.learning.rewards.trust import wilson_interval

CHECK_EVERY = 3
"""Every third pair is random. Active pairs are the hardest, so only these measure fairly."""
RECENT_CHECKS = 20


class LabelCollector:
    """The file is the record: a pair is known by its five numbers, so a restart forgets nothing.

    Pairs come from the latest finished fit. The next fit runs aside, while the person watches.
    """

    def __init__(
        self, data: Transitions, file: LabelFile, length: int, rng: np.random.Generator
    ) -> None:
        self._data, self._file, self._length, self._rng = data, file, length, rng
        self._sampler = ActiveSampler(data, length, rng)
        self._lock, self._fitter = threading.Lock(), ThreadPoolExecutor(1)
        self._shown: dict[Pair, str] = {}
        """Pairs that went to a page, each with the reward's guess if it was drawn at random."""
        self._posterior: PoolPosterior | None = None
        self._waiting: Future[None] | None = None
        self._fit()

    def _fit(self) -> None:
        preferences = to_preferences(self._file.rows(), self._data)
        self._posterior = self._sampler.learn(preferences, np.random.default_rng(len(preferences)))

    def refit(self) -> Future[None]:
        """Start a fit on the file as it is by then. It replaces one that has not yet begun."""
        with self._lock:
            if self._waiting is not None:
                self._waiting.cancel()
            self._waiting = self._fitter.submit(self._fit)
            return self._waiting

    def first_rows(self, pair: Pair) -> list[int]:
        starts = self._data.episode_starts
        return [int(starts[episode] + start) for episode, start in pair.places]

    def next_pair(self) -> Pair | None:
        """A pair that is neither answered nor open in another tab; None if there is none."""
        with self._lock:
            answered, posterior = [row.pair for row in self._file.rows()], self._posterior
            at_random = posterior is None or len(self._shown) % CHECK_EVERY == CHECK_EVERY - 1
            for taken in ([*answered, *self._shown], answered):
                asked = {frozenset(self.first_rows(pair)) for pair in taken}
                starts = self._sampler.propose(None if at_random else posterior, asked, self._rng)
                if starts is not None:
                    break
            else:
                return None
            pair = Pair(*self._data.locate(starts[0]), *self._data.locate(starts[1]), self._length)
            self._shown[pair] = ""
            if at_random and posterior is not None:
                second_wins = self._sampler.probability(posterior, starts) > 0.5
                self._shown[pair] = "second" if second_wins else "first"
            return pair

    def answer(self, pair: Pair, preferred: str) -> bool:
        """Store the answer. False if the file holds another answer for this pair, which stays."""
        row = Row(pair, preferred, self._shown.get(pair, ""))
        return replace(self._file.add(row), predicted=row.predicted) == row

    def undo(self, pair: Pair) -> bool:
        return self._file.remove(pair)

    def status(self) -> dict[str, Any]:
        rows = self._file.rows()
        counts = Counter(row.preferred for row in rows)
        # A file that the user made may have no column to keep the guesses in.
        guesses = [(row.predicted or self._shown.get(row.pair), row.preferred) for row in rows]
        sides = ("first", "second")
        hits = [guess == said for guess, said in guesses if guess in sides and said in sides]
        hits = hits[-RECENT_CHECKS:]
        return {
            "labels": len(rows) - counts["skip"],
            "ties": counts["tie"],
            "skips": counts["skip"],
            "checks": len(hits),
            "hits": sum(hits),
            "interval": wilson_interval(sum(hits) / len(hits), len(hits)) if hits else None,
            "last": asdict(rows[-1].pair) if rows else None,
        }
