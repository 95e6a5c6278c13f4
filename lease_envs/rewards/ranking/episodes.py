"""Scoring every episode, and deciding which to keep.

The score is the default reward, with an episode's traits as further features.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from threadpoolctl import threadpool_limits

from lease_envs.base.arrays import chunks, moments, ridge
from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pools import Pool
from lease_envs.feedback.preferences import RATING, SECOND, SUCCESS, Preferences
from lease_envs.rewards.active_queries import ActiveSampler
from lease_envs.rewards.bayesian import Basis
from lease_envs.rewards.cross_validation import assign_folds, clip_units
from lease_envs.rewards.fitting import check_labels
from lease_envs.rewards.likelihoods import likelihoods
from lease_envs.rewards.posterior import Density, Groups, sample
from lease_envs.rewards.ranking.traits import NO_CHANNEL, SUSPECT, TRAITS, Traits
from lease_envs.rewards.relations import with_relations

TRAIT_LEVEL = 1.0
POOLED_LEVEL = 6.0
"""Prior log weights relative to one channel: `TRAIT_LEVEL` for one trait, and this for the sum of
all faults. Someone who marks down one kind of fault probably minds others, of which the labels may
hold no example."""
FAULTS_ARE_BAD = 2
"""The prior belief that faults lower a score is worth this many labels."""
POOLING = np.column_stack([np.eye(len(SUSPECT)), SUSPECT / 3]).astype(np.float32)
FOLDS = 5
FOLD_EFFORT = 0.3
"""A fold needs only the posterior's mean, so it samples for this share of the usual iterations."""
SURE = 2.3
"""The z-score that beats chance. The folds share labels, so 2 would pass too much noise."""
OUTLYING = 3
"""Without ratings, an episode is dropped if it is this many standard deviations below the
median."""
NOTABLE = 0.15
"""A reason is named only if it moves the score by at least this much."""


@dataclass(frozen=True)
class Scorer:
    """A clip's score is the mean over its steps of F features, times their weights."""

    data: Transitions
    basis: Basis
    traits: Traits

    @classmethod
    def draw(cls, data: Transitions, rng: np.random.Generator) -> Self:
        data = data.with_past(0)
        return cls(data, Basis.draw(data, with_relations(data), rng), Traits.of(data))

    @cached_property
    def groups(self) -> Groups:
        own = self.basis.groups
        crowd = np.log(len(own.sizes) / 20)  # Many channels must not outvote the traits.
        levels = crowd + np.r_[np.full(len(SUSPECT), TRAIT_LEVEL), POOLED_LEVEL]
        return Groups(
            sizes=np.r_[own.sizes, np.ones(len(levels), int)],
            kinds=np.r_[own.kinds, np.full(len(levels), own.kinds.max() + 1)],
            levels=np.r_[own.levels, levels],
        )

    def features(self, rows: np.ndarray) -> np.ndarray:
        """Return the features [n, F] of some rows."""
        basis = self.basis
        own = basis.model.features(basis.inputs(self.data.inputs(rows)))
        own = np.hstack([own, own @ basis.pooled]) / basis.scale
        return np.hstack([own, self.traits.at(rows) @ POOLING], dtype=np.float32)

    def of_clip(self, rows: np.ndarray) -> np.ndarray:
        """Return the mean features [F] of a clip."""
        sums = (self.features(rows[part]).sum(axis=0) for part in chunks(len(rows), 1024))
        return np.sum([*sums], axis=0) / np.float32(len(rows))

    def of_clips(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return np.stack([*map(self.of_clip, map(np.arange, starts, ends))])

    def of_labels(self, labels: Preferences) -> np.ndarray:
        """Return [P, F]: a graded clip's features, or a pair's second clip minus its first."""
        first_lengths, second_lengths = labels.side_lengths
        seconds = zip(labels.second, second_lengths, strict=True)
        features = np.stack([self.of_clip(rows[:length]) for rows, length in seconds])
        for pair in np.flatnonzero(~labels.graded):
            features[pair] -= self.of_clip(labels.first[pair, : first_lengths[pair]])
        return features

    def posterior(
        self, labels: Preferences, features: np.ndarray, rng: np.random.Generator, effort: float = 1
    ) -> tuple[np.ndarray, float]:
        """Sample the weights [S, F] and the rate of mistakes. `features` come from `of_labels`."""
        graded = [
            (found, features[found.members] - features[found.members].mean(axis=0))
            for found in likelihoods(labels)
        ]
        pairs = ~labels.graded
        faultless = -np.eye(1, features.shape[1], features.shape[1] - 1, np.float32)
        density = Density(
            np.vstack([features[pairs], faultless]),
            np.append(labels.labels[pairs], SECOND),
            np.append(np.ones(pairs.sum()), FAULTS_ARE_BAD),
            self.groups,
            graded,
        )
        with threadpool_limits(1, "blas"):
            weights, mistakes = sample(density, rng, effort)
        return weights, float(mistakes.mean())

    def parts(self, weights: np.ndarray, episodes: np.ndarray) -> np.ndarray:
        """Split the scores of `episodes` [E, F] into contributions [E, 2 x traits + 1].

        There is one for each trait's excess and deficit. The last is that of the channels, relative
        to the median episode.
        """
        width = len(self.basis.scale)
        excesses = episodes[:, width : width + len(SUSPECT)]
        channels = episodes[:, :width] @ weights[:width]
        return np.column_stack(
            [excesses * (POOLING @ weights[width:]), channels - np.median(channels)]
        )

    def contributions(self, weights: np.ndarray) -> np.ndarray:
        """Estimate what each input adds to each episode's score [E, O + A], beyond the median.

        The channels' part of the score is approximated by a parabola in each input.
        """
        data = self.data
        rows = data.spread_rows(10_000)
        mean, std = moments(data.inputs(rows))

        def terms(some: np.ndarray | slice) -> np.ndarray:
            values = (data.inputs(some) - mean) / std
            return np.hstack([values, values**2 - 1])

        width = len(self.basis.scale)
        parts = (self.features(rows[part])[:, :width] for part in chunks(len(rows), 1024))
        scores = np.concatenate([part @ weights[:width] for part in parts])
        slopes = ridge(terms(rows), scores - scores.mean(), 1e-3)
        episodes = map(slice, data.episode_starts, data.episode_ends)
        found = np.array([terms(steps).mean(axis=0) for steps in episodes]) * slopes
        found = found.reshape(len(found), 2, -1).sum(axis=1)
        return found - np.median(found, axis=0)


class RankingSampler(ActiveSampler):
    """Chooses the episodes to rate, with a reward that sees their traits and any watched camera."""

    def __init__(self, data: Transitions, pool: Pool, rng: np.random.Generator) -> None:
        self._data = data
        self.pool = pool
        self._scorer = Scorer.draw(data, rng)
        self._sums = self._scorer.of_clips(pool.starts, pool.ends)

    def _posterior(self, labels: Preferences, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        return self._scorer.posterior(labels, self._scorer.of_labels(labels), rng)

    def _contrasts(self, labels: Preferences) -> np.ndarray:
        return self._scorer.of_labels(labels)


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """The result of `rank`, for E episodes and N steps in the order of `data`.

    Attributes:
        data: The logs.
        scores: [E], in standard deviations from the mean episode.
        uncertainties: [E]: each score's posterior standard deviation.
        keep: [E]: whether to train on each episode.
        reasons: For each episode, sentences on what raised or lowered its score.
        blamed: For each episode, the names of the channels that those sentences point to.
        step_scores: [N]. Their mean over an episode is its score.
        threshold: The score from which an episode is kept, unless its own rating says otherwise.
        correlation: The correlation between the labels and their cross-validated scores.
        doubt: Why the scores are not to be trusted. Empty if they beat chance.
        scale: The worst and the best rating of the scale that the ratings were read on. None if
            there are no ratings, or if they are on several scales.
    """

    MIN_EPISODES: ClassVar[int] = 3
    """Logs with fewer episodes cannot be ranked."""

    data: Transitions
    scores: np.ndarray
    uncertainties: np.ndarray
    keep: np.ndarray
    reasons: list[str]
    blamed: list[list[str]]
    step_scores: np.ndarray
    threshold: float
    correlation: float
    doubt: str
    scale: tuple[float, float] | None = None

    @property
    def kept(self) -> list[int | float | str]:
        """The source's numbers or names of the episodes that are kept whole."""
        names = self.data.episode_names
        dropped = {*names[~self.keep].tolist()}
        return [name for name in dict.fromkeys(names.tolist()) if name not in dropped]

    @property
    def step_gains(self) -> np.ndarray:
        """[N], from -1 to 1: above 0 where a step is worth learning from."""
        episodes = self.data.episode_of_row
        overruled = self.keep != (self.scores >= self.threshold)
        gains = (self.step_scores - self.threshold).clip(-1, 1)
        return np.where(overruled[episodes], np.where(self.keep[episodes], 1, -1), gains)

    @property
    def trust(self) -> str:
        """A sentence on how far to trust the scores."""
        return self.doubt or (
            "The scores follow the labels that they were not fitted to, with a correlation of "
            f"{self.correlation:.2f}."
        )

    @property
    def scale_note(self) -> str:
        """A sentence on how the ratings were read. Empty unless they are on one scale."""
        if self.scale is None:
            return ""
        return (
            f"Ratings are read on a scale of {self.scale[0]:g} to {self.scale[1]:g}, and are good "
            f"from {np.mean(self.scale):g} on (see --scale)."
        )

    def __str__(self) -> str:
        return f"Keep {self.keep.sum():,} of {len(self.keep):,} episodes."


def rank_episodes(
    data: Transitions,
    labels: Preferences,
    seed: int = 0,
    share: float | None = None,
    scale: tuple[float, float] | None = None,
) -> Ranking:
    """Rank the episodes from `labels` on rows of `data`. A `share` fixes how many are kept."""
    if len(data.episode_ends) < Ranking.MIN_EPISODES:
        raise LeaseError(
            f"A ranking needs {Ranking.MIN_EPISODES} episodes or more, and these logs hold "
            f"{len(data.episode_ends)}. Name a table's column with --episode, or cut a long run "
            "with --episode-length."
        )
    check_labels(labels)
    if scale is not None:
        labels = replace(labels, scales=labels.label_kinds)  # It holds for all ratings.
    scales = labels.distinct_rating_scales
    rated, good = _good_ratings(labels, scale)
    rng = np.random.default_rng(seed)
    scorer = Scorer.draw(data, rng)
    episodes = scorer.of_clips(data.episode_starts, data.episode_ends)
    centre = episodes.mean(axis=0)
    episodes = episodes - centre
    features = scorer.of_labels(labels)
    draws = _standardised(scorer.posterior(labels, features, rng)[0], episodes)
    weights = _standardised(draws.mean(axis=0), episodes)
    scores = episodes @ weights

    correlation, beats_chance = _cross_validated(scorer, labels, features, episodes, rng)
    own_ratings = _own_ratings(data, labels[rated], good)
    if share is not None:
        threshold = float(np.sort(scores)[-max(round(share * len(scores)), 1)])
        own_ratings[:] = 0
    elif not beats_chance:
        threshold = -np.inf
    elif len(rated):
        threshold = _between((features[rated] - centre) @ weights, good)
        # Good clips may all be better than any whole episode.
        if good.any():
            threshold = float(min(threshold, scores[own_ratings >= 0].max(initial=-np.inf)))
    else:
        median, high = np.quantile(scores, [0.5, 0.84])
        threshold = float(median - OUTLYING * (high - median))

    rows = np.arange(len(data))
    steps = [(scorer.features(rows[part]) - centre) @ weights for part in chunks(len(data), 1024)]
    doubt = (
        "Do not trust these scores: they follow the labels that they were not fitted to no better "
        f"than chance could (a correlation of {correlation:.2f}). Rate more episodes, good and "
        "bad. The channels may also lack what you judge by: --watch adds a camera."
    )
    parts = scorer.parts(weights, episodes + centre)
    inputs = (scorer.contributions(weights) * np.where(scores >= 0, 1, -1)[:, None]).argmax(axis=1)
    columns = np.column_stack([scorer.traits.blamed.repeat(2, axis=1), inputs])
    names = np.where(columns == NO_CHANNEL, "", np.array(scorer.data.input_names)[columns])
    explained = [*map(_reason, parts, names.tolist(), scores >= 0, own_ratings)]
    return Ranking(
        data=data,
        scores=scores,
        uncertainties=(episodes @ draws.T).std(axis=1),
        keep=np.where(own_ratings == 0, scores >= threshold, own_ratings > 0),
        reasons=[reason for reason, _ in explained],
        blamed=[channels for _, channels in explained],
        step_scores=np.concatenate(steps),
        threshold=threshold,
        correlation=correlation,
        doubt="" if beats_chance else doubt,
        scale=(scale or scales[0]) if len(scales) == 1 else None,
    )


def _standardised(weights: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Scale the weights so that the episodes' scores have a standard deviation of 1."""
    deviations = (weights @ episodes.T).std(axis=-1, keepdims=True)
    return weights / np.where(deviations > 0, deviations, 1)


def _cross_validated(
    scorer: Scorer,
    labels: Preferences,
    features: np.ndarray,
    episodes: np.ndarray,
    rng: np.random.Generator,
) -> tuple[float, bool]:
    """Return the cross-validated correlation, and whether it beats chance."""
    units = clip_units(labels, scorer.data)
    dealt = assign_folds(labels, units, FOLDS, rng)
    said = 2 * labels.labels - 1
    centred = features.copy()
    for members in labels.by_scale().values():
        assert labels.grades is not None
        grades = labels.grades[members]
        said[members] = (grades - grades.mean()) / (grades.std() or 1)
        centred[members] -= features[members].mean(axis=0)
    guessed = np.zeros(len(labels))
    for fold in np.unique(dealt):
        train = (dealt != fold).all(axis=0)
        if labels[train].informative:
            draws, _ = scorer.posterior(labels[train], features[train], rng, FOLD_EFFORT)
            test = dealt[0] == fold
            guessed[test] = centred[test] @ _standardised(draws, episodes).mean(axis=0)
    correlation = float(said @ guessed / (np.linalg.norm(said) * np.linalg.norm(guessed) or 1))
    # Many labels on one episode are worth little more than one.
    independent = min(len(labels), units.max() + 1)
    return correlation, bool(correlation * independent**0.5 > SURE)


def _good_ratings(
    labels: Preferences, scale: tuple[float, float] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the rated labels, and which of them reach the middle of their scale."""
    rated = np.flatnonzero(np.isin(labels.label_kinds, (RATING, SUCCESS)))
    if labels.grades is None:
        return rated, np.zeros(0, bool)
    grades = labels.grades[rated]
    ends = scale or labels.rating_scales[rated]
    low, high = np.where(labels.label_kinds[rated, None] == SUCCESS, (0, 1), ends).T
    if (outside := (grades < low) | (grades > high)).any():
        raise LeaseError(
            f"A rating of {grades[outside][0]:g} lies outside --scale. Pass the worst and the best "
            "rating that you could have given, in that order."
        )
    return rated, grades >= (low + high) / 2


def _own_ratings(data: Transitions, rated: Preferences, good: np.ndarray) -> np.ndarray:
    """Return [E]: above 0 if the whole episode was rated well, below 0 if poorly, and else 0."""
    found = np.zeros(len(data.episode_ends))
    for label, sign in enumerate(np.where(good, 1, -1)):
        episode = data.episode_of_row[rated.first[label, 0]]
        if rated.whole is not None and rated.whole[label]:
            found[data.episode_names == data.episode_names[episode]] += sign
        elif rated.lengths[label] == data.episode_lengths[episode]:
            found[episode] += sign
    return found


def _between(scores: np.ndarray, good: np.ndarray) -> float:
    """Choose a threshold that best separates the good clips from the others.

    It lies near the top of the best range, because the few poor clips are fitted closely and
    unrated ones like them score higher.
    """
    if good.all():
        return -np.inf
    order = np.argsort(scores)
    ranked = np.r_[scores.min() - 1e-3, scores[order], scores.max() + 1e-3]
    rightly_dropped = np.cumsum(np.r_[0, np.where(good[order], -1, 1)])
    best = np.flatnonzero(rightly_dropped == rightly_dropped.max())
    return float(0.25 * ranked[best[0]] + 0.75 * ranked[best[-1] + 1])


def _reason(
    parts: np.ndarray, channels: list[str], high: bool, own_rating: float
) -> tuple[str, list[str]]:
    """Name the three things that raise a high score most, or lower a low one most.

    `channels` has the one in which each of the `parts` shows most. Those named are returned too.
    """
    phrases = [phrase for trait in TRAITS for phrase in (trait.more, trait.less)]
    phrases.append(f"Its channels resemble those of the {'better' if high else 'worse'} clips")
    effects = parts if high else -parts
    main = [i for i in np.argsort(-effects)[:3] if effects[i] > NOTABLE]
    found = [phrases[i] + f", most of all in {channels[i]}" * bool(channels[i]) for i in main]
    own = [f"You rated it {'well' if own_rating > 0 else 'poorly'}"] * bool(own_rating)
    reason = ". ".join([*(found or ["Nothing about it stands out"]), *own]) + "."
    return reason, [*dict.fromkeys(channels[i] for i in main if channels[i])]
