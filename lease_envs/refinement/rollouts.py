"""Line 6 of Algorithm 1: unlabelled pairs of segments, generated inside the transition model."""

import numpy as np

from lease_envs.data.transitions import Transitions
from lease_envs.envs.world import World
from lease_envs.errors import LeaseError
from lease_envs.preferences.pairs import TIE, SegmentPairs
from lease_envs.simulators.episodes import Act


def generate_pairs(
    world: World, data: Transitions, act: Act, count: int, horizon: int, rng: np.random.Generator
) -> SegmentPairs:
    """Roll out `count` pairs from random logged states; return those that ran their full length.

    A pair is dropped if either rollout terminates or leaves the model's bounds.
    """
    states = data.observations[rng.integers(len(data), size=2 * count)]
    sound = np.ones(2 * count, dtype=bool)
    steps = []
    for _ in range(horizon):
        actions = np.asarray(act(states.copy()), np.float32)
        if actions.shape != (expected := (len(states), data.actions.shape[1])):
            raise LeaseError(
                f"The policy returned shape {actions.shape} for a batch of observations. "
                f"It must return one action for each, shape {expected}."
            )
        steps.append(inputs := world.inputs(states, actions))
        successors = world.imagine(inputs, rng)
        states = world.bound(successors)
        sound &= np.isfinite(actions).all(axis=1) & (states == successors).all(axis=1)
        sound &= ~world.terminated(states)
    kept = sound.reshape(2, count).all(axis=0)
    first, second = np.stack(steps, axis=1).reshape(2, count, horizon, inputs.shape[1])[:, kept]
    return unlabelled(first, second)


def unlabelled(first: np.ndarray, second: np.ndarray) -> SegmentPairs:
    count, horizon = first.shape[:2]
    return SegmentPairs(first, second, np.full(count, horizon), np.full(count, TIE, np.float32))
