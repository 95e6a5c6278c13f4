from .base.console import plain_errors, progress, share_cores
from .base.devices import choose_device, hidden_type
from .base.errors import LeaseError, LeaseWarning, optional_module
from .base.files import locked, require_known_format, write_atomically
from .base.options import Count, Positive, Seed, Share, Weight, validated
from .builds.build import Build, load_build
from .builds.inputs import load_task_data
from .builds.making import build
from .builds.plant_test import plan_test
from .builds.refiner import Refiner
from .builds.store import remove_build
from .builds.training_set import TrainingSet, load_training_set
from .builds.updating import update_build
from .curation import rank
from .data.channels import Channels
from .data.loading import load_dataset
from .data.options import ReadOptions
from .data.transitions import Transitions
from .dynamics.changed_plants import ChangedPlants, PlantChanges
from .dynamics.step_responses import ProcessModel
from .dynamics.world_model import WorldModel
from .envs.learned_reward import LearnedReward
from .envs.model_env import ModelEnv
from .envs.scoring import make_scorer
from .envs.vector_env import ModelVectorEnv
from .evaluation.blind_check import Check
from .evaluation.estimates import Estimate, Estimates
from .evaluation.trials import Trial
from .evaluation.verdict import Decision, Verdict
from .feedback.loading import load_preferences
from .feedback.preferences import Preferences
from .identify.diagnosis import Problem, diagnose
from .identify.roles import find_roles
from .policies.chunking import Chunking
from .policies.episode_weighting import effective_episodes, episode_weights
from .policies.integral_action import IntegralAction
from .policies.policy import Policy
from .policies.remembering import Remembering
from .rewards.fitting import fit_reward
from .rewards.ranking.episodes import Ranking
from .rewards.reward import Reward
from .runs.advice import describe_gains
from .runs.evaluation import check, evaluate, evaluator, trial
from .runs.folder import RunFolder, doubts_of_result, load_policy
from .runs.shadow import Shadow, shadow
from .runs.stock_agents import to_policy
from .settings import PRESETS, Settings
from .tasks.simulation import episode_returns, make_simulator
from .tasks.table import TASKS, Task

__all__ = [
    "PRESETS",
    "TASKS",
    "Build",
    "ChangedPlants",
    "Channels",
    "Check",
    "Chunking",
    "Count",
    "Decision",
    "Estimate",
    "Estimates",
    "IntegralAction",
    "LearnedReward",
    "LeaseError",
    "LeaseWarning",
    "ModelEnv",
    "ModelVectorEnv",
    "PlantChanges",
    "Policy",
    "Positive",
    "Preferences",
    "Problem",
    "ProcessModel",
    "Ranking",
    "ReadOptions",
    "Refiner",
    "Remembering",
    "Reward",
    "RunFolder",
    "Seed",
    "Settings",
    "Shadow",
    "Share",
    "Task",
    "TrainingSet",
    "Transitions",
    "Trial",
    "Verdict",
    "Weight",
    "WorldModel",
    "build",
    "check",
    "choose_device",
    "describe_gains",
    "diagnose",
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
    "plan_test",
    "progress",
    "rank",
    "remove_build",
    "require_known_format",
    "shadow",
    "share_cores",
    "to_policy",
    "trial",
    "update_build",
    "validated",
    "write_atomically",
]
