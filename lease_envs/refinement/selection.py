"""Lines 9 and 10 of Algorithm 1: pseudo-labels, and which of them to believe."""

from dataclasses import dataclass

import numpy as np

from lease_envs.tasks import Selection


@dataclass(frozen=True)
class Verdicts:
    """What the pretrained ensemble says of P generated pairs."""

    labels: np.ndarray
    confidence: np.ndarray
    uncertainty: np.ndarray

    def tests(self, limits: Selection) -> tuple[np.ndarray, np.ndarray]:
        """The two factors of Eq. 8: which pairs are confident, and which are certain."""
        return self.confidence > limits.min_confidence, self.uncertainty < limits.max_uncertainty


def judge(probabilities: np.ndarray) -> Verdicts:
    """Eq. 5 and 7, from each member's probability [M, P] that the second segment is better."""
    mean = probabilities.mean(axis=0)
    labels = (mean > 0.5).astype(np.float32)
    return Verdicts(labels, np.maximum(mean, 1 - mean), probabilities.std(axis=0, ddof=1))


def select(verdicts: Verdicts, limits: Selection, refinement: str) -> np.ndarray:
    """Eq. 8 under `lease`. `surf` leaves out the test of uncertainty, and `fresh` both tests."""
    confident, certain = verdicts.tests(limits)
    return {
        "lease": confident & certain,
        "surf": confident,
        "fresh": np.ones_like(confident),
        "fewer": np.zeros_like(confident),
    }[refinement]
