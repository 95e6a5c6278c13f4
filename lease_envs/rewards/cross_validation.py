"""Cross-validating a reward on its own labels, and scoring it on held-out ones.

Labels on one episode are not independent, because a person who likes it says so in each of them. So
the folds are groups of episodes, and a test label shares no episode with its training labels.
"""

from collections.abc import Iterator
from typing import NamedTuple, Required

import numpy as np
from typing_extensions import TypedDict

from lease_envs.base.console import progress
from lease_envs.base.errors import warn
from lease_envs.data.features import Features
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.imagined import NO_IMAGINED, ImaginedLabels
from lease_envs.feedback.preferences import PAIR, RANKING, TIE, Preferences, SegmentPairs
from lease_envs.rewards.fitting import pretrain
from lease_envs.rewards.label_errors import (
    Suspect,
    SuspectGrade,
    suspected_grades,
    suspected_mistakes,
)
from lease_envs.rewards.metrics import (
    InputShare,
    accuracy,
    correlation,
    log_loss,
    main_inputs,
    with_mistakes,
)
from lease_envs.rewards.refinement import RefinementRecord, Update, label_and_select
from lease_envs.rewards.reward import Reward
from lease_envs.settings import Settings

MIN_UNITS = 10
FOLD_DEPENDENCE = 2
"""Each fold is tested on labels that train the others, so a chance pattern that two folds share
counts in both. That can double the variance of the accuracy."""

FURTHER_FOLDS = 10
ENOUGH_TESTS = 100
TRAINING_SHARE = 0.6


def clip_units(preferences: Preferences, data: Transitions) -> np.ndarray:
    """Return each clip's group [2, P], numbered from 0.

    That is the episode which holds its middle step. With too few episodes it is a stretch of an
    episode, or in the end the clip itself.
    """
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


def assign_folds(
    preferences: Preferences, units: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return each clip's fold [2, P].

    The folds are about equally large, keep the two clips of as many pairs together as they can, and
    each get low and high ratings.
    """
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
    noise = rng.random(size)
    turns = np.lexsort([noise, grades]).argsort() % count
    folds = np.full(size, count - 1)
    assigned = 0
    waiting = np.ones(size, bool)
    for fold in range(count - 1):
        # The share of a unit's pairs that are in this fold already; small terms break the ties.
        affinity = np.where(waiting, 1e-6 * (noise + (turns == fold)), -np.inf)
        while waiting.any():
            unit = int(affinity.argmax())
            if assigned >= loads.sum() * (fold + 1) / count and affinity[unit] < 1:
                break
            folds[unit] = fold
            waiting[unit] = False
            affinity[unit] = -np.inf
            assigned += loads[unit]
            np.add.at(affinity, neighbours[unit], 1 / degrees[neighbours[unit]])
    return folds[units]


def further_folds(units: np.ndarray, waiting: np.ndarray) -> Iterator[np.ndarray]:
    """Yield further sets of units to hold out, so that the `waiting` labels [P] are tested too.

    With many episodes most pairs straddle two folds. Each set leaves most labels to train on.
    """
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
    """Return the effective sample size of comparisons between the units `ends` [2, Q].

    It is the number of independent coin tosses that would vary as much as the accuracy does when
    the units are put in a random order. Two comparisons then have a correlation of 1 if they share
    both units, and of 1/3 if they share one.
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


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """Return the Wilson 95% interval for a proportion of `count` tosses."""
    z2 = 1.96**2 / count
    half = (z2 * share * (1 - share) + z2**2 / 4) ** 0.5
    return (share + z2 / 2 - half) / (1 + z2), (share + z2 / 2 + half) / (1 + z2)


class Score(TypedDict):
    """How well rewards that were fitted without a label predict it."""

    accuracy: float
    interval: list[float]
    decided: int
    """The number of comparisons, ties left out, that share no episode with their training
    labels."""
    independent: float
    """Their effective sample size, on which the interval is based."""
    log_loss: float
    """The log loss of the answers as they were given, which allows for the rate of mistakes."""
    better_than_chance: bool


def cross_validation_record(
    answers: np.ndarray, labels: np.ndarray, ends: np.ndarray, unseen: np.ndarray
) -> Score:
    """Score each answer's probability [Q] under a reward that was fitted without it, or NaN.

    `ends` [2, Q] are the clips' units, and `unseen` says where that fit saw neither of them.
    """
    known = ~np.isnan(answers)
    tested = known & unseen & (labels != TIE)
    share = accuracy(*(x[tested if tested.any() else known] for x in (answers, labels))) or 0.0
    count = 0.0
    (low, high) = (0.0, 1.0)
    if tested.any():
        count = (
            independent_count(ends[:, tested], labels[tested], answers[tested]) / FOLD_DEPENDENCE
        )
        low, high = wilson_interval(share, count)
    return {
        "accuracy": share,
        "interval": [low, high],
        "decided": int(tested.sum()),
        "independent": count,
        "log_loss": log_loss(answers[known], labels[known]),
        "better_than_chance": low > 0.5,
    }


class HeldOut(TypedDict):
    """Scores on the test labels. The first two are by reward: `pretrained`, `refined`,
    `selected`."""

    accuracy: dict[str, float | None]
    log_loss: dict[str, float]
    pseudo_label_accuracy: float | None


class RewardResults(TypedDict, total=False):
    refinement: Required[RefinementRecord]
    cross_validation: Required[dict[str, Score]]
    suspected_mistakes: list[Suspect]
    suspects_truncated: bool
    suspected_grades: list[SuspectGrade]
    main_inputs: list[InputShare]
    held_out: HeldOut
    true_reward_correlation: dict[str, float | None]


class CrossValidation(NamedTuple):
    """The reward's predictions for labels that it was not fitted to."""

    score: Score | None
    """None if the labels cannot be split into folds."""
    probabilities: np.ndarray
    """[2, Q]: each comparison's probability under the reward that was fitted without its first
    clip's episode, and without its second's. NaN where nothing was left to fit."""


def cross_validate(
    data: Transitions,
    preferences: Preferences,
    *,
    features: Features,
    settings: Settings,
    imagined: ImaginedLabels = NO_IMAGINED,
    device: str = "cpu",
) -> CrossValidation:
    """Fit a reward for each fold, to the labels that touch none of the fold's episodes.

    The `imagined` labels are only trained on. They all concern one policy, so they would predict
    each other too easily.
    """
    labelled = preferences.segments(data)
    first, second, labels = preferences.comparisons()
    units = clip_units(preferences, data)
    folds = assign_folds(preferences, units, settings.reward.folds, settings.stream("folds"))
    sides = np.stack([folds[0, first], folds[1, second]])

    def predict(train: SegmentPairs) -> tuple[np.ndarray, np.ndarray]:
        """Return each comparison's probability, without the labeller's mistakes and with them."""
        reward = pretrain(data, imagined.after(train, data), settings, features, device)
        probabilities = reward.probabilities(labelled)
        return probabilities, with_mistakes(probabilities, reward.mistake_rate)

    clear = np.full(sides.shape, np.nan)
    noisy = np.full(sides.shape, np.nan)
    usable = [f for f in np.unique(folds) if preferences[(folds != f).all(axis=0)].informative]
    for fold in progress(usable, "Cross-validation", "fold") if usable else ():
        without_mistakes, as_answered = predict(labelled[(folds != fold).all(axis=0)])
        clear = np.where(sides == fold, without_mistakes, clear)
        noisy = np.where(sides == fold, as_answered, noisy)
    if np.isnan(noisy).all():
        return CrossValidation(None, clear)

    answers = (np.fmin(*noisy) + np.fmax(*noisy)) / 2
    ends = np.stack([units[0, first], units[1, second]])
    unseen = sides[0] == sides[1]
    if unseen.sum() < ENOUGH_TESTS:
        for held in further_folds(units, folds[0] != folds[1]):
            train = labelled[~held[units].any(axis=0)]
            if train.informative:
                fresh = held[ends].all(axis=0) & ~unseen
                answers[fresh] = predict(train)[1][fresh]
                unseen |= fresh
    return CrossValidation(cross_validation_record(answers, labels, ends, unseen), clear)


def validation_results(
    validation: CrossValidation, data: Transitions, preferences: Preferences, update: Update | None
) -> RewardResults:
    """Build the manifest's record of the reward, and warn if it is no better than chance."""
    record = RefinementRecord(pairs_made=0, pairs_dropped=0, pairs_kept=0)
    record = update.record.copy() if update else record
    record["selected"] = "refined" if record["pairs_kept"] else "pretrained"
    results: RewardResults = {"refinement": record, "cross_validation": {}}
    score, probabilities = validation
    if score is None:
        return results
    results["cross_validation"]["pretrained"] = score
    results["suspected_mistakes"] = suspected_mistakes(probabilities, preferences, data)
    if preferences.graded.any():
        results["suspected_grades"] = suspected_grades(probabilities, preferences, data)
    if not score["better_than_chance"]:
        warn(
            "The labels predict each other no better than chance: cross-validated accuracy "
            f"{score['accuracy']:.2f}, 95% interval {score['interval'][0]:.2f} to "
            f"{score['interval'][1]:.2f}. Do not trust this reward. Give more labels; if they "
            "are consistent, the logs may lack a channel that you judge by."
        )
    return results


def measure(
    results: RewardResults,
    rewards: dict[str, Reward],
    data: Transitions,
    test: Preferences,
    settings: Settings,
) -> RewardResults:
    """Return `results` with the rewards' scores on test labels added. No choice depends on them."""
    results = results.copy()
    results["main_inputs"] = main_inputs(rewards["selected"], data, settings.stream("inputs"))
    if len(labels := test.comparisons().labels):
        pairs = test.segments(data)
        probabilities = {which: reward.probabilities(pairs) for which, reward in rewards.items()}
        _, kept = label_and_select(rewards["pretrained"], pairs, settings)
        results["held_out"] = {
            "accuracy": {k: accuracy(p, labels) for k, p in probabilities.items()},
            "log_loss": {k: log_loss(p, labels) for k, p in probabilities.items()},
            "pseudo_label_accuracy": accuracy(probabilities["pretrained"][kept], labels[kept]),
        }
    if data.rewards is not None:
        results["true_reward_correlation"] = {
            which: correlation(reward, data, data.rewards) for which, reward in rewards.items()
        }
    return results
