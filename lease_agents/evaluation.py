"""Scoring a policy in the real simulator, where there is one."""

import warnings
from dataclasses import dataclass

import gymnasium
import numpy as np
from gymnasium.wrappers import TimeLimit

from lease_envs import LeaseError, LeaseWarning, Policy, TrainingSet, episode_returns

_CANNOT_MAKE = (LeaseError, gymnasium.error.Error, ImportError, AttributeError, TypeError)


@dataclass(frozen=True)
class Evaluator:
    envs: list[gymnasium.Env]
    references: tuple[float, float] | None
    """The returns that score 0 and 100."""

    def __call__(self, policy: Policy, seed: int) -> dict[str, float]:
        """The mean true `return`, and its normalised `score` if there are references."""
        mean = float(episode_returns(policy, self.envs, seed).mean())
        if self.references is None:
            return {"return": mean}
        low, high = self.references
        return {"return": mean, "score": 100 * (mean - low) / (high - low)}


def make_evaluator(
    training_set: TrainingSet, eval_env_id: str | None, episodes: int
) -> Evaluator | None:
    """In `eval_env_id`, or else the dataset's simulator. A learned env is never one."""
    dataset, metadata = training_set.dataset, training_set.dataset.storage.metadata
    has_simulator = "eval_env_spec" in metadata or (
        "env_spec" in metadata and not training_set.provenance
    )
    if episodes == 0 or not (eval_env_id or has_simulator):
        return None

    def make() -> gymnasium.Env:
        env = gymnasium.make(eval_env_id) if eval_env_id else dataset.recover_environment(True)
        if env.spec is None or env.spec.max_episode_steps is None:
            env = TimeLimit(env, max(len(episode) for episode in dataset))
        return env

    try:
        envs = [make() for _ in range(episodes)]
    except _CANNOT_MAKE as error:
        if eval_env_id:
            raise LeaseError(f"Cannot make --eval-env-id {eval_env_id}: {error}") from error
        warnings.warn(f"Training without evaluation. {error}", LeaseWarning, stacklevel=2)
        return None
    for kind in ("observation_space", "action_space"):
        found, wanted = (gymnasium.spaces.flatdim(getattr(x, kind)) for x in (envs[0], dataset))
        if found != wanted:
            raise LeaseError(
                f"The simulator's {kind} holds {found} values and the data's {wanted}. Name the "
                "right one with --eval-env-id, or pass --eval-episodes 0."
            )
    low, high = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    known = low is not None and high is not None and np.isfinite([low, high]).all() and low != high
    return Evaluator(envs, (low, high) if known and not eval_env_id else None)
