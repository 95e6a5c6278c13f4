"""Gymnasium-Robotics' Adroit hands under D4RL's rules."""

import contextlib
import io
from typing import Any

import numpy as np

from lease_envs.base.errors import missing_extra
from lease_envs.tasks.table import pen_dropped

try:
    # Its import prints a notice about the reward sign that this module restores.
    with contextlib.redirect_stderr(io.StringIO()):
        from gymnasium_robotics.envs.adroit_hand.adroit_door import AdroitHandDoorEnv
        from gymnasium_robotics.envs.adroit_hand.adroit_hammer import AdroitHandHammerEnv
        from gymnasium_robotics.envs.adroit_hand.adroit_pen import AdroitHandPenEnv
except ImportError as error:
    raise missing_extra("adroit", error) from error

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]

# D4RL subtracts 0.1 x the distance from palm to handle; the v1 classes of the releases that the
# adroit extra allows add it.
REACH_CORRECTION = -0.2


class Pen(AdroitHandPenEnv):
    def step(self, a: np.ndarray) -> Step:
        observation, reward, _, truncated, info = super().step(a)
        return observation, reward, bool(pen_dropped(observation[None])[0]), truncated, info


class Door(AdroitHandDoorEnv):
    def step(self, a: np.ndarray) -> Step:
        observation, reward, terminated, truncated, info = super().step(a)
        reward += REACH_CORRECTION * np.linalg.norm(observation[35:38])
        return observation, reward, terminated, truncated, info


class Hammer(AdroitHandHammerEnv):
    def step(self, a: np.ndarray) -> Step:
        observation, reward, terminated, truncated, info = super().step(a)
        reward += REACH_CORRECTION * np.linalg.norm(observation[33:36] - observation[36:39])
        return observation, reward, terminated, truncated, info
