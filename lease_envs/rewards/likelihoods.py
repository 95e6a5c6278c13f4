"""The likelihoods of ratings and rankings. A rating is one observation, and a ranking of K is K -
1.

Each takes the scores [C, n] of its clips under C chains, its own parameters [C, size] as standard
normals, and twice the rate of mistakes [C, 1]. With two levels or two clips, each reduces to the
likelihood of a pair, `mistakes + (1 - 2 x mistakes) x sigmoid`.
"""

from typing import NamedTuple

import numpy as np

from lease_envs.feedback.preferences import RANKING, Preferences, SegmentPairs

MAX_LEVELS = 12
"""A finer scale is cut into this many levels, by quantile."""
LOG_PRECISION = (1.5, 1.0)
"""The prior of how much more sharply a rater tells levels apart than the two clips of a pair."""
CUTOFF_SPREAD = 2.0
"""The prior standard deviation of a cutoff, in log-odds."""
SLIP = 0.15
"""The probability of a wrong rating falls by this factor for each further level that it is off."""


class Fit(NamedTuple):
    """A log likelihood [C], and its derivative with respect to each argument."""

    value: np.ndarray
    by_score: np.ndarray
    by_own: np.ndarray
    by_doubled: np.ndarray


def _softmax(logits: np.ndarray) -> np.ndarray:
    # The floor keeps shares out of the subnormal numbers, which are very slow to multiply.
    shares = np.exp(np.maximum(logits - logits.max(axis=-1, keepdims=True), -40))
    return shares / shares.sum(axis=-1, keepdims=True)


class Ratings:
    """An ordinal model of adjacent categories: the log-odds of a level against the one below are
    `precision x score - cutoff`. Only the order of the ratings counts.

    A cutoff's prior is centred where as many clips score below it as were rated below it. So the
    levels may be as unevenly spaced as the clips are.
    """

    def __init__(self, members: np.ndarray, grades: np.ndarray) -> None:
        self.members = members
        values, self.levels, counts = np.unique(grades, return_inverse=True, return_counts=True)
        if len(values) > MAX_LEVELS:
            bins = ((counts.cumsum() - counts / 2) * MAX_LEVELS // len(grades))[self.levels]
            _, self.levels, counts = np.unique(bins, return_inverse=True, return_counts=True)
        self.size = len(counts)
        self._below = counts.cumsum()[:-1]
        self._steps = np.arange(self.size, dtype=np.float32)
        self.passed = (self._steps[:-1, None] < self._steps).astype(np.float32)
        """[cutoffs, levels]"""
        slips = SLIP ** abs(self._steps[:, None] - self._steps) * (1 - np.eye(self.size))
        slips = (slips / slips.sum(axis=1, keepdims=True)).T[self.levels]
        self._given = np.eye(self.size, dtype=np.float32)[self.levels]
        self._slips = ((slips - self._given) / 2).astype(np.float32)

    def fit(self, scores: np.ndarray, own: np.ndarray, doubled: np.ndarray) -> Fit:
        precision = np.exp(LOG_PRECISION[0] + LOG_PRECISION[1] * own[:, :1])
        sharp = precision * scores
        chains = np.arange(len(scores))[:, None]
        order = sharp.argsort(axis=1)
        under = order[:, self._below - 1]
        over = order[:, self._below]
        cutoffs = (sharp[chains, under] + sharp[chains, over]) / 2 + CUTOFF_SPREAD * own[:, 1:]
        logits = sharp[..., None] * self._steps - (cutoffs @ self.passed)[:, None]
        meant = _softmax(logits)
        joint = meant * (self._given + doubled[..., None] * self._slips)
        chance = joint.sum(axis=-1)
        by_logit = joint / chance[..., None] - meant
        by_sharp = by_logit @ self._steps
        by_cutoff = -by_logit.sum(axis=1) @ self.passed.T
        by_sharp[chains, under] += by_cutoff / 2
        by_sharp[chains, over] += by_cutoff / 2
        by_own = [
            LOG_PRECISION[1] * (by_sharp * sharp).sum(axis=1, keepdims=True),
            CUTOFF_SPREAD * by_cutoff,
        ]
        return Fit(
            np.log(chance).sum(axis=1),
            precision * by_sharp,
            np.concatenate(by_own, axis=1),
            ((meant * self._slips).sum(axis=-1) / chance).sum(axis=1, keepdims=True),
        )


class Rankings:
    """Plackett-Luce, for R rankings of K clips: the best is chosen from all, the next from the
    rest, and so on. Clips of equal rank share one choice, as the two of a tied pair do."""

    size = 0

    def __init__(self, members: np.ndarray, grades: np.ndarray) -> None:
        self.members = members.ravel()
        own = grades[:, :, None]
        other = grades[:, None, :]
        self.choice_sets = other <= own
        """[R, K, K]: the clips that each clip was chosen from, itself included."""
        self.weights = (1 / (other == own).sum(axis=-1)).astype(np.float32)
        self._guess = (1 / self.choice_sets.sum(axis=-1)).astype(np.float32)

    def fit(self, scores: np.ndarray, own: np.ndarray, doubled: np.ndarray) -> Fit:
        choice_sets = np.where(
            self.choice_sets, scores.reshape(len(scores), len(self.choice_sets), 1, -1), -1e30
        )
        shares = _softmax(choice_sets)
        doubled = doubled[..., None]
        clear = np.diagonal(shares, axis1=-2, axis2=-1)
        chance = (1 - doubled) * clear + doubled * self._guess
        pull = self.weights * (1 - doubled) * clear / chance
        by_score = pull - (pull[..., None, :] @ shares)[..., 0, :]
        return Fit(
            (self.weights * np.log(chance)).sum(axis=(1, 2)),
            by_score.reshape(scores.shape),
            own,
            (self.weights * (self._guess - clear) / chance).sum(axis=(1, 2))[:, None],
        )


Likelihood = Ratings | Rankings


def likelihoods(labelled: SegmentPairs | Preferences) -> list[Likelihood]:
    """Make a likelihood for each rating scale with two or more levels, and each size of ranking.

    Their `members` are indices into `labelled`.
    """
    if (grades := labelled.grades) is None:
        return []
    scales = labelled.by_scale()
    rated = [m for scale, m in scales.items() if scale < RANKING and np.ptp(grades[m])]
    ranked = [m for scale, m in scales.items() if scale >= RANKING]
    sizes = sorted({len(m) for m in ranked} - {1})
    stacks = [np.stack([m for m in ranked if len(m) == size]) for size in sizes]
    return [*(Ratings(m, grades[m]) for m in rated), *(Rankings(m, grades[m]) for m in stacks)]


def length_feature(labelled: SegmentPairs) -> np.ndarray | None:
    """Return a nuisance feature [P] for clip length, or None if all compared clips are equally
    long.

    It is the log ratio of a pair's lengths, or of a graded clip's length to the median on its
    scale. Its weight absorbs any liking for long or short clips, and is dropped after the fit.
    """
    first, second = np.log(labelled.side_lengths)
    feature = second - first
    for members in labelled.by_scale().values():
        feature[members] = first[members] - np.median(first[members])
    if not feature.any():
        return None
    return (feature / np.sqrt(np.mean(feature**2))).astype(np.float32)
