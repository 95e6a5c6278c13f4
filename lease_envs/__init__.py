"""Offline RL from few preferences: a learned reward, a model env and a relabelled dataset.

Importing this package registers the `LEASE-...` env ids. It writes nothing and does not import
torch: each public name is loaded when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lease_envs.base.errors import LeaseError, LeaseWarning
from lease_envs.builds import names

if TYPE_CHECKING:
    from lease_envs.builds.pipeline import build
    from lease_envs.builds.refiner import Refiner
    from lease_envs.data.loading import load_dataset
    from lease_envs.envs.learned_reward import LearnedReward
    from lease_envs.envs.model_env import ModelEnv
    from lease_envs.envs.vector_env import ModelVectorEnv
    from lease_envs.feedback.loading import load_preferences
    from lease_envs.learning.policy import load_policy
    from lease_envs.learning.rewards.fitting import fit_reward
    from lease_envs.tasks.simulation import make_simulator

__all__ = [
    "LearnedReward",
    "LeaseError",
    "LeaseWarning",
    "ModelEnv",
    "ModelVectorEnv",
    "Refiner",
    "build",
    "fit_reward",
    "load_dataset",
    "load_policy",
    "load_preferences",
    "make_simulator",
]

_MODULES = {
    "LearnedReward": "envs.learned_reward",
    "ModelEnv": "envs.model_env",
    "ModelVectorEnv": "envs.vector_env",
    "Refiner": "builds.refiner",
    "build": "builds.pipeline",
    "fit_reward": "learning.rewards.fitting",
    "load_dataset": "data.loading",
    "load_policy": "learning.policy",
    "load_preferences": "feedback.loading",
    "make_simulator": "tasks.simulation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


names.register_all()
