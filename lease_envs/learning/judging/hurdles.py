"""What a gain over the logs must clear to be called better, and which part stops it."""

from dataclasses import dataclass

import numpy as np

from lease_envs.learning.judging.estimates import BETTER, UNKNOWN, WORSE, Allowance, chance
from lease_envs.learning.judging.measures import standard_error

CHANCE = "Its gain may be chance, since the episodes vary widely."
MODEL = "The model may be off by much of its gain. A real trial can settle that."
RIVALS = "Other rewards that fit the labels deny much of its gain. A blind check can settle that."
UNLABELLED = "Much of its gain is on steps unlike any labelled clip. A blind check can settle that."
ENDS = "Its verdict depends on whether an end is a success or a failure. Build with --ends."


@dataclass(frozen=True, kw_only=True)
class Hurdles:
    gains: np.ndarray
    """[valuations, members, episodes], over the logged episodes `starts`, which may repeat."""
    starts: np.ndarray
    allowance: Allowance
    longer_by: float
    """Than those episodes, in steps."""
    disputed: float
    unlabelled: float

    def _chances(self) -> np.ndarray:
        """[valuations]: two standard errors."""
        _, same, counts = np.unique(self.starts, return_inverse=True, return_counts=True)
        by_start = [np.bincount(same, gain.ravel()) / counts for gain in self.gains]
        return 2 * np.maximum([*map(chance, self.gains)], [*map(standard_error, by_start)])

    def _verdicts(self) -> set[str]:
        chances = self._chances()
        ups = chances + self.allowance.for_gains(self.longer_by) + self.disputed + self.unlabelled
        downs = chances + self.allowance.for_gains(-self.longer_by)  # A warning needs less.
        return {
            BETTER if gain > up else WORSE if -gain > down else UNKNOWN
            for gain, up, down in zip(self.gains.mean(axis=(1, 2)), ups, downs, strict=True)
        }

    @property
    def verdict(self) -> str:
        """The one on which all valuations agree."""
        verdicts = self._verdicts()
        return verdicts.pop() if len(verdicts) == 1 else UNKNOWN

    @property
    def obstacle(self) -> str:
        """The highest hurdle, if there is a gain that does not clear them all."""
        verdicts = self._verdicts()
        if len(verdicts) > 1:
            return ENDS
        if verdicts != {UNKNOWN} or self.gains.mean() <= 0:
            return ""
        heights = {
            CHANCE: self._chances().max(),
            MODEL: self.allowance.for_gains(self.longer_by).max(),
            RIVALS: self.disputed,
            UNLABELLED: self.unlabelled,
        }
        return max(heights, key=heights.__getitem__)
