"""The transition model's step response to each actuator."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lease_envs.data.transitions import Transitions
from lease_envs.dynamics.world_model import WorldModel

STARTS = 60
STEP_SHARE = 0.1
"""The size of the step, as a share of the action's range. It is rounded to one digit."""


class Response(NamedTuple):
    action: int
    size: float | None
    """The size of the step. None for a discrete action, which is compared with the first one."""
    changes: np.ndarray
    """[starts, steps + 1, measured channels]: the readings with the step minus those without it."""


def step_responses(world: WorldModel, data: Transitions, steps: int) -> list[Response]:
    """Simulate the responses from logged states, without noise and with every action held
    constant."""
    count = STARTS // world.dynamics.size * world.dynamics.size or world.dynamics.size
    rows = np.resize(data.spread_rows(count), count)
    quiet = replace(world, noise=0.0, fixed_elites=True)

    def states(held: np.ndarray) -> np.ndarray:
        found = quiet.rollout(
            data.observations[rows], lambda _: held, steps, np.random.default_rng(0)
        )
        return found.observations.reshape(-1, found.observations.shape[-1])

    ranges = data.action_high - data.action_low
    sizes = np.array([f"{STEP_SHARE * width:.1g}" for width in ranges], np.float32)
    units = np.eye(len(sizes), dtype=np.float32)
    held = data.actions[rows].clip(data.action_low, data.action_high - sizes)
    if data.discrete:
        held = np.tile(units[0], (count, 1))
    without = states(held)
    responses = []
    for action in range(data.discrete, len(sizes)):
        step = units[action] - units[0] if data.discrete else units[action] * sizes
        changes = world.stepper.memory.changes(without, states(held + step))
        size = None if data.discrete else float(sizes[action])
        responses.append(Response(action, size, changes.reshape(count, steps + 1, -1)))
    return responses
