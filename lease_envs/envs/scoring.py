"""Scoring a policy in a real simulator. A learned env never counts as one."""

import re
from dataclasses import dataclass, replace

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Discrete, flatdim
from gymnasium.wrappers import TimeLimit

from lease_envs.base.errors import LeaseError, warn
from lease_envs.builds.training_set import TrainingSet
from lease_envs.data.transitions import Act
from lease_envs.envs.learned_reward import LearnedReward, logged_order
from lease_envs.envs.model_env import ModelEnv
from lease_envs.tasks.simulation import episode_returns
from lease_envs.tasks.table import TASKS

_LEFT_OUT = (":Monitor", ":LearnedReward", ":RecordVideo", ":HumanRendering")
"""Wrappers that only watch, or that would hide the true reward."""

_WRAPPERS = (
    "ClipAction",
    "DtypeObservation",
    "FilterObservation",
    "FlattenObservation",
    "FrameStackObservation",
    "RecordEpisodeStatistics",
    "RescaleAction",
    "RescaleObservation",
    "TimeAwareObservation",
    "TimeLimit",
)
"""Gymnasium's own, whose arguments are plain values."""


@dataclass(frozen=True)
class Scorer:
    envs: list[gymnasium.Env]
    order: np.ndarray | slice
    references: tuple[float, float] | None
    """The returns that score 0 and 100."""

    def __call__(self, policy: Act, seed: int) -> dict[str, float]:
        """Return the mean true `return`, and its normalised `score` if there are reference
        returns."""
        getattr(policy, "reset", lambda: None)()
        mean = float(episode_returns(lambda x: policy(x[:, self.order]), self.envs, seed).mean())
        if self.references is None:
            return {"return": mean}
        low, high = self.references
        return {"return": mean, "score": 100 * (mean - low) / (high - low)}


def _stored_spec(training_set: TrainingSet) -> EnvSpec | None:
    metadata = training_set.dataset.storage.metadata
    for key in ("eval_env_spec", "env_spec"):
        spec = EnvSpec.from_json(metadata[key]) if metadata.get(key) else None
        if spec and not str(spec.entry_point).endswith(":ModelEnv"):
            kept = (w for w in spec.additional_wrappers if not w.entry_point.endswith(_LEFT_OUT))
            spec = replace(spec, additional_wrappers=tuple(kept))
            if (problem := _unknown_code(spec)) is None:
                return spec
            warn(
                f"Training without evaluation: the dataset names {problem}. To score in its "
                f"simulator, pass --eval-env-id, as in MODULE:{spec.id}."
            )
            return None
    return None


def _unknown_code(spec: EnvSpec) -> str | None:
    """Describe any code that making `spec` would run, beyond registered envs and Gymnasium's
    wrappers."""
    ours = {task.robot.simulator for task in TASKS.values()}
    known = [s for s in gymnasium.registry.values() if s.entry_point == spec.entry_point]
    if spec.entry_point not in ours and not known:
        return f"{spec.entry_point}, which is no registered env"
    for wrapper in spec.additional_wrappers:
        module, _, name = wrapper.entry_point.partition(":")
        if name not in _WRAPPERS or module != getattr(gymnasium.wrappers, name).__module__:
            return f"the wrapper {wrapper.entry_point}"
    for key, value in spec.kwargs.items():
        if (
            isinstance(value, str)
            and not re.fullmatch(r"[\w-]*", value)
            and all(s.kwargs.get(key) != value for s in known)
        ):
            return f"{key}={value!r} for its env, which could be a file or code"
    return None


def _is_learned(env: gymnasium.Env) -> bool:
    if isinstance(env, ModelEnv | LearnedReward):
        return True
    return isinstance(env, gymnasium.Wrapper) and _is_learned(env.env)


def make_scorer(training_set: TrainingSet, env_id: str | None, episodes: int) -> Scorer | None:
    """Prepare to score policies in a real simulator.

    A simulator that a dataset names is made only if it is already registered, so a dataset cannot
    run code of its own.

    Args:
        training_set: The data that the policies were trained on.
        env_id: The Gymnasium env to score in. By default the dataset's simulator.
        episodes: How many episodes a score is the mean of.

    Returns:
        A function from a policy and a seed to its `return` and any normalised `score`. None if
        there is no simulator, or `episodes` is 0.

    Raises:
        LeaseError: If the env is a learned one, cannot be made, or has other spaces than the data.
    """
    data = training_set.data
    if episodes == 0 or (named := env_id or _stored_spec(training_set)) is None:
        return None
    learned = LeaseError(
        f"{env_id or 'The dataset'} names a learned env, whose return is only an estimate. Pass "
        "--eval-env-id a real simulator, or leave it out: the run then prints an estimate."
    )
    if env_id and env_id.removeprefix("lease_envs:").startswith("LEASE-"):
        raise learned  # Making it could start a build.
    try:
        envs = [gymnasium.make(named) for _ in range(episodes)]
    except Exception as error:  # An env's code can raise anything.
        if env_id:
            raise LeaseError(f"Cannot make --eval-env-id {env_id}: {error}") from error
        warn(f"Training without evaluation. {error}")
        return None
    if _is_learned(first := envs[0]):
        raise learned
    found = [flatdim(first.observation_space), flatdim(first.action_space)]
    wanted = [len(data.channels.readings), data.actions.shape[1]]
    if found != wanted or isinstance(first.action_space, Discrete) != data.discrete:
        raise LeaseError(
            f"The simulator's observation holds {found[0]} values and its actions are "
            f"{first.action_space}, but the data has {wanted[0]} and {wanted[1]}. Name the right "
            "one with --eval-env-id, or pass --eval-episodes 0."
        )
    if first.spec is None or first.spec.max_episode_steps is None:
        envs = [TimeLimit(env, int(data.episode_lengths.max())) for env in envs]
    metadata = training_set.dataset.storage.metadata
    low, high = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    known = low is not None and high is not None and np.isfinite([low, high]).all() and low != high
    order = logged_order(first, bool(data.channels.keys))
    return Scorer(envs, order, (low, high) if known and not env_id else None)
