"""Gymnasium ids for the tasks and for the user's builds."""

import contextlib
import json

import gymnasium
from gymnasium.envs.registration import EnvSpec

from lease_envs.store.folders import MANIFEST, build_folder, build_names, env_id
from lease_envs.tasks import TASKS


def model_spec(name: str, max_episode_steps: int | None, **kwargs: str) -> EnvSpec:
    return EnvSpec(
        id=env_id(name),
        entry_point="lease_envs:ModelEnv",
        vector_entry_point="lease_envs:ModelVectorEnv",
        max_episode_steps=max_episode_steps,
        kwargs={"name": name, **kwargs},
    )


def register(name: str, max_episode_steps: int | None) -> None:
    gymnasium.registry[env_id(name)] = model_spec(name, max_episode_steps)


def unregister(name: str) -> None:
    if name not in TASKS:
        gymnasium.registry.pop(env_id(name), None)


def register_all() -> None:
    for name, task in TASKS.items():
        register(name, task.robot.max_episode_steps)
    for name in build_names():
        limit = None
        # A damaged build must not break the import; making its env explains the damage.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            limit = json.loads((build_folder(name) / MANIFEST).read_bytes())["max_episode_steps"]
        register(name, limit)
