from .base.console import plain_errors, progress, share_cores
from .base.errors import LeaseError, LeaseWarning
from .base.files import locked, require_known_format, write_atomically
from .base.options import Count, Positive, Seed, Share, Weight, validated
from .builds.build import Build, load_build
from .builds.evaluation import evaluate
from .builds.inputs import load_task_data
from .builds.pipeline import build, update_build
from .builds.refiner import Refiner
from .builds.store import remove_build
from .builds.training_set import TrainingSet, load_training_set
from .data.loading import load_dataset
from .data.options import ReadOptions
from .data.transitions import Transitions
from .envs.learned_reward import LearnedReward
from .envs.model_env import ModelEnv
from .envs.simulator import make_scorer
from .envs.vector_env import ModelVectorEnv
from .feedback.loading import load_preferences
from .feedback.pairs import Preferences
from .learning.devices import choose_device, hidden_type
from .learning.evaluation import Estimate, Estimates
from .learning.policy import Policy, load_policy
from .learning.rewards.fitting import fit_reward
from .learning.rewards.reward import Reward
from .learning.settings import PRESETS, Settings
from .learning.weighting import effective_episodes, episode_weights
from .learning.world import WorldModel
from .tasks.simulation import episode_returns, make_simulator
from .tasks.table import TASKS, Task

__all__ = [
    "PRESETS",
    "TASKS",
    "Build",
    "Count",
    "Estimate",
    "Estimates",
    "LearnedReward",
    "LeaseError",
    "LeaseWarning",
    "ModelEnv",
    "ModelVectorEnv",
    "Policy",
    "Positive",
    "Preferences",
    "ReadOptions",
    "Refiner",
    "Reward",
    "Seed",
    "Settings",
    "Share",
    "Task",
    "TrainingSet",
    "Transitions",
    "Weight",
    "WorldModel",
    "build",
    "choose_device",
    "effective_episodes",
    "episode_returns",
    "episode_weights",
    "evaluate",
    "fit_reward",
    "hidden_type",
    "load_build",
    "load_dataset",
    "load_policy",
    "load_preferences",
    "load_task_data",
    "load_training_set",
    "locked",
    "make_scorer",
    "make_simulator",
    "plain_errors",
    "progress",
    "remove_build",
    "require_known_format",
    "share_cores",
    "update_build",
    "validated",
    "write_atomically",
]
