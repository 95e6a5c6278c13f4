"""Each kind of policy, as a function of a build's observations: as it was trained, or refused."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from lease_envs.base.errors import LeaseError
from lease_envs.base.text import listing
from lease_envs.builds.build import Build
from lease_envs.data.channels import are_unnamed
from lease_envs.data.transitions import Act
from lease_envs.learning.policies.policy import Policy, load_policy

_HARMLESS = {
    "Autoreset",
    "ClipAction",
    "ClipReward",
    "DummyVecEnv",
    "FlattenObservation",
    "LearnedReward",
    "Monitor",
    "NormalizeReward",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "TimeLimit",
    "TransformReward",
    "VecCheckNan",
    "VecMonitor",
    "VecNormalize",
}
"""Wrappers that leave observations and actions as they are, or that are followed here."""
_AS_FUNCTION = "Pass a function from readings to actions that does what its wrappers did."


@dataclass(frozen=True)
class Contestant:
    act: Act
    reset: Callable[[], object] = lambda: None

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        return self.act(observations)


def as_contestant(name: str, policy: Any, build: Build) -> Contestant:
    policy = load_policy(policy) if isinstance(policy, str | PathLike) else policy
    try:
        if isinstance(policy, Policy):
            return _stored(policy, build)
        if (
            hasattr(policy, "predict")
            and "deterministic" in inspect.signature(policy.predict).parameters
        ):
            return _stable_baselines(policy, build)
    except LeaseError as error:
        raise LeaseError(f"The policy {name!r} cannot be judged on {build.name}. {error}") from None
    function = getattr(policy, "predict", policy)
    if not callable(function):
        raise LeaseError(
            f"The policy {name!r} is a {type(policy).__name__}. Pass a function from "
            "observations to actions, a run's folder, or a stable-baselines3 or d3rlpy model."
        )
    return Contestant(_on_readings(function, build), getattr(policy, "reset", lambda: None))


def _on_readings(function: Act, build: Build) -> Act:
    """A function that cannot take the readings alone gets the env's observations."""
    widths = [len(build.channels.readings), build.world.stepper.memory.width]

    def act(observations: np.ndarray) -> np.ndarray:
        while len({*widths}) > 1:
            try:
                actions = function(observations[:, : widths[0]])
            except Exception:  # The user's policy can raise anything.
                del widths[0]
            else:
                del widths[1]
                return actions
        return function(observations[:, : widths[0]])

    return act


def _places(wanted: Sequence[str], given: Sequence[str], what: str) -> list[int]:
    """Where each of `wanted` stands in `given`: by name, or in order where either has none."""
    if are_unnamed(wanted) or are_unnamed(given):
        if len(wanted) != len(given):
            raise LeaseError(
                f"They differ in their {what}: {len(wanted)} values against {len(given)}."
            )
        return [*range(len(given))]
    if missing := [name for name in wanted if name not in given]:
        raise LeaseError(
            f"Only one of them has the {what} {listing(missing, 10)}; the other has "
            f"{listing(given, 10)}. Judge it on a build whose channels have the same names."
        )
    return [*map(given.index, wanted)]


def _stored(policy: Policy, build: Build) -> Contestant:
    own = build.channels
    if policy.channels.discrete != own.discrete:
        raise LeaseError("Only one of them has discrete actions.")
    readings = _places(policy.observation_names, own.reading_names, "observations")
    actions = _places(own.action_names, policy.action_names, "actions")
    choices = np.array(_places(policy.action_names, own.action_names, "actions"))
    in_order = readings + actions == [*range(len(readings)), *range(len(actions))]
    if in_order and not policy.chunking and policy.channels.behaviour() == own.behaviour():
        return Contestant(policy.act)  # It takes the env's past as its own.

    def act(observations: np.ndarray) -> np.ndarray:
        chosen = policy(observations[:, readings])
        return choices[chosen] if own.discrete else chosen[:, actions]

    return Contestant(act, policy.reset)


def _wrappers(envs: Any) -> list[str]:
    names = []
    while hasattr(envs, "venv"):
        names.append(type(envs).__name__)
        envs = envs.venv
    # Gymnasium prints an env as <Outer<Inner<Env instance>>>.
    return (
        names + re.findall(r"<(\w+)(?=<| instance)", envs.env_method("__str__", indices=0)[0])[:-1]
    )


def _check_wrappers(model: Any, build: Build) -> None:
    envs = model.get_env()
    if envs is not None and (
        unknown := [name for name in _wrappers(envs) if name not in _HARMLESS]
    ):
        raise LeaseError(f"It was trained under {unknown[0]}. {_AS_FUNCTION}")
    was_normalised = getattr(model, "_last_original_obs", None) is not None
    if was_normalised and model.get_vec_normalize_env() is None:
        raise LeaseError("It was trained under VecNormalize. Load it with env= that VecNormalize.")
    if envs is None and model.observation_space != build.spaces[0]:
        raise LeaseError(
            "It was loaded without its env, and its observations are not this build's. Load it "
            f"with env= the one that it was trained in. Or: {_AS_FUNCTION}"
        )


def _guide(model: Any, build: Build) -> Policy | None:
    """The guided env marks its action space, and a saved model keeps that."""
    envs = model.get_env()
    if envs is not None and envs.has_attr("guide") and (guide := envs.get_attr("guide", 0)[0]):
        return guide
    if (mark := getattr(model.action_space, "corrects", None)) is None:
        if envs is None and model.action_space != build.spaces[1]:
            raise LeaseError("Its actions are not this build's. Load it with env= its own env.")
        return None
    if mark["build"] != build.fingerprint:
        raise LeaseError("It corrects another build's guide. Load it with env= its own env.")
    return build.guidance.reaching(mark["reach"])


def _stable_baselines(model: Any, build: Build) -> Contestant:
    _check_wrappers(model, build)
    guide = _guide(model, build)
    scaler = model.get_vec_normalize_env()
    widths = len(build.channels.readings), build.world.stepper.memory.width
    space = model.observation_space
    if not isinstance(space, Box) or space.shape not in [(width,) for width in widths]:
        raise LeaseError(f"It takes {space}, and the build has {widths[1]} values. {_AS_FUNCTION}")
    envs = model.get_env()
    order = (
        envs.get_attr("paid_order", 0)[0] if envs and envs.has_attr("paid_order") else slice(None)
    )
    recurrent: dict[str, Any] = {}

    def act(observations: np.ndarray) -> np.ndarray:
        seen = np.empty((len(observations), *space.shape), np.float32)
        seen[:, order] = observations[:, : seen.shape[1]]
        seen = scaler.normalize_obs(seen) if scaler else seen
        outputs, recurrent["state"] = model.predict(seen, deterministic=True, **recurrent)
        return guide(observations, outputs) if guide else outputs

    return Contestant(act, recurrent.clear)
