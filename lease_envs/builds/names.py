"""Names of builds, and the folder, Gymnasium id and Minari id that each stands for."""

import contextlib
import json
import re
from pathlib import Path

import gymnasium
from gymnasium.envs.registration import EnvSpec

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import home
from lease_envs.tasks.table import TASKS

MANIFEST = "manifest.json"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,79}")
_VERSION_ENDING = re.compile(r"(^|-)v\d+$")


def is_valid_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not _VERSION_ENDING.search(name)


def build_folder(name: str) -> Path:
    if not is_valid_name(name):
        raise LeaseError(
            f"{name!r} cannot name a build: Gymnasium or Minari would misread it. Use up to 80 "
            "letters, digits, - and _, start with a letter or digit, and do not end in a "
            "version such as -v2."
        )
    return home() / "builds" / name


def build_names() -> list[str]:
    manifests = (home() / "builds").glob(f"*/{MANIFEST}")
    # A build that a killed replacement left under its set-aside name is still a build.
    names = {re.sub(r"^\.(.*)\.old$", r"\1", path.parent.name) for path in manifests}
    return sorted(filter(is_valid_name, names))


def env_id(name: str) -> str:
    return f"LEASE-{name}-v0"


def dataset_id(name: str) -> str:
    return f"lease/{name}-v0"


def name_of_env(env: str) -> str:
    """Return the name of the build behind an env id, with or without its module prefix and
    version."""
    match = re.fullmatch(r"(?:lease_envs:)?LEASE-(.+?)(?:-v0)?", env)
    if match is None:
        raise LeaseError(
            f"{env!r} is not a LEASE env id. Write LEASE-NAME; `lease list` shows the names."
        )
    return match[1]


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
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            limit = json.loads((build_folder(name) / MANIFEST).read_bytes())["max_episode_steps"]
        register(name, limit if type(limit) is int and limit > 0 else None)
