"""The real simulators, restored to how D4RL had them. Only recording and evaluation use them."""

from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from lease_envs.tasks import Robot, get_task


def simulator_spec(robot: Robot) -> EnvSpec:
    return EnvSpec(
        id=f"lease-simulator/{robot.name}-v0",
        entry_point=robot.simulator,
        max_episode_steps=robot.max_episode_steps,
    )


def make_simulator(task: str, **kwargs: Any) -> gymnasium.Env:
    """The task's real simulator, with its true reward. `kwargs` go to `gymnasium.make`."""
    return gymnasium.make(simulator_spec(get_task(task).robot), **kwargs)
