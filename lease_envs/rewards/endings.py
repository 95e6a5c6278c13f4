"""Inferring why episodes terminate, which gives the reward its sign.

Comparisons of equally long clips cannot determine a reward's offset. Where episodes can terminate,
that offset decides whether terminating is good.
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
"""Terminations may be successes if the lower quartile and the median of their last steps' reward
percentiles exceed these."""
SURE = 2.5
"""Their mean percentile must also be this many standard errors above chance."""
DISLIKED = 0.25
"""Terminations are failures if the upper quartile of those percentiles is below this."""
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
    """Return the reason that the logs or the user state, or None. Choosing a transform implies
    one."""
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
    """Return the reason that the success flags of terminating clips show, or None if they are too
    few."""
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
    """Return the stated or flagged reason, or else infer it from the last steps' learned
    rewards."""
    if stated := stated_ending(data, transform) or flagged_ending(data, labels):
        return stated
    rows = data.spread_rows(10_000)
    ends = np.flatnonzero(data.terminations)
    if len(ends) < MIN_ENDS:
        return UNKNOWN
    usual = reward(data.observations[rows], data.actions[rows])
    percentiles = _percentiles(reward(data.observations[ends], data.actions[ends]), usual)
    if np.quantile(percentiles, 0.75) < DISLIKED:
        return Ending("failure", BY_LABELS)
    are_liked = (np.quantile(percentiles, [0.25, 0.5]) > LIKED).all()
    is_sure = (percentiles.mean() - 0.5) * (12 * len(ends)) ** 0.5 > SURE
    if are_liked and is_sure and not _has_another_cause(data, rows, usual):
        return Ending("success", BY_LABELS)
    return UNKNOWN


def _percentiles(values: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Return the share of `usual` that lies below each of `values`, with ties counted as a half."""
    ordered = np.sort(usual)
    below = np.searchsorted(ordered, values)
    up_to = np.searchsorted(ordered, values, "right")
    return (below + up_to) / (2 * len(ordered))


def _has_another_cause(data: Transitions, rows: np.ndarray, rewards: np.ndarray) -> bool:
    """Return whether episodes terminate at the extreme of a channel that hardly affects the reward.

    A runner is fastest as it topples forwards, for example, but its pitch is what ends the episode.
    """
    finals = data.next_observations[data.terminations]
    for column in data.channels.measured:
        values = data.observations[rows, column]
        percentiles = _percentiles(finals[:, column], values)
        if np.median(np.minimum(percentiles, 1 - percentiles)) < EXTREME:
            bins = np.minimum(_percentiles(values, values) * 20, 19).astype(int)
            means = np.bincount(bins, rewards) / np.maximum(np.bincount(bins), 1)
            if means[bins].var() < 0.3 * rewards.var():
                return True
    return False
