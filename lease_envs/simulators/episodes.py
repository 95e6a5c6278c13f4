"""Running a policy in real simulators."""

from collections.abc import Callable, Sequence

import gymnasium
import numpy as np

Act = Callable[[np.ndarray], np.ndarray]


def episode_returns(act: Act, envs: Sequence[gymnasium.Env], seed: int) -> np.ndarray:
    """One episode in each env, with one call of `act` ([N, O] to [N, A]) a step for all."""
    observations = np.stack([env.reset(seed=seed + i)[0] for i, env in enumerate(envs)])
    returns = np.zeros(len(envs))
    running = list(range(len(envs)))
    while running:
        for i, action in zip(running.copy(), act(observations[running]), strict=True):
            observations[i], reward, terminated, truncated, _ = envs[i].step(action)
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
