"""Comparing two builds' rewards on the same labels, none of which the scored reward has seen."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lease_envs.base.console import progress
from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import Build
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.preferences import TIE, Preferences
from lease_envs.rewards.cross_validation import assign_folds, clip_units
from lease_envs.rewards.fitting import pretrain
from lease_envs.rewards.reward import Reward

FOLDS = 5
MIN_HELD_OUT = 20
RESAMPLES = 1000
Folds = Iterator[tuple[np.ndarray, list[Reward]]]
"""For each fold, the indices of its test labels and the two rewards to score on them."""


@dataclass(frozen=True)
class Comparison:
    builds: tuple[Build, Build]
    labels: int
    held_out: bool
    """Whether these are the first build's held-out labels, or both builds' own, cross-validated."""
    accuracies: list[float]
    low: float
    """The lower end of the 95% interval of the first accuracy minus the second."""
    high: float
    conflicts: int = 0
    """The number of labels that were left out, because the two builds answer them differently."""

    @property
    def verdict(self) -> str:
        mine, other = (build.name for build in self.builds)
        if self.low > 0 or self.high < 0:
            return (
                f"{mine} predicts the labels {'better' if self.low > 0 else 'worse'} than {other}"
            )
        return f"These labels cannot tell {mine} from {other}"


def _starts(labels: Preferences) -> np.ndarray:
    """Return each clip's first row [2, P]."""
    return np.stack([labels.first[:, 0], labels.second[:, 0]])


def _without(labels: Preferences, starts: np.ndarray) -> Preferences:
    return labels[np.isin(_starts(labels), starts).sum(axis=0) == 0] if len(labels) else labels


def _refit(build: Build, states: Transitions, labels: Preferences) -> Reward:
    pairs = build.imagined_labels.after(labels.segments(states), states)
    return pretrain(states, pairs, build.settings, build.reward_features)


def _refitted(
    builds: tuple[Build, Build], seen: list[Transitions], own: list[Preferences], test: Preferences
) -> Folds:
    """Fit each build's reward again to its own labels, leaving out one fold of episodes at a
    time."""
    data = builds[0].states
    dealt = assign_folds(test, clip_units(test, data), FOLDS, np.random.default_rng(0))
    for fold in progress(np.unique(dealt), "Comparing", "fold"):
        left = [_without(labels, _starts(test)[dealt == fold]) for labels in own]
        if all(len(labels) and labels.informative for labels in left):
            fits = zip(left, builds, seen, strict=True)
            rewards = [_refit(b, states, labels) for labels, b, states in fits]
            yield np.flatnonzero((dealt == fold).any(axis=0)), rewards


def compare(build: Build, other: Build) -> Comparison:
    data = build.data
    builds = build, other
    try:
        own = [build.preferences, other.preferences.given_on(other.data).on(data)]
    except LeaseError:
        raise LeaseError(
            f"{other.name} was labelled on other logs than {build.name}, so the two share no "
            "labels to be compared on. Pass --against a build of the same logs."
        ) from None
    # Each reward takes these logs with its own build's past.
    seen = [replace(data, channels=b.channels).with_past() for b in builds]
    both = own[1].merged(own[0])
    test = _without(build.test_preferences, _starts(both))
    folds: Folds = iter([(np.arange(len(test)), [build.reward, other.reward])])
    conflicts = 0
    if not (held_out := len(test) >= MIN_HELD_OUT):
        # To score on either build's answer would favour that build.
        disputed = both.contradicted_by(own[0].merged(own[1]))
        conflicts = int(disputed.sum())
        test = both[~disputed]
        folds = _refitted(builds, seen, own, test) if len(test) else iter(())

    rows = []
    for fold, rewards in folds:
        first, second, said = test[fold].comparisons()
        right = [
            (reward.probabilities(test[fold].segments(states)) > 0.5) == (said > TIE)
            for reward, states in zip(rewards, seen, strict=True)
        ]
        rows += np.column_stack([fold[first], fold[second], *right])[said != TIE].tolist()
    if len(rows) < FOLDS:
        cause = f" They give different answers to {conflicts} questions." * bool(conflicts)
        raise LeaseError(
            f"{build.name} and {other.name} have too few labels to be compared.{cause} Give one "
            "of them further labels."
        )
    first, second, *right = np.transpose(rows)
    # The Bayesian bootstrap weights labels, not comparisons: a rated clip is in many of those.
    rng = np.random.default_rng(0)
    gains = []
    for _ in range(RESAMPLES):
        drawn = rng.exponential(size=len(test) + 2)
        weights = np.r_[drawn[first] * np.where(first == second, 1, drawn[second]), drawn[-2:]]
        # One pseudo-count for each build keeps a handful of wins from looking certain.
        gains.append(np.average(np.r_[right[0] - right[1], 1, -1], weights=weights))
    low, high = np.quantile(gains, [0.025, 0.975]).tolist()
    accuracies = np.mean(right, axis=1).tolist()
    return Comparison(builds, len(test), held_out, accuracies, low, high, conflicts)
