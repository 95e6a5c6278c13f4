"""Lines 9 to 11 of Algorithm 1: the reward's one update."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lease_envs.data.transitions import Transitions
from lease_envs.errors import LeaseWarning
from lease_envs.preferences.pairs import SegmentPairs
from lease_envs.refinement.selection import Verdicts, judge, select
from lease_envs.rewards.fitting import refit
from lease_envs.rewards.reward import Reward
from lease_envs.settings import Settings


@dataclass(frozen=True)
class Update:
    reward: Reward
    verdicts: Verdicts
    kept: np.ndarray
    """Which generated pairs were selected."""
    record: dict[str, Any]

    def warn_if_empty(self) -> None:
        if not self.kept.any():
            warnings.warn(
                f"None of the {self.record['pairs_made']} generated pairs was selected "
                f"({self.record['pairs_dropped']} ended early), so the pretrained reward stays. "
                "To keep more, lower --min-confidence or raise --max-uncertainty.",
                LeaseWarning,
                stacklevel=2,
            )


def judge_and_select(
    reward: Reward, pairs: SegmentPairs, settings: Settings
) -> tuple[Verdicts, np.ndarray]:
    verdicts = judge(reward.member_probabilities(pairs) if len(pairs) else np.empty((2, 0)))
    return verdicts, select(verdicts, settings.selection, settings.refinement)


def update_reward(
    pretrained: Reward,
    data: Transitions,
    labelled: SegmentPairs,
    generated: SegmentPairs,
    settings: Settings,
) -> Update:
    """Pseudo-label `generated` with the frozen pretrained reward, select, and refit once."""
    verdicts, kept = judge_and_select(pretrained, generated, settings)
    reward = pretrained
    if kept.any():
        selected = replace(generated, labels=verdicts.labels)[kept]
        reward = refit(pretrained, data, labelled, selected, settings)
    confident, certain = verdicts.tests(settings.selection)
    record = {
        "pairs_made": settings.generated_pairs,
        "pairs_dropped": settings.generated_pairs - len(generated),
        "pairs_kept": int(kept.sum()),
        "failed_confidence": int((~confident).sum()),
        "failed_uncertainty": int((~certain).sum()),
        "failed_uncertainty_alone": int((confident & ~certain).sum()),
    }
    return Update(reward, verdicts, kept, record)
