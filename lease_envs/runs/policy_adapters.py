"""Each kind of policy as a function of a build's observations, run as it was trained or refused."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from lease_envs.base.errors import LeaseError
from lease_envs.base.text import listing
from lease_envs.builds.build import Build
from lease_envs.data.channels import are_unnamed
from lease_envs.data.transitions import Act
from lease_envs.policies.guide import GUIDED_SCALE
from lease_envs.policies.networks import outputs
from lease_envs.policies.policy import Policy, read_policy

_SUPPORTED_WRAPPERS = {
    "Autoreset",
    "ClipAction",
    "ClipReward",
    "FlattenObservation",
    "LearnedReward",
    "Monitor",
    "NormalizeReward",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RescaleAction",
    "TimeLimit",
    "TransformReward",
    "VecCheckNan",
    "VecMonitor",
    "VecNormalize",
}
"""Wrappers that leave observations and actions unchanged, or whose effect is reproduced here."""
_AS_FUNCTION = "Pass a function from readings to actions that does what its wrappers did."


@dataclass(frozen=True)
class AdaptedPolicy:
    """Maps the env's observations [N, O] to actions. `reset` clears any state."""

    act: Act
    reset: Callable[[], object] = lambda: None

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        return self.act(observations)


def adapt_policy(name: str, policy: Any, build: Build) -> AdaptedPolicy:
    """Accept anything that `evaluate` does. `name` is used in error messages."""
    policy = read_policy(policy) if isinstance(policy, str | PathLike) else policy
    try:
        if isinstance(policy, Policy):
            return _from_stored(policy, build)
        if (
            hasattr(policy, "predict")
            and "deterministic" in inspect.signature(policy.predict).parameters
        ):
            return _from_stable_baselines(policy, build)
    except LeaseError as error:
        raise LeaseError(f"The policy {name!r} cannot be judged on {build.name}. {error}") from None
    function = getattr(policy, "predict", policy)
    if not callable(function):
        raise LeaseError(
            f"The policy {name!r} is a {type(policy).__name__}. Pass a function from "
            "readings to actions, a run's folder, or a stable-baselines3 or d3rlpy model."
        )
    # A d3rlpy model states the width that it was trained on. A function gets the readings alone.
    width = (getattr(policy, "observation_shape", None) or [len(build.channels.readings)])[0]
    reset = getattr(policy, "reset", lambda: None)
    return AdaptedPolicy(lambda observations: function(observations[:, :width]), reset)


def columns_by_name(wanted: Sequence[str], given: Sequence[str], what: str) -> list[int]:
    """Find each of `wanted` in `given`. If either side has no names, they match by position."""
    if are_unnamed(wanted) or are_unnamed(given):
        if len(wanted) != len(given):
            raise LeaseError(
                f"The policy and the build differ in their {what}: {len(wanted)} values against "
                f"{len(given)}."
            )
        return [*range(len(given))]
    if missing := [name for name in wanted if name not in given]:
        raise LeaseError(
            f"Of the policy and the build, only one has the {what} {listing(missing, 10)}; the "
            f"other has {listing(given, 10)}. Judge it on a build with the same channel names."
        )
    return [*map(given.index, wanted)]


def _from_stored(policy: Policy, build: Build) -> AdaptedPolicy:
    own = build.channels
    if policy.channels.discrete != own.discrete:
        raise LeaseError("Of the policy and the build, only one has discrete actions.")
    readings = columns_by_name(policy.observation_names, own.reading_names, "observations")
    actions = columns_by_name(own.action_names, policy.action_names, "actions")
    choices = np.array(columns_by_name(policy.action_names, own.action_names, "actions"))
    in_order = readings + actions == [*range(len(readings)), *range(len(actions))]
    is_stateless = not (policy.chunking or policy.integral_action)
    if in_order and is_stateless and policy.channels.behaviour() == own.behaviour():
        return AdaptedPolicy(policy.act)  # The env's observations hold the history that it needs.

    def act(observations: np.ndarray) -> np.ndarray:
        chosen = policy(observations[:, readings])
        return choices[chosen] if own.discrete else chosen[:, actions]

    return AdaptedPolicy(act, policy.reset)


class _MatchesUnsupported(type):
    def __instancecheck__(cls, env: object) -> bool:
        return isinstance(env, gymnasium.Wrapper) and type(env).__name__ not in _SUPPORTED_WRAPPERS


class _UnsupportedWrapper(metaclass=_MatchesUnsupported):
    """Every unsupported wrapper is an instance of this, so `VecEnv.env_is_wrapped` finds it.

    That works across processes too, where fetching the wrappers themselves could fail to pickle.
    """


def _require_supported_wrappers(envs: Any) -> None:
    while hasattr(envs, "venv"):
        if type(envs).__name__ not in _SUPPORTED_WRAPPERS:
            raise LeaseError(f"It was trained under {type(envs).__name__}. {_AS_FUNCTION}")
        envs = envs.venv
    if envs.env_is_wrapped(_UnsupportedWrapper, 0)[0]:
        raise LeaseError(
            "It was trained under a wrapper that may change observations or actions, in the env "
            f"{envs.env_method('__str__', indices=0)[0]}. {_AS_FUNCTION}"
        )


def is_standardised(model: Any) -> bool:
    """Return whether a model was trained on the guided env's standardised observations."""
    return hasattr(getattr(model, "observation_space", None), "standardised")


def _holds_guides_action(seen: np.ndarray, guide: Policy) -> bool:
    """Return whether these are `guided_observations`, which any further scaling would break."""
    inputs, rest = np.split(seen / GUIDED_SCALE, [len(guide.observation_mean)], axis=1)
    actions = np.tanh(outputs(guide.layers, guide.activation, inputs))
    return np.allclose(rest[:, : actions.shape[1]], actions, atol=1e-3)


def _was_normalised(model: Any, build: Build) -> bool:
    """Tell from the last observations that a model keeps whether it was trained on scaled ones.

    An off-policy agent keeps an original observation even where nothing scaled it. So its last
    input must also be nearer to the standardised original than to the original itself.
    """
    original = getattr(model, "_last_original_obs", None)
    if original is None or not hasattr(model, "replay_buffer"):
        return original is not None
    mean, std = (moment[: np.shape(original)[-1]] for moment in build.states.observation_moments)
    if (last := model._last_obs) is not None and is_standardised(model):
        return not _holds_guides_action(last, build.guide)
    if last is None or np.shape(last)[-1:] != mean.shape:
        return False
    return bool(abs(last - (original - mean) / std).sum() < abs((last - original) / std).sum())


def _require_known_inputs(model: Any, build: Build) -> None:
    envs = model.get_env()
    if envs is not None:
        _require_supported_wrappers(envs)
    if _was_normalised(model, build) and model.get_vec_normalize_env() is None:
        raise LeaseError(
            "It was trained under VecNormalize. Pass that VecNormalize as env= when you load it."
        )
    if envs is None and not is_standardised(model) and model.observation_space != build.spaces[0]:
        raise LeaseError(
            "It was loaded without its env, and its observations are not this build's. Pass its "
            f"training env as env= when you load it. Or: {_AS_FUNCTION}"
        )


def guide_of(model: Any, build: Build) -> Policy | None:
    """Find the guide that the model's outputs correct, if it was trained in the guided env.

    That env marks its action space, and a saved model keeps the mark.
    """
    envs = model.get_env()
    if envs is not None and envs.has_attr("guide") and (guide := envs.get_attr("guide", 0)[0]):
        return guide
    remedy = "Pass its training env as env= when you load it."
    if (mark := getattr(model.action_space, "corrects", None)) is None:
        if is_standardised(model) or (envs is None and model.action_space != build.spaces[1]):
            raise LeaseError(f"Its actions are not this build's. {remedy}")
        return None
    if mark["build"] != build.fingerprint:
        raise LeaseError(f"It corrects another build's guide. {remedy}")
    return build.guidance.reaching(mark["reach"])


def _from_stable_baselines(model: Any, build: Build) -> AdaptedPolicy:
    guide = guide_of(model, build)
    _require_known_inputs(model, build)
    scaler = model.get_vec_normalize_env()
    observe = guide.guided_observations if guide and is_standardised(model) else np.asarray
    widths = len(build.channels.readings), observe(build.start_states[:1]).shape[1]
    space = model.observation_space
    if not isinstance(space, Box) or space.shape not in [(width,) for width in widths]:
        raise LeaseError(f"It takes {space}, and the build has {widths[1]} values. {_AS_FUNCTION}")
    envs = model.get_env()
    order = (
        envs.get_attr("reading_order", 0)[0]
        if envs and envs.has_attr("reading_order")
        else slice(None)
    )
    is_rescaled = envs is not None and envs.env_is_wrapped(gymnasium.wrappers.RescaleAction, 0)[0]
    low, high = (-1, 1) if guide else (build.world.action_low, build.world.action_high)
    recurrent: dict[str, Any] = {}

    def act(observations: np.ndarray) -> np.ndarray:
        seen = np.empty((len(observations), *space.shape), np.float32)
        seen[:, order] = observe(observations)[:, : seen.shape[1]]
        seen = scaler.normalize_obs(seen) if scaler else seen
        chosen, recurrent["state"] = model.predict(seen, deterministic=True, **recurrent)
        if is_rescaled:
            own = model.action_space
            chosen = low + (chosen - own.low) / (own.high - own.low) * (high - low)
        return guide(observations, chosen) if guide else chosen

    return AdaptedPolicy(act, recurrent.clear)
