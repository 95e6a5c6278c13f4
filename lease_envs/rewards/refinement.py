"""Lines 8 to 11 of Algorithm 1: pseudo-label generated pairs, select some, and refit once."""

from dataclasses import dataclass, replace
from typing import Literal, Required

import numpy as np
from typing_extensions import TypedDict

from lease_envs.base.errors import warn
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.preferences import TIE, SegmentPairs
from lease_envs.rewards.fitting import refit
from lease_envs.rewards.reward import Reward
from lease_envs.settings import Settings
from lease_envs.tasks.table import Selection


def warn_of_unrefined_reward() -> None:
    warn(
        "Only the paper's reward model is refined. This build has the Bayesian one, which gains "
        "nothing from generated pairs, so it stays as it is. To refine, build with --model paper."
    )


def unlabelled(first: np.ndarray, second: np.ndarray) -> SegmentPairs:
    count, horizon = first.shape[:2]
    return SegmentPairs(first, second, np.full(count, horizon), np.full(count, TIE, np.float32))


@dataclass(frozen=True)
class PseudoLabels:
    """The pretrained ensemble's label, confidence and uncertainty for each of P generated pairs."""

    labels: np.ndarray
    confidence: np.ndarray
    uncertainty: np.ndarray

    def tests(self, limits: Selection) -> tuple[np.ndarray, np.ndarray]:
        """Return the two factors of Eq. 8: which pairs are confident, and which are certain."""
        return self.confidence > limits.min_confidence, self.uncertainty < limits.max_uncertainty


def pseudo_label(probabilities: np.ndarray) -> PseudoLabels:
    """Apply Eq. 5 and 7 to each member's probability [M, P] that the second segment is better."""
    mean = probabilities.mean(axis=0)
    labels = (mean > 0.5).astype(np.float32)
    return PseudoLabels(labels, np.maximum(mean, 1 - mean), probabilities.std(axis=0, ddof=1))


def select(pseudo: PseudoLabels, limits: Selection, refinement: str) -> np.ndarray:
    """Apply Eq. 8 under `lease`. `surf` leaves out the test of uncertainty, and `fresh` both
    tests."""
    confident, certain = pseudo.tests(limits)
    return {
        "lease": confident & certain,
        "surf": confident,
        "fresh": np.ones_like(confident),
        "fewer": np.zeros_like(confident),
    }[refinement]


class RefinementRecord(TypedDict, total=False):
    pairs_made: Required[int]
    pairs_dropped: Required[int]
    pairs_kept: Required[int]
    failed_confidence: int
    failed_uncertainty: int
    failed_uncertainty_alone: int
    selected: Literal["pretrained", "refined"]
    during_a_run_on: str


@dataclass(frozen=True)
class Update:
    reward: Reward
    pseudo: PseudoLabels
    kept: np.ndarray
    """Which generated pairs were selected."""
    record: RefinementRecord

    def warn_if_empty(self) -> None:
        if not self.kept.any():
            warn(
                f"None of the {self.record['pairs_made']} generated pairs was selected "
                f"({self.record['pairs_dropped']} ended early), so the pretrained reward stays. "
                "To keep more, lower --min-confidence or raise --max-uncertainty."
            )


def label_and_select(
    reward: Reward, pairs: SegmentPairs, settings: Settings
) -> tuple[PseudoLabels, np.ndarray]:
    pseudo = pseudo_label(reward.member_probabilities(pairs) if len(pairs) else np.empty((2, 0)))
    return pseudo, select(pseudo, settings.selection, settings.refining.method)


def update_reward(
    pretrained: Reward,
    *,
    data: Transitions,
    labelled: SegmentPairs,
    generated: SegmentPairs,
    settings: Settings,
    device: str = "cpu",
) -> Update:
    """Pseudo-label `generated` with the frozen pretrained reward, select, and refit once."""
    pseudo, kept = label_and_select(pretrained, generated, settings)
    reward = pretrained
    if kept.any():
        selected = replace(generated, labels=pseudo.labels)[kept]
        reward = refit(
            pretrained,
            data=data,
            labelled=labelled,
            selected=selected,
            settings=settings,
            device=device,
        )
    confident, certain = pseudo.tests(settings.selection)
    record: RefinementRecord = {
        "pairs_made": settings.refining.generated_pairs,
        "pairs_dropped": settings.refining.generated_pairs - len(generated),
        "pairs_kept": int(kept.sum()),
        "failed_confidence": int((~confident).sum()),
        "failed_uncertainty": int((~certain).sum()),
        "failed_uncertainty_alone": int((confident & ~certain).sum()),
    }
    return Update(reward, pseudo, kept, record)
