"""Why episodes end, and the sign that the reward gets for it.

Comparisons of equally long clips cannot fix a reward's offset. Where episodes can end, that offset
decides whether ending is good.
"""

from typing import Literal, NamedTuple

import numpy as np

from lease_envs.data.transitions import Transitions
from lease_envs.feedback.preferences import SUCCESS, Preferences
from lease_envs.rewards.reward import Reward

Reason = Literal["none", "failure", "success", "both", "unknown"]

TRANSFORMS: dict[Reason, str] = {
    "none": "positive",
    "failure": "positive",
    "success": "negative",
    "both": "negative",
    "unknown": "centred",
}
LIKED = (0.6, 0.75)
"""Ends may be goals if three in four, and half, follow a step that beats these shares of all."""
SURE = 2.5
"""And if their mean standing is this many standard errors above chance."""
DISLIKED = 0.25
"""Ends are failures if three in four come after a step that is worse than all but this share."""
EXTREME = 0.03
MIN_ENDS = 3


BY_LABELS = "the labels"
BY_FLAGS = "the success flags"
BY_TRANSFORM = "--reward-transform"


class Ending(NamedTuple):
    reason: Reason
    source: str
    """What gave the reason, such as `the labels`."""


UNKNOWN = Ending("unknown", "nothing")


def stated_ending(data: Transitions, transform: str | None) -> Ending | None:
    """None if nothing says. Asking for a transform is one way of saying."""
    reasons = {*data.end_reasons.tolist()} - {"cut off"}
    if not reasons:
        return Ending("none", "the logs")
    logged = None
    if "unknown" not in reasons:
        reason: Reason = (
            "both" if len(reasons) > 1 else "failure" if "failed" in reasons else "success"
        )
        logged = Ending(reason, "the logs, the task or --ends")
    if transform in ("positive", "negative") and not (
        logged and TRANSFORMS[logged.reason] == transform
    ):
        return Ending("failure" if transform == "positive" else "success", BY_TRANSFORM)
    return logged


def flagged_ending(data: Transitions, labels: Preferences) -> Ending | None:
    """By the success flags of clips that terminate. None if there are too few to say."""
    lasts = labels.first[np.arange(len(labels)), labels.lengths - 1]
    flagged = (labels.label_scales == SUCCESS) & data.terminations[lasts]
    if labels.grades is None or flagged.sum() < MIN_ENDS:
        return None
    if np.ptp(flags := labels.grades[flagged]):
        return UNKNOWN  # A few examples cannot tell which of the other ends are which.
    return Ending("success" if flags[0] else "failure", BY_FLAGS)


def find_ending(
    data: Transitions, reward: Reward, labels: Preferences, transform: str | None = None
) -> Ending:
    """As stated or flagged, or else by where the last steps stand among all under `reward`."""
    if stated := stated_ending(data, transform) or flagged_ending(data, labels):
        return stated
    rows = data.spread_rows(10_000)
    ends = np.flatnonzero(data.terminations)
    if len(ends) < MIN_ENDS:
        return UNKNOWN
    usual = reward(data.observations[rows], data.actions[rows])
    standings = _standings(reward(data.observations[ends], data.actions[ends]), usual)
    if np.quantile(standings, 0.75) < DISLIKED:
        return Ending("failure", BY_LABELS)
    are_liked = (np.quantile(standings, [0.25, 0.5]) > LIKED).all()
    is_sure = (standings.mean() - 0.5) * (12 * len(ends)) ** 0.5 > SURE
    if are_liked and is_sure and not _has_another_cause(data, rows, usual):
        return Ending("success", BY_LABELS)
    return UNKNOWN


def _standings(values: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """The share of `usual` that lies below each of `values`, with ties as a half."""
    ordered = np.sort(usual)
    below = np.searchsorted(ordered, values)
    up_to = np.searchsorted(ordered, values, "right")
    return (below + up_to) / (2 * len(ordered))


def _has_another_cause(data: Transitions, rows: np.ndarray, rewards: np.ndarray) -> bool:
    """Whether ends come at the extreme of a channel that the reward has little to do with. A
    runner is fastest as it topples forwards, but its pitch is what ends the episode."""
    finals = data.next_observations[data.terminations]
    for column in data.channels.measured:
        values = data.observations[rows, column]
        standings = _standings(finals[:, column], values)
        if np.median(np.minimum(standings, 1 - standings)) < EXTREME:
            bins = np.minimum(_standings(values, values) * 20, 19).astype(int)
            means = np.bincount(bins, rewards) / np.maximum(np.bincount(bins), 1)
            if means[bins].var() < 0.3 * rewards.var():
                return True
    return False
