"""A learned reward on a real environment."""

import warnings
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Discrete, flatdim
from gymnasium.utils import RecordConstructorArgs
from gymnasium.wrappers import FlattenObservation

from lease_envs.base.errors import LeaseError, LeaseWarning
from lease_envs.builds.making import load_or_build
from lease_envs.data.memory import Memory
from lease_envs.data.observations import flatten
from lease_envs.data.transitions import one_hot
from lease_envs.rewards.reward import Reward


def keyed_space(env: gymnasium.Env) -> Dict | None:
    """Return the Dict space that `env`'s observations were flattened from, if they were."""
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, FlattenObservation) and isinstance(env.env.observation_space, Dict):
            return env.env.observation_space
        env = env.env
    return None


def column_order(space: Dict) -> np.ndarray:
    """Return where Gymnasium's flattening, which keeps a Dict's order, puts our sorted columns."""

    def numbered(space: Any, start: int) -> Any:
        if not isinstance(space, Dict):
            return start + np.arange(flatdim(space))
        starts = start + np.cumsum([0, *map(flatdim, space.values())])
        return {
            key: numbered(part, at) for (key, part), at in zip(space.items(), starts, strict=False)
        }

    return flatten(numbered(space, 0)).astype(int)


def logged_order(env: gymnasium.Env, keyed: bool) -> np.ndarray | slice:
    """Return the index that puts `env`'s flattened observations in the order of logs that had
    keys."""
    if (space := keyed_space(env)) is None or flatdim(space) != flatdim(env.observation_space):
        return slice(None)
    order = column_order(space)
    if not keyed and (order != np.arange(len(order))).any():
        warnings.warn(
            f"The env flattens the keys {', '.join(space)} in that order, and the build records no "
            "keys, so they are taken as they come. If the logs held dicts, leave out "
            "FlattenObservation, or build again with --replace.",
            LeaseWarning,
            stacklevel=3,
        )
    return order if keyed else slice(None)


class LearnedReward(gymnasium.Wrapper, RecordConstructorArgs):
    """A wrapper that replaces a real env's reward with a build's learned one.

    As in the dataset, a step's reward is a function of its action and the observation before it.
    The env's own reward moves to `info["original_reward"]`.

    Args:
        env: The env that the build's logs came from.
        name: The build's name.

    Raises:
        LeaseError: If the env has other observations or actions than the logs.
    """

    def __init__(self, env: gymnasium.Env, name: str) -> None:
        RecordConstructorArgs.__init__(self, name=name)
        super().__init__(env)
        build = load_or_build(name)
        found = [flatdim(env.observation_space), flatdim(env.action_space)]
        wanted = [len(build.channels.readings), len(build.channels.actions)]
        if found != wanted:
            raise LeaseError(
                f"The env has {found[0]} observation and {found[1]} action values, but {name} was "
                f"built on {wanted[0]} and {wanted[1]}. Wrap the env that the data was logged in."
            )
        self._reward = build.reward
        self._actions = build.spaces[1]
        self._memory = Memory(build.channels)
        self._ends = build.world.ends
        keys = build.channels.keys
        space = (
            env.observation_space if isinstance(env.observation_space, Dict) else keyed_space(env)
        )
        if keys and space and {key.split("/")[0] for key in keys} != {*space}:
            raise LeaseError(
                f"The env's observations have the keys {', '.join(space)}, but {name} was built on "
                f"{', '.join(keys)}. Wrap the env that the data was logged in."
            )
        self.reading_order = logged_order(env, bool(keys))
        self.reward_spaces = env.observation_space, env.action_space

    def _readings(self, observation: Any) -> np.ndarray:
        return flatten(observation)[None, self.reading_order].copy()

    def set_reward(self, reward: Reward) -> None:
        """Use another reward from now on.

        Args:
            reward: The new reward, such as a `Refiner`'s.
        """
        self._reward = reward

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._before = self._memory.begin(self._readings(observation))
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, original, terminated, truncated, info = self.env.step(action)
        if isinstance(self._actions, Discrete):
            action = one_hot(action, int(self._actions.n)).ravel()
        else:
            action = np.clip(np.ravel(action), self._actions.low, self._actions.high)
        reward = float(self._reward(self._before[0], action))
        readings = self._readings(observation)
        if (
            terminated
            and self._ends.failure is not None
            and self._ends.failure(self._ends.features(readings))
        ):
            reward -= self._ends.failure_cost
        self._before = self._memory.advance(self._before, np.array([action], np.float32), readings)
        return observation, reward, terminated, truncated, {**info, "original_reward": original}
