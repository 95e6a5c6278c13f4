"""Active learning: which clips to ask about next, and when to stop asking.

The next pair is the one whose answer has the most mutual information with the Bayesian reward.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lease_envs.base.arrays import sigmoid
from lease_envs.base.console import progress
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pools import Pool
from lease_envs.feedback.preferences import SEGMENT_LENGTH, Preferences, check_label_count
from lease_envs.feedback.teacher import Teacher, answer, draw_mistakes, random_starts
from lease_envs.rewards.bayesian import Basis
from lease_envs.rewards.label_errors import suspected_grades, suspected_mistakes
from lease_envs.rewards.metrics import with_mistakes
from lease_envs.rewards.relations import with_relations

CANDIDATE_PAIRS = 4000
OPPONENTS = 20
SAMPLES = 128
RANDOM_FIRST = 4
"""Pairs are random until there are this many labels, since the posterior is too vague before."""

SUSPECT_FOLDS = 5
MIN_LABELS = 30
MIN_PREDICTIONS = 15
STEADY = 0.95
"""The reward has settled if it orders this share of pairs as it did with a quarter fewer labels."""
SURE = 3.3
HOPEFUL = 1.65
"""Two z-scores against chance. The first is high because it is tested after every answer."""


def _entropy(p: np.ndarray) -> np.ndarray:
    p = np.clip(p, 1e-6, 1 - 1e-6)
    return -p * np.log(p) - (1 - p) * np.log1p(-p)


def information_gain(probabilities: np.ndarray) -> np.ndarray:
    """Return the mutual information [P] between an answer and the reward (BALD).

    `probabilities` [S, P] are those of the answer under each posterior sample.
    """
    return _entropy(probabilities.mean(axis=0)) - _entropy(probabilities).mean(axis=0)


@dataclass(frozen=True)
class PoolPosterior:
    """The posterior over the returns of the clips in a sampler's pool."""

    returns: np.ndarray
    """[S, pool]: each clip's return under each posterior sample."""
    mistake_rate: float

    def answers(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return each sample's probability [S, P] of the answer "second", for indices into the
        pool."""
        clear = sigmoid(self.returns[:, second] - self.returns[:, first])
        return with_mistakes(clear, self.mistake_rate)


class ActiveSampler:
    """Proposes clips from a pool that is drawn once, so that its cost does not grow with the
    data."""

    def __init__(self, data: Transitions, pool: Pool, rng: np.random.Generator) -> None:
        self._data = data = data.with_past(0)
        self.pool = pool
        self._basis = Basis.draw(data, with_relations(data), rng)
        counted = SEGMENT_LENGTH if np.ptp(pool.lengths) else pool.lengths[0]
        clips = (data.inputs(rows)[None] for rows in map(slice, pool.starts, pool.ends))
        self._sums = np.vstack(
            [self._basis.sums(c, np.full(c.shape[:2], counted / c.shape[1])) for c in clips]
        )

    def learn(self, preferences: Preferences, rng: np.random.Generator) -> PoolPosterior | None:
        """Fit the posterior to labels of any kind. Return None while there are too few."""
        if len(preferences) < RANDOM_FIRST:
            return None
        weights, mistakes = self._posterior(preferences, rng)
        return PoolPosterior(rng.choice(weights, SAMPLES, replace=False) @ self._sums.T, mistakes)

    def _posterior(self, labels: Preferences, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        weights, mistakes, _ = self._basis.posterior(labels.segments(self._data), rng)
        return weights, mistakes

    def _contrasts(self, labels: Preferences) -> np.ndarray:
        return self._basis.contrasts(labels.segments(self._data))

    def suspects(self, labels: Preferences, rng: np.random.Generator) -> list[int]:
        """List the labels that a reward fitted without them contradicts, the worst first."""
        first, second, _ = labels.comparisons()
        contrasts = self._contrasts(labels)
        compared = contrasts[second] - contrasts[first] * (first != second)[:, None]
        folds = rng.permutation(len(labels)) % SUSPECT_FOLDS
        held_out = np.full((2, len(first)), np.nan)
        for fold in np.unique(folds):
            if len(train := labels[folds != fold]) >= RANDOM_FIRST and train.informative:
                predicted = sigmoid(self._posterior(train, rng)[0] @ compared.T).mean(axis=0)
                held_out = np.where(folds[np.stack([first, second])] == fold, predicted, held_out)
        pairs = suspected_mistakes(held_out, labels, self._data)
        grades = suspected_grades(held_out, labels, self._data)
        return [pair["index"] for pair in pairs] + [grade["index"] for grade in grades]

    def most_informative(
        self, posterior: PoolPosterior, starts: np.ndarray, rng: np.random.Generator
    ) -> int:
        """Among the clips at `starts`, return the first row of the most informative one to rate.

        A rating is treated as a comparison with random other clips.
        """
        clips = np.searchsorted(self.pool.starts, starts)
        opponents = rng.integers(len(self.pool.starts), size=(OPPONENTS, 1))
        gains = sum(information_gain(posterior.answers(opponent, clips)) for opponent in opponents)
        return int(starts[np.argmax(gains)])

    def propose(
        self,
        posterior: PoolPosterior | None,
        asked: set[frozenset[int]],
        rng: np.random.Generator,
        avoided: np.ndarray | None = None,
    ) -> np.ndarray | None:
        """Return the first rows [2] of the most informative pair that is not in `asked`.

        Its clips share no step, and come in random order. Without a `posterior` the pair is random.
        The `avoided` [pool] clips come last. If no pair is left, the result is None.
        """
        starts = self.pool.starts
        pairs = rng.integers(len(starts), size=(CANDIDATE_PAIRS, 2))
        pairs = pairs[self.pool.ends[pairs].min(axis=1) <= starts[pairs].max(axis=1)]
        if posterior is not None:
            pairs = pairs[np.argsort(-information_gain(posterior.answers(*pairs.T)))]
        if avoided is not None:
            pairs = pairs[np.argsort(avoided[pairs].sum(axis=1), kind="stable")]
        fresh = (pair for pair in starts[pairs] if frozenset(pair.tolist()) not in asked)
        return next(fresh, None)

    def probability(self, posterior: PoolPosterior, starts: np.ndarray) -> float:
        """Return the probability that the answer to a proposed pair will be "second"."""
        return float(posterior.answers(*np.searchsorted(self.pool.starts, starts)).mean())


def active_preferences(
    data: Transitions,
    count: int,
    length: int,
    rng: np.random.Generator,
    teacher: Teacher | None = None,
    mistake_rate: float = 0.0,
) -> Preferences:
    """Label pairs as `scripted_preferences` does, but choose each from the answers so far."""
    check_label_count(count, length)
    sampler = ActiveSampler(data, Pool.of_clips(data, length, rng), rng)
    wrong = draw_mistakes(count, mistake_rate, rng)
    starts = np.zeros((2, count), np.int64)
    labels = np.zeros(count)
    asked: set[frozenset[int]] = set()
    known = 0
    posterior = None
    for index in progress(range(count), "Active queries", "pair"):
        if index > 1.04 * known:  # Past 25 labels, one more changes little: refit ever more rarely.
            given = Preferences.from_starts(starts[0], starts[1], length, labels)[:index]
            known = index
            posterior = sampler.learn(given, rng)
        pair = sampler.propose(posterior, asked, rng)
        starts[:, index] = random_starts(data, 2, length, rng) if pair is None else pair
        asked.add(frozenset(starts[:, index].tolist()))
        labels[index] = answer(data, starts[:, [index]], length, teacher, wrong[[index]]).item()
    return Preferences.from_starts(starts[0], starts[1], length, labels).given_on(data)


class Predictions(NamedTuple):
    """How well the reward predicted the answers to random test questions, before they were
    given."""

    made: int
    above_chance: float
    """A z-score."""
    text: str


class StoppingAdvice(NamedTuple):
    stop: bool
    advice: str
    evidence: str


def agreement(before: np.ndarray, now: np.ndarray) -> float:
    """Return the share of pairs of clips that two lists of returns put in the same order."""
    first, second = np.triu_indices(len(now), 1)
    return float(np.mean((before[first] > before[second]) == (now[first] > now[second])))


def advise(labels: int, steadiness: float | None, predictions: Predictions) -> StoppingAdvice:
    """Say whether to stop labelling: once the reward beats chance and new labels no longer change
    it.

    A person's own mistakes cap the accuracy of the predictions, so no fixed accuracy is required.
    """
    if labels < MIN_LABELS or steadiness is None:
        return StoppingAdvice(False, "Keep going: it is too early to tell", predictions.text)
    evidence = f"{predictions.text} The latest labels reordered {1 - steadiness:.0%} of pairs."
    if predictions.made >= MIN_PREDICTIONS and predictions.above_chance < HOPEFUL:
        cause = "If they are consistent, the logs may lack a channel that you judge by."
        return StoppingAdvice(
            False, "The reward cannot predict your answers", f"{cause} {predictions.text}"
        )
    if steadiness < STEADY:
        return StoppingAdvice(
            False, "More labels will help: the reward is still changing", evidence
        )
    if predictions.above_chance < SURE:
        return StoppingAdvice(False, "Keep going: the reward needs more testing", evidence)
    return StoppingAdvice(True, "You can stop: the reward has settled", evidence)
