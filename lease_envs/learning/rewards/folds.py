"""Splitting labels so that a test shares no episode with its training, and counting its evidence.

Labels on one episode are not independent: a person who likes it says so in each of them. So the
units that are dealt into folds are episodes, and not labels.
"""

from collections.abc import Iterator

import numpy as np

from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pairs import PAIR, RANKING, TIE, Preferences

MIN_UNITS = 10
FOLD_DEPENDENCE = 2
"""Each fold is tested on what trains the others, so a chance pattern that two folds share counts
in both. That can double the variance of the accuracy."""

FURTHER_FOLDS = 10
ENOUGH_TESTS = 100
TRAINING_SHARE = 0.6


def clip_units(preferences: Preferences, data: Transitions) -> np.ndarray:
    """[2, P]: the unit of each clip, from 0. That is the episode which holds its middle step.
    With too few episodes it is a stretch of one, and at the last the clip itself."""
    labels = np.arange(len(preferences))
    lengths = preferences.side_lengths
    sides = zip((preferences.first, preferences.second), lengths, strict=True)
    middles = np.stack([rows[labels, length // 2] for rows, length in sides])
    starts = data.episode_starts[np.searchsorted(data.episode_ends, middles, side="right")]
    for stretch in (len(data), 4 * lengths.max(), lengths.max(), 1):
        found, units = np.unique(middles - (middles - starts) % stretch, return_inverse=True)
        if len(found) >= MIN_UNITS:
            break
    return units.reshape(middles.shape)


def deal(
    preferences: Preferences, units: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """[2, P]: the fold of each clip. Folds are about equally large, keep the two clips of as many
    pairs together as they can, and each get low and high ratings."""
    size = units.max() + 1
    compared = preferences.comparisons()
    scales = preferences.label_scales[compared.first]
    ends = np.stack([units[0, compared.first], units[1, compared.second]])
    ends = ends[:, ((scales == PAIR) | (scales >= RANKING)) & (ends[0] != ends[1])]
    neighbours: list[list[int]] = [[] for _ in range(size)]
    for unit, other in np.hstack([ends, ends[::-1]]).T.tolist():
        neighbours[unit].append(other)
    degrees = np.maximum(np.bincount(ends.ravel(), minlength=size), 1)
    loads = np.bincount(units.ravel())
    grades = np.zeros(size)
    if preferences.grades is not None:
        grades[units[0]] = np.nan_to_num(preferences.grades)
    count = max(min(count, size // 2), 1)
    luck = rng.random(size)
    turns = np.lexsort([luck, grades]).argsort() % count
    folds = np.full(size, count - 1)
    dealt = 0
    waiting = np.ones(size, bool)
    for fold in range(count - 1):
        # The share of a unit's pairs that are in this fold already; small terms break the ties.
        pull = np.where(waiting, 1e-6 * (luck + (turns == fold)), -np.inf)
        while waiting.any():
            unit = int(pull.argmax())
            if dealt >= loads.sum() * (fold + 1) / count and pull[unit] < 1:
                break
            folds[unit] = fold
            waiting[unit] = False
            pull[unit] = -np.inf
            dealt += loads[unit]
            np.add.at(pull, neighbours[unit], 1 / degrees[neighbours[unit]])
    return folds[units]


def further_folds(units: np.ndarray, waiting: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of units to hold out, so that the `waiting` labels [P] are tested too: most pairs of
    many episodes lie across two folds. Each set leaves most labels to train on."""
    waiting = waiting.copy()
    for _ in range(FURTHER_FOLDS):
        held = np.zeros(units.max() + 1, bool)
        while (candidates := np.flatnonzero(waiting & ~held[units].all(axis=0))).size:
            wider = held.copy()
            wider[units[:, candidates[held[units[:, candidates]].sum(axis=0).argmax()]]] = True
            if (~wider[units].any(axis=0)).mean() < TRAINING_SHARE:
                break
            held = wider
        if not held.any():
            return
        waiting &= ~held[units].all(axis=0)
        yield held


def independent_count(ends: np.ndarray, labels: np.ndarray, probabilities: np.ndarray) -> float:
    """How many independent tosses of a coin would vary as much as the accuracy on these decided
    comparisons between the units `ends` [2, Q], had the units been put in a random order.

    Then two comparisons that share both units have a correlation of 1, and 1/3 if they share one.
    """
    _, same, repeats = np.unique(
        np.sort(ends, axis=0), axis=1, return_inverse=True, return_counts=True
    )
    variances = [float((repeats**2).sum())]
    for second_wins in (labels > TIE, probabilities > 0.5):
        signs = np.where(second_wins, 1, -1)
        wins = np.bincount(ends.ravel(), np.r_[-signs, signs])
        between = np.bincount(same.ravel(), signs * np.sign(ends[1] - ends[0]))
        within = repeats[np.unique(same.ravel()[ends[0] == ends[1]])]
        variances.append(((wins**2).sum() + (between**2).sum()) / 3 + (within**2).sum())
    return float(len(labels) ** 2 / max(variances))
