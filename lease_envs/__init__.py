"""Offline RL from few preferences: a learned reward, a model env and a relabelled dataset.

Importing this package registers the `LEASE-...` env ids. It writes nothing and does not import
torch: each public name is loaded when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lease_envs import registration
from lease_envs.errors import LeaseError, LeaseWarning

if TYPE_CHECKING:
    from lease_envs.building.pipeline import build
    from lease_envs.data.loading import load_dataset
    from lease_envs.envs.learned_reward import LearnedReward
    from lease_envs.envs.model_env import ModelEnv
    from lease_envs.envs.vector_env import ModelVectorEnv
    from lease_envs.policy import load_policy
    from lease_envs.preferences.loading import load_preferences
    from lease_envs.refinement.refiner import Refiner
    from lease_envs.rewards.fitting import fit_reward
    from lease_envs.simulators import make_simulator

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
    "Refiner": "refinement.refiner",
    "build": "building.pipeline",
    "fit_reward": "rewards.fitting",
    "load_dataset": "data.loading",
    "load_policy": "policy",
    "load_preferences": "preferences.loading",
    "make_simulator": "simulators",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


registration.register_all()
