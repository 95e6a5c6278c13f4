"""Making the real simulators and running policies in them. Only recording and scoring do."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from lease_envs.data.observations import flatten
from lease_envs.data.transitions import Act
from lease_envs.tasks.table import Robot, get_task


def simulator_spec(robot: Robot) -> EnvSpec:
    return EnvSpec(
        id=f"lease-simulator/{robot.name}-v0",
        entry_point=robot.simulator,
        max_episode_steps=robot.max_episode_steps,
    )


def make_simulator(task: str, **kwargs: Any) -> gymnasium.Env:
    """Make a task's real simulator, with D4RL's physics and its true reward.

    Args:
        task: The task's name.
        **kwargs: Further arguments of `gymnasium.make`.

    Returns:
        The env.

    Raises:
        LeaseError: If there is no such task, or its simulator needs the `adroit` extra.

    Examples:
        >>> make_simulator("hopper-medium").observation_space.shape
        (11,)
    """
    return gymnasium.make(simulator_spec(get_task(task).robot), **kwargs)


def episode_returns(act: Act, envs: Sequence[gymnasium.Env], seed: int) -> np.ndarray:
    """Run one episode in each env, with one batched call of the policy at every step.

    Args:
        act: Maps observations [N, O] to actions [N, A]. Its `reset` is called if it has one. Row i
            stays episode i, also after that has ended.
        envs: The N envs.
        seed: Env i is reset with `seed + i`.

    Returns:
        [N]: each episode's return under the env's own reward.
    """
    getattr(act, "reset", lambda: None)()
    observations = np.stack([flatten(env.reset(seed=seed + i)[0]) for i, env in enumerate(envs)])
    returns = np.zeros(len(envs))
    running = list(range(len(envs)))
    while running:
        for i, action in zip(
            running.copy(), np.asarray(act(observations.copy()))[running], strict=True
        ):
            observation, reward, terminated, truncated, _ = envs[i].step(action)
            observations[i] = flatten(observation)
            returns[i] += float(reward)
            if terminated or truncated:
                running.remove(i)
    return returns


def with_noise(act: Act, scale: float, rng: np.random.Generator) -> Act:
    """Add Gaussian noise to actions that lie in [-1, 1]."""

    def noisy(observations: np.ndarray) -> np.ndarray:
        actions = act(observations)
        return np.clip(actions + rng.normal(0, scale, actions.shape), -1, 1).astype(np.float32)

    return noisy
