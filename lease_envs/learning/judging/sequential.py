"""When a check has decided: Wald's sequential test, once for each side, against a fair coin."""

import math
from dataclasses import dataclass, replace

from lease_envs.learning.judging.estimates import BETTER, UNKNOWN, WORSE, Estimate

MAX_ANSWERS = 40
CLEAR_SHARE = 0.75
"""How often a person who sometimes errs is taken to prefer a side that is truly better."""
FALSE_VERDICTS = 0.05
"""How often, at most, a side that is no better is found to be."""


def _has_won(wins: int, losses: int) -> bool:
    evidence = wins * math.log(2 * CLEAR_SHARE) + losses * math.log(2 * (1 - CLEAR_SHARE))
    return evidence >= -math.log(FALSE_VERDICTS)


@dataclass(frozen=True)
class Tally:
    wins: int
    """The answers that prefer the policy."""
    losses: int
    ties: int
    pairs_left: int
    by: str = "a person"

    @property
    def answers(self) -> int:
        return self.wins + self.losses + self.ties

    @property
    def verdict(self) -> str:
        if _has_won(self.wins, self.losses):
            return BETTER
        return WORSE if _has_won(self.losses, self.wins) else UNKNOWN

    @property
    def finished(self) -> bool:
        """Whether it has decided, or the answers that are left could not make it."""
        left = min(MAX_ANSWERS - self.answers, self.pairs_left)
        leading = max(self.wins, self.losses)
        trailing = min(self.wins, self.losses)
        return self.verdict != UNKNOWN or not _has_won(leading + left, trailing)

    def applied_to(self, estimate: Estimate) -> Estimate:
        """A check sees the reward's errors, and not the model's. So one that is failed overrules
        the estimate, and one that is passed lifts only the doubts about the reward."""
        verdict = self.verdict if self.finished else estimate.verdict
        if self.verdict == BETTER and (not estimate.model_trusted or estimate.verdict == WORSE):
            verdict = UNKNOWN
        if self.verdict == UNKNOWN and estimate.verdict == WORSE:
            verdict = WORSE
        obstacle = "" if self.finished else estimate.obstacle
        return replace(estimate, verdict=verdict, obstacle=obstacle, check=str(self))

    def __str__(self) -> str:
        outcomes = {BETTER: "passed", WORSE: "failed", UNKNOWN: "undecided"}
        outcome = outcomes[self.verdict] if self.finished else "unfinished"
        tied = f", with {self.ties} tied" * (self.ties > 0)
        return (
            f"Blind check {outcome}: {self.by} preferred the policy to the logs in "
            f"{self.wins} of {self.answers} pairs{tied}."
        )
