"""Every setting of a build, by stage. The defaults are the `fast` preset.

A setting has one name, which is also its flag, its keyword and its key in the manifest.
"""

import math
from dataclasses import asdict, dataclass
from typing import Annotated, Literal, Self

import numpy as np
from annotated_types import Interval

from lease_envs.base.errors import LeaseError
from lease_envs.base.options import Count, Positive, Seed, Share, Value, check_choice, validated
from lease_envs.data.channels import Channels
from lease_envs.tasks.table import Selection, Task

GENERIC_SELECTION = Selection(10, 0.85, 0.08)
"""The selection for data without a task: the most common row of the paper's Table II."""
SMALL_PLANT_CHANNELS = 8
WIDTHS = {SMALL_PLANT_CHANNELS: 80, 24: 128, math.inf: 200}
"""The width of the transition networks, by the largest number of measured channels that it
suits."""
ROBOT_SIZES = {
    "dynamics_depth": 4,
    "dynamics_steps": 2400,
    "dynamics_batch_size": 512,
    "cloning_steps": 2000,
}
SMALL_PLANT_SIZES = {
    "dynamics_depth": 2,
    "dynamics_steps": 800,
    "dynamics_batch_size": 256,
    "cloning_steps": 750,
}


def is_small_plant(channels: Channels) -> bool:
    """Return whether the logs are a plant's, with few measured channels."""
    return channels.is_plant and len(channels.measured) <= SMALL_PLANT_CHANNELS


@dataclass(frozen=True)
class LabelSettings:
    """Which labels to use, and how a scripted teacher gives them."""

    num_labels: Count | None = None
    """Train on the first N labels. By default all of a file's, or 100 from a teacher or source."""
    test_labels: Annotated[int, Interval(ge=0, le=10_000)] | None = None
    """Hold out the last M labels. By default none of a file's, 200 of the d4rl source's, or 1,000
    fresh exact ones from a scripted teacher."""
    segment_length: Count | None = 50
    """Steps in a scripted teacher's segments. None is the paper's: 200, or 50 for Adroit."""
    mistake_rate: Share = 0.0
    """The share of a scripted teacher's training labels that are reversed."""
    queries: Literal["random", "active"] = "random"
    """How the pairs put to a scripted teacher are chosen. The paper draws them at random."""


@dataclass(frozen=True)
class RewardSettings:
    """The reward model. The networks' sizes, learning rate and batch sizes are the paper's."""

    model: Literal["bayesian", "paper"] = "bayesian"
    """The reward model: our Bayesian one, or the paper's ensemble of networks."""
    reward_transform: Literal["positive", "negative", "centred", "raw"] | None = None
    """How the reward is scaled and shifted. By default its sign follows from why episodes end, and
    the paper's model is left raw."""
    folds: Annotated[int, Interval(ge=0, le=100)] = 5
    """How many folds cross-validate the labels. 0 skips cross-validation."""
    reward_members: Annotated[int, Interval(ge=2, le=100)] = 3
    """How many networks the paper's reward model has."""
    reward_depth: Count = 3
    """How many hidden layers each reward network has."""
    reward_width: Count = 256
    """How many units each hidden layer of a reward network has."""
    reward_learning_rate: Positive = 3e-4
    """Adam's learning rate for the reward networks."""
    reward_batch_size: Count = 64
    """How many pairs a batch holds when the reward networks are pretrained."""
    reward_steps: Count = 1000
    """Pretraining the reward networks stops after this many steps at the latest."""
    reward_accuracy: Share = 0.97
    """Pretraining the reward networks stops at this training accuracy."""
    refit_batch_size: Count = 256
    """How many labelled pairs, and how many generated ones, a batch of the refit holds."""
    refit_steps: Count = 40
    """How many steps the reward networks are refitted for."""


@dataclass(frozen=True)
class RefinementSettings:
    """Refitting the paper's reward model to pairs that are rolled out in the transition model."""

    refinement: Literal["lease", "fewer", "fresh", "surf"] | None = None
    """The paper's method (lease) or an ablation: no generated pairs (fewer), no selection (fresh),
    or selection by confidence alone (surf). Only the paper's reward model is refined."""
    generated_pairs: Annotated[int, Interval(ge=1, le=100_000)] = 10_000
    """How many pairs to roll out in the transition model."""
    horizon: Annotated[int, Interval(ge=1, le=1000)] | None = None
    """How many steps a rollout has (H). By default the task's, from the paper's Table II."""
    min_confidence: Share | None = None
    """A generated pair needs a confidence above this (kappa_p). By default Table II's."""
    max_uncertainty: Share | None = None
    """A generated pair needs an uncertainty below this (kappa_tau). By default Table II's."""
    cloning_steps: Count | None = None
    """Gradient steps for the clone of the logging policy. The guide takes twice as many. By default
    2,000, or 750 for a small plant."""

    @property
    def method(self) -> str:
        """The selection rule, wherever pairs are generated."""
        return self.refinement or "lease"


@dataclass(frozen=True)
class DynamicsSettings:
    """The transition model."""

    dynamics_members: Count | None = None
    """How many networks are trained for the transition ensemble. By default only the elites."""
    dynamics_elites: Count = 5
    """How many of them are kept: those with the least error on held-out episodes."""
    dynamics_depth: Count | None = None
    """How many hidden layers each transition network has. By default 4, or 2 for a small plant."""
    dynamics_width: Count | None = None
    """How many units each of those layers has. By default 80, 128 or 200, by the number of
    channels."""
    dynamics_learning_rate: Positive = 1.2e-2
    """Adam's learning rate for the transition model. The paper's 1e-3 needs a longer run."""
    dynamics_batch_size: Count | None = None
    """How many logged steps each network's batch holds. By default 512, or 256 for a small
    plant."""
    dynamics_steps: Count | None = None
    """Training stops after this many steps, or earlier when the held-out error stops falling. By
    default 2,400, or 800 for a small plant."""
    dynamics_decay: bool = True
    """Lower the transition model's learning rate to 0 along a cosine."""
    dynamics_loss: Literal["weighted", "paper"] = "weighted"
    """The paper's Gaussian likelihood, or beta-NLL, which weights it by the predicted deviation."""
    dynamics_calibration: bool = True
    """Scale the model's noise until a clone of the logs has episodes as long as the logged ones."""
    dynamics_precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The hidden layers' floating-point type in training. Auto takes bfloat16 on CPUs that have
    it."""
    dynamics_training: Literal["tuned", "paper"] = "tuned"
    """Networks alone, by plain Adam (paper). Or SOAP with weight averaging, least squares as the
    floor, and for a plant, replayed residuals (tuned)."""
    termination_steps: Count = 2000
    """How many steps the termination rule is trained for, in a build without a task."""


@dataclass(frozen=True)
class Settings:
    """How a build learns.

    The settings are grouped by stage. Each has one flat name, which is also its flag and its
    keyword in `build`.
    """

    seed: Seed = 0
    """Seeds scripted labels and all training."""
    bundled_steps: Annotated[int, Interval(ge=1, le=10_000_000)] = 100_000
    """How many steps the bundled source records from each of its policies."""
    structure: Literal["found", "stated"] = "found"
    """Whether roles, memory and the reward's derived inputs are inferred, in logs without a
    task."""
    max_episode_steps: Count | None = None
    """The env's time limit. By default the task's, or the longest logged episode."""
    labels: LabelSettings = LabelSettings()
    reward: RewardSettings = RewardSettings()
    refining: RefinementSettings = RefinementSettings()
    dynamics: DynamicsSettings = DynamicsSettings()

    def flat(self) -> dict[str, Value]:
        """List the settings of all stages.

        Returns:
            Each value by its flat name.
        """
        stages = (v if isinstance(v, dict) else {k: v} for k, v in asdict(self).items())
        return {name: value for stage in stages for name, value in stage.items()}

    def updated(self, **changes: object) -> Self:
        """Change some settings.

        Args:
            **changes: New values, by flat name.

        Returns:
            A validated copy.

        Raises:
            LeaseError: If a name is unknown or a value is out of range.

        Examples:
            >>> Settings().updated(num_labels=20).labels.num_labels
            20
        """
        nested = asdict(self)
        names = self.flat()
        for name, value in changes.items():
            check_choice("setting", name, names)
            stages = (stage for stage in nested.values() if type(stage) is dict and name in stage)
            next(stages, nested)[name] = value
        new = validated(type(self), nested)
        members = new.dynamics.dynamics_members
        if members and new.dynamics.dynamics_elites > members:
            raise LeaseError("--dynamics-elites exceeds --dynamics-members. Lower the first.")
        if new.reward.folds == 1:
            raise LeaseError("--folds is 1. Pass 2 or more, or 0 to skip cross-validation.")
        return new

    def filled(self, **defaults: Value) -> Self:
        """Return these settings with `defaults` in place of the ones that are None."""
        flat = self.flat()
        return self.updated(**{k: value for k, value in defaults.items() if flat[k] is None})

    def for_task(self, task: Task | None) -> Self:
        """Fill in what depends on the task. A build takes IQL's column of Table II."""
        return self.filled(
            **asdict(task.iql if task else GENERIC_SELECTION),
            segment_length=task.robot.segment_length if task else 50,
            reward_transform="raw" if self.reward.model == "paper" else None,
        ).updated(structure="stated" if task else self.structure)

    def for_channels(self, channels: Channels) -> Self:
        """Fill in the sizes of the transition model and the clones."""
        sizes = SMALL_PLANT_SIZES if is_small_plant(channels) else ROBOT_SIZES
        width = next(width for most, width in WIDTHS.items() if len(channels.measured) <= most)
        return self.filled(
            **sizes, dynamics_width=width, dynamics_members=self.dynamics.dynamics_elites
        )

    @property
    def selection(self) -> Selection:
        resolved = asdict(self.for_task(None).refining)
        return Selection(*(resolved[name] for name in asdict(GENERIC_SELECTION)))

    def stream(self, purpose: str) -> np.random.Generator:
        """Return a random stream for one purpose, so that changing one stage disturbs no other."""
        return np.random.default_rng([self.seed, *purpose.encode()])


PRESETS = {
    "fast": Settings(),
    "paper": Settings(
        structure="stated",
        labels=LabelSettings(segment_length=None),
        reward=RewardSettings(model="paper"),
        refining=RefinementSettings(refinement="lease", cloning_steps=2000),
        dynamics=DynamicsSettings(
            dynamics_members=7,
            dynamics_depth=4,
            dynamics_width=200,
            dynamics_batch_size=256,
            dynamics_learning_rate=1e-3,
            dynamics_steps=200_000,
            dynamics_decay=False,
            dynamics_precision="float32",
            dynamics_loss="paper",
            dynamics_calibration=False,
            dynamics_training="paper",
        ),
    ),
}
"""The settings of each preset: `fast` suits a laptop, and `paper` has the paper's Tables I and
II."""


def preset_settings(preset: str, **changes: object) -> Settings:
    """Return a preset with some settings changed. The paper's reward model is refined by
    default."""
    check_choice("preset", preset, PRESETS)
    settings = PRESETS[preset].updated(**changes)
    if settings.reward.model == "paper":
        return settings.filled(refinement="lease")
    return settings
