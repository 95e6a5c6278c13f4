from .apps.ranking.job import rank
from .base.console import plain_errors, progress, share_cores
from .base.errors import LeaseError, LeaseWarning
from .base.extras import optional_module
from .base.files import locked, require_known_format, write_atomically
from .base.options import Count, Positive, Seed, Share, Weight, validated
from .builds.build import Build, load_build
from .builds.checking import check
from .builds.checks import Check
from .builds.doubts import doubts_of_result
from .builds.evaluation import evaluate, evaluator, trial
from .builds.inputs import load_task_data
from .builds.pipeline import build, update_build
from .builds.refiner import Refiner
from .builds.store import remove_build
from .builds.training_set import TrainingSet, load_training_set
from .data.channels import Channels
from .data.loading import load_dataset
from .data.options import ReadOptions
from .data.roles.finding import find_roles
from .data.transitions import Transitions
from .envs.learned_reward import LearnedReward
from .envs.model_env import ModelEnv
from .envs.simulator import make_scorer
from .envs.vector_env import ModelVectorEnv
from .feedback.loading import load_preferences
from .feedback.pairs import Preferences
from .learning.devices import choose_device, hidden_type
from .learning.judging.estimates import Estimate, Estimates
from .learning.judging.trials import Trial
from .learning.policies.chunking import Chunking
from .learning.policies.policy import Policy, load_policy
from .learning.policies.remembering import Remembering
from .learning.policies.weighting import effective_episodes, episode_weights
from .learning.ranking.ranking import Ranking
from .learning.rewards.fitting import fit_reward
from .learning.rewards.reward import Reward
from .learning.settings import PRESETS, Settings
from .learning.world.model import WorldModel
from .tasks.simulation import episode_returns, make_simulator
from .tasks.table import TASKS, Task

__all__ = [
    "PRESETS",
    "TASKS",
    "Build",
    "Channels",
    "Check",
    "Chunking",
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
    "Ranking",
    "ReadOptions",
    "Refiner",
    "Remembering",
    "Reward",
    "Seed",
    "Settings",
    "Share",
    "Task",
    "TrainingSet",
    "Transitions",
    "Trial",
    "Weight",
    "WorldModel",
    "build",
    "check",
    "choose_device",
    "doubts_of_result",
    "effective_episodes",
    "episode_returns",
    "episode_weights",
    "evaluate",
    "evaluator",
    "find_roles",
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
    "optional_module",
    "plain_errors",
    "progress",
    "rank",
    "remove_build",
    "require_known_format",
    "share_cores",
    "trial",
    "update_build",
    "validated",
    "write_atomically",
]
