"""Labels that compare a policy's imagined episode with the logged one from the same start."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Self

import numpy as np

from lease_envs.base.files import fingerprint
from lease_envs.data.memory import Memory
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.preferences import PAIR, SegmentPairs

LOGGED = 0
IMAGINED = 1
LEARNED_STEPS = 200
"""A reward learns from this many steps of a longer episode, spread evenly over it."""


def _padded(steps: np.ndarray, length: int) -> np.ndarray:
    """[..., L, D], with the last step repeated up to `length`."""
    padding = [(0, 0)] * (steps.ndim - 2) + [(0, length - steps.shape[-2]), (0, 0)]
    return np.pad(steps, padding, "edge")


@dataclass(frozen=True, eq=False)
class ImaginedLabels:
    """P pairs of a logged and an imagined episode. They hold their own values, not rows of the
    logs."""

    steps: np.ndarray = field(default_factory=lambda: np.zeros((0, 2, 1, 0), np.float32))
    """[P, 2, L, O + A]: the readings and actions of the `LOGGED` and the `IMAGINED` episode."""
    lengths: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    """[P, 2]. The values past an episode's length are padding."""
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    """[P]: 1 if the imagined episode is the better, 0 if the logged one is, and 0.5 for a tie."""
    checks: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """[P]: a number that the pairs of one check share."""

    @classmethod
    def unanswered(cls, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Self:
        """Make unlabelled pairs from each pair's logged and imagined steps."""
        lengths = np.array([[*map(len, pair)] for pair in pairs], np.int64)
        steps = np.array([[_padded(side, lengths.max()) for side in pair] for pair in pairs], "f")
        number = int(fingerprint(steps)[:15], 16)
        return cls(steps, lengths, np.full(len(pairs), np.nan, "f"), np.full(len(pairs), number))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, pairs: np.ndarray | slice) -> Self:
        return type(self)(**{part.name: getattr(self, part.name)[pairs] for part in fields(self)})

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.steps, self.lengths, self.labels)

    def episode(self, pair: int, side: int) -> np.ndarray:
        return self.steps[pair, side, : self.lengths[pair, side]]

    def merged(self, other: Self) -> Self:
        """Join two sets of labels. Where both answer the same check, those of `other` are kept."""
        kept = self[~np.isin(self.checks, other.checks)]
        if not len(kept) or not len(other):
            return kept if len(kept) else other
        longest = max(kept.steps.shape[2], other.steps.shape[2])
        joined = type(self)(
            steps=np.concatenate([_padded(part.steps, longest) for part in (kept, other)]),
            lengths=np.concatenate([kept.lengths, other.lengths]),
            labels=np.concatenate([kept.labels, other.labels]),
            checks=np.concatenate([kept.checks, other.checks]),
        )
        return joined[np.argsort(joined.checks, kind="stable")]

    def after(self, labelled: SegmentPairs, states: Transitions) -> SegmentPairs:
        """Append these pairs to `labelled`, with the same history as `states` have."""
        if not len(self):
            return labelled
        pairs = [self._thinned(pair, states) for pair in range(len(self))]
        lengths = np.array([[*map(len, pair)] for pair in pairs]).T
        longest = max(lengths.max(), labelled.first.shape[1])

        def side(own: np.ndarray, place: int) -> np.ndarray:
            added = [_padded(pair[place], longest) for pair in pairs]
            return np.concatenate([_padded(own, longest), added])

        grades = np.full(len(labelled), np.nan) if labelled.grades is None else labelled.grades
        return SegmentPairs(
            first=side(labelled.first, LOGGED),
            second=side(labelled.second, IMAGINED),
            lengths=np.r_[labelled.lengths, lengths[LOGGED]],
            second_lengths=np.r_[labelled.side_lengths[1], lengths[IMAGINED]],
            labels=np.r_[labelled.labels, self.labels],
            grades=np.r_[grades, np.full(len(self), np.nan)],
            scales=np.r_[labelled.label_scales, np.full(len(self), PAIR)],
        )

    def learned_steps(self, states: Transitions) -> np.ndarray:
        """Return the steps that a reward learns from, of all imagined episodes together."""
        episodes = (self._thinned(pair, states)[IMAGINED] for pair in range(len(self)))
        return np.vstack([states.inputs(slice(0)), *episodes])

    def _thinned(self, pair: int, states: Transitions) -> list[np.ndarray]:
        stride = max(self.lengths[pair].max() / LEARNED_STEPS, 1)
        sides = []
        for side in (LOGGED, IMAGINED):
            seen, actions = np.split(self.episode(pair, side), [states.readings.shape[1]], axis=1)
            if states.has_past:
                seen = Memory(states.channels).of_runs(seen, actions, np.arange(len(seen)))
            kept = np.arange(0, len(seen) - 0.5, stride).astype(int)
            sides.append(np.hstack([seen, actions])[kept])
        return sides


NO_IMAGINED = ImaginedLabels()
