"""Every setting of a build. The defaults are the `fast` preset."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, Self

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.options import check_choice, check_fields
from lease_envs.tasks.table import Selection, Task

GENERIC_SELECTION = Selection(10, 0.85, 0.08)
"""For data with no task: the most common row of Table II."""


@dataclass(frozen=True)
class Settings:
    """How a build learns. "Paper" marks a default that is the paper's; the others are ours."""

    seed: int = 0
    """Seeds scripted labels and all training."""

    num_labels: int | None = None
    """Train on the first N labels. By default all of a file's, or 100 from a teacher or source."""
    test_labels: int | None = None
    """Hold out the last M labels. By default none of a file's, 200 of the d4rl source's, or 1,000
    fresh exact ones from a scripted teacher."""
    segment_length: int | None = 50
    """Steps in a scripted teacher's segments. None is the paper's: 200, or 50 for Adroit."""
    mistake_rate: float = 0.0
    """The share of a scripted teacher's training labels that are reversed."""
    queries: Literal["random", "active"] = "random"
    """How the pairs put to a scripted teacher are chosen. Paper: random."""

    model: Literal["bayesian", "paper"] = "bayesian"
    """The reward model: our Bayesian one, or the paper's ensemble of networks."""
    reward_transform: Literal["positive", "negative", "raw"] | None = None
    """Maps the data's 1st and 99th percentile rewards to [0.5, 1.5] (positive: staying alive pays)
    or [-1.5, -0.5] (negative: finishing pays). By default positive; raw for the paper's model."""
    folds: int = 5
    """Folds for cross-validating the labels. 0 skips it."""
    reward_members: int = 3
    """The paper's model: networks in the ensemble. Paper."""
    reward_depth: int = 3
    """The paper's model: hidden layers. Paper."""
    reward_width: int = 256
    """The paper's model: units in a hidden layer. Paper."""
    reward_learning_rate: float = 3e-4
    """The paper's model: Adam's rate. Paper."""
    reward_batch_size: int = 64
    """The paper's model: pairs in a pretraining batch. Paper."""
    reward_steps: int = 1000
    """The paper's model: pretraining stops after this many steps at the latest."""
    reward_accuracy: float = 0.97
    """The paper's model: pretraining stops at this training accuracy."""
    refit_batch_size: int = 256
    """The paper's model: pairs of each kind in a batch of the refit. Paper."""
    refit_steps: int = 40
    """The paper's model: steps of the refit."""

    refinement: Literal["lease", "fewer", "fresh", "surf"] = "lease"
    """The method, or an ablation: no generated pairs (fewer), no selection (fresh), or selection
    by confidence alone (surf)."""
    check_refinement: bool = True
    """Keep the pretrained Bayesian reward where cross-validation finds the refit worse."""
    generated_pairs: int = 10_000
    """Pairs to roll out in the transition model."""
    horizon: int | None = None
    """Steps in a rollout (H). By default the task's, from Table II."""
    min_confidence: float | None = None
    """A generated pair needs a confidence above this (kappa_p). By default Table II's."""
    max_uncertainty: float | None = None
    """A generated pair needs an uncertainty below this (kappa_tau). By default Table II's."""
    cloning_steps: int = 2000
    """Steps of behaviour cloning for the policy that drives a build's rollouts."""

    dynamics_members: int = 7
    """EnsembleMLP in the transition ensemble. Paper."""
    dynamics_elites: int = 5
    """The best of them, which are kept. Paper."""
    dynamics_depth: int = 4
    """Hidden layers of the transition model. Paper."""
    dynamics_width: int = 200
    """Units in each. Paper."""
    dynamics_learning_rate: float = 4e-3
    """Adam's rate for the transition model. The paper's 1e-3 needs a longer run."""
    dynamics_batch_size: int = 256
    """Rows in each member's batch. Paper."""
    dynamics_steps: int = 4000
    """Training stops here, or earlier when the held-out error stops falling."""
    dynamics_decay: bool = True
    """Lower the transition model's rate to 0 along a cosine."""
    dynamics_precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """For training. Auto takes bfloat16 between hidden layers on CPUs that have it."""

    bundled_steps: int = 100_000
    """Steps that the bundled source records from each of its policies."""
    max_episode_steps: int | None = None
    """The env's time limit. By default the task's, or the longest logged episode."""

    def __post_init__(self) -> None:
        for field in fields(self):  # A NumPy scalar could not be written to the manifest.
            if isinstance(value := getattr(self, field.name), np.generic):
                object.__setattr__(self, field.name, value.item())
        check_fields(self, _RANGES)
        if self.dynamics_elites > self.dynamics_members:
            raise LeaseError("--dynamics-elites exceeds --dynamics-members. Lower the first.")
        if self.folds == 1:
            raise LeaseError("--folds is 1. Pass 2 or more, or 0 to skip cross-validation.")

    def updated(self, **changes: Any) -> Self:
        for name in changes:
            check_choice("setting", name, asdict(self))
        return replace(self, **changes)

    def filled(self, **defaults: Any) -> Self:
        """These settings with `defaults` in place of the ones that are None."""
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})

    def for_task(self, task: Task | None) -> Self:
        """Fill in what depends on the task. A build takes IQL's column of Table II."""
        return self.filled(
            **asdict(task.iql if task else GENERIC_SELECTION),
            segment_length=task.robot.segment_length if task else 50,
            reward_transform="raw" if self.model == "paper" else "positive",
        )

    @property
    def selection(self) -> Selection:
        resolved: Any = self.for_task(None)
        return Selection(resolved.horizon, resolved.min_confidence, resolved.max_uncertainty)

    def stream(self, purpose: str) -> np.random.Generator:
        """A random stream for one purpose, so that changing one stage disturbs no other."""
        return np.random.default_rng([self.seed, *purpose.encode()])


_RANGES = {
    "seed": (0, 2**32 - 1),
    "test_labels": (0, 10_000),
    "mistake_rate": (0, 1),
    "folds": (0, 100),
    "reward_members": (2, 100),
    "reward_accuracy": (0, 1),
    "generated_pairs": (1, 100_000),
    "horizon": (1, 1000),
    "min_confidence": (0, 1),
    "max_uncertainty": (0, 1),
    "bundled_steps": (1, 10_000_000),
}

PRESETS = {
    "fast": Settings(),
    "paper": Settings(
        segment_length=None,
        model="paper",
        check_refinement=False,
        dynamics_learning_rate=1e-3,
        dynamics_steps=200_000,
        dynamics_decay=False,
        dynamics_precision="float32",
    ),
}


def preset_settings(preset: str, **changes: Any) -> Settings:
    check_choice("preset", preset, PRESETS)
    return PRESETS[preset].updated(**changes)
