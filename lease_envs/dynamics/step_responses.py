"""The transition model's step response to each actuator, and the process model that fits it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lease_envs.data.transitions import Transitions
from lease_envs.dynamics.world_model import WorldModel

STARTS = 60
HORIZON = 60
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
    if world.residuals is not None:  # A slow plant drifts far without its disturbances.
        width = world.stepper.high - world.stepper.low
        bounds = {"low": world.stepper.low - 10 * width, "high": world.stepper.high + 10 * width}
        quiet = replace(quiet, stepper=replace(world.stepper, **bounds))

    def states(held: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng(0)
        found = [data.observations[rows]]
        for _ in range(steps):
            found.append(quiet.respond(found[-1], held, rng).observations)
        return np.stack(found, axis=1).reshape(count * (steps + 1), -1)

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
        for follower, channel in enumerate(data.channels.actions):
            step[follower] += dict(channel.terms).get(action, 0) * sizes[action]
        changes = world.stepper.memory.changes(without, states(held + step))
        size = None if data.discrete else float(sizes[action])
        responses.append(Response(action, size, changes.reshape(count, steps + 1, -1)))
    return responses


class ProcessModel(NamedTuple):
    """A first-order lag with a dead time, fitted to one step response. Times are in steps.

    Attributes:
        action: The action's column.
        reading: The reading's column.
        gain: The reading's final change for a unit of the action. It is huge if it integrates.
        time_constant: The time in which it makes 63% of that change.
        dead_time: The delay before it begins, beyond the one step that any action takes.
        strength: The largest change that a standard deviation of the action makes, in standard
            deviations of the reading.
        spread: The standard deviations of the gain and the two times, over the ensemble's members.
    """

    action: int
    reading: int
    gain: float
    time_constant: float
    dead_time: float
    strength: float
    spread: tuple[float, float, float]


def _first_order(response: np.ndarray) -> tuple[float, float, float]:
    """Return the gain, time constant and dead time that fit a response, up to its peak, best."""
    response = response[: max(int(abs(response).argmax()), 3) + 1]
    steps = np.arange(len(response))
    elapsed = np.maximum(steps - steps[:-1, None], 0)
    constants = np.geomspace(0.2, 20 * len(steps), 40)
    for _ in range(2):  # The second search is between the neighbours of the first one's result.
        shapes = 1 - np.exp(-elapsed / constants[:, None, None])
        gains = shapes @ response / (shapes**2).sum(axis=2)
        place, dead_time = np.unravel_index((gains * (shapes @ response)).argmax(), gains.shape)
        found = float(gains[place, dead_time]), float(constants[place]), float(dead_time)
        neighbours = constants.take([place - 1, place + 1], mode="clip")
        constants = np.geomspace(neighbours[0], neighbours[1], len(constants))
    return found


def process_models(world: WorldModel, data: Transitions) -> list[ProcessModel]:
    """Fit a process model for each continuous action that is free, and each measured reading."""
    channels = data.channels
    deviations = data.observation_moments[1]
    models = []
    for action, size, changes in step_responses(world, data, HORIZON + (channels.memory or 0)):
        if size is None or channels.actions[action].terms:
            continue
        by_member = np.median(np.split(changes / size, world.dynamics.size), axis=1)
        for place, reading in enumerate(channels.measured):
            responses = by_member[..., place]
            mean = responses.mean(axis=0)
            strength = abs(mean).max() * data.actions[:, action].std() / deviations[reading]
            gains, constants, dead_times = np.std([*map(_first_order, responses)], axis=0).tolist()
            spread = gains, constants, dead_times
            models.append(
                ProcessModel(action, reading, *_first_order(mean), float(strength), spread)
            )
    return models
