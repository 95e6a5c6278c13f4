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
    """The task's real simulator, with its true reward. `kwargs` go to `gymnasium.make`."""
    return gymnasium.make(simulator_spec(get_task(task).robot), **kwargs)


def episode_returns(act: Act, envs: Sequence[gymnasium.Env], seed: int) -> np.ndarray:
    """One episode in each env, with one call of `act` ([N, O] to [N, A]) a step for all.

    A policy with `reset` has it called. Row i stays episode i, also after it has ended.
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
