"""A learned reward on a real environment."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import flatdim
from gymnasium.utils import RecordConstructorArgs

from lease_envs.base.errors import LeaseError
from lease_envs.builds.pipeline import load_or_build
from lease_envs.data.transitions import flatten
from lease_envs.learning.rewards.reward import Reward


class LearnedReward(gymnasium.Wrapper, RecordConstructorArgs):
    """Replaces `env`'s reward with that of the build `name`.

    As in the dataset, a step's reward is a function of its action and the observation before it.
    The env's own reward moves to `info["original_reward"]`.
    """

    def __init__(self, env: gymnasium.Env, name: str) -> None:
        RecordConstructorArgs.__init__(self, name=name)
        super().__init__(env)
        build = load_or_build(name)
        found = [flatdim(env.observation_space), flatdim(env.action_space)]
        wanted = [flatdim(space) for space in build.spaces]
        if found != wanted:
            raise LeaseError(
                f"The env has {found[0]} observation and {found[1]} action values, but {name} was "
                f"built on {wanted[0]} and {wanted[1]}. Wrap the env that the data was logged in."
            )
        self._reward, self._actions = build.reward, build.spaces[1]

    def set_reward(self, reward: Reward) -> None:
        """Pay `reward`, such as a `Refiner`'s, from now on."""
        self._reward = reward

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._before = flatten(observation).copy()
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, original, terminated, truncated, info = self.env.step(action)
        action = np.clip(np.ravel(action), self._actions.low, self._actions.high)
        reward = float(self._reward(self._before, action))
        self._before = flatten(observation).copy()
        return observation, reward, terminated, truncated, {**info, "original_reward": original}
