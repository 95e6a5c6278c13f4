"""One step of a controller with its state, so that it can be given the plant's readings alone.

The library and the ONNX file run the same step.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lease_envs.base.arrays import Array, namespace
from lease_envs.base.errors import LeaseError
from lease_envs.base.text import listing
from lease_envs.data.channels import Channels
from lease_envs.data.features import Features
from lease_envs.data.limits import allowed_actions
from lease_envs.data.memory import Memory
from lease_envs.data.observations import as_rows
from lease_envs.data.transitions import Act
from lease_envs.policies.chunking import Chunking
from lease_envs.policies.integral_action import IntegralAction
from lease_envs.policies.monitor import Monitor

LARGEST_READING = 1e18
"""A larger reading counts as missing, as NaN does."""


def within_limits(memory: Memory, observations: Array, actions: Array) -> Array:
    bounded = actions.clip(memory.channels.action_low, memory.channels.action_high)
    return allowed_actions(memory, observations, bounded)


def _everywhere(conditions: Array) -> Array:
    """Return [N, 1]: whether each row of `conditions` is all true."""
    xp = namespace(conditions)
    return xp.expand_dims(xp.min(xp.where(conditions, 1.0, 0.0), axis=1), 1) > 0.5


class Stepped(NamedTuple):
    actions: Array
    state: Array
    health: Array
    """[N]: 0 while a missing reading is in the memory, and otherwise the monitor's score."""


@dataclass(frozen=True)
class Controller:
    """A function of the env's observations, with all that it keeps from one step to the next.

    Its state is zeros at first. It then holds a flag, the last observation, the last action, the
    queue of `chunking` or `integral_action`, and the statistics of `monitor`. The flag is 1, plus
    the number of steps for which a missing reading will stay in the memory.
    """

    memory: Memory
    chunking: Chunking | None = None
    integral_action: IntegralAction | None = None
    monitor: Monitor | None = None

    @property
    def _first_queued(self) -> int:
        return 1 + self.memory.width + len(self.memory.channels.actions)

    @property
    def _first_statistic(self) -> int:
        queued = self.chunking or self.integral_action
        return self._first_queued + (queued.queue_size if queued else 0)

    @property
    def state_size(self) -> int:
        """The width of the state. A controller without a memory has none."""
        statistics = len(self.monitor.limits) if self.monitor else 0
        return self._first_statistic + statistics if self.memory.steps else 0

    def with_queue(self, state: np.ndarray, queue: np.ndarray) -> np.ndarray:
        return np.hstack([state[:, : self._first_queued], queue, state[:, self._first_statistic :]])

    def decide(
        self, act: Act, observations: Array, applied: Array, state: Array
    ) -> tuple[Array, Array]:
        """Return the actions and the next queue. `applied` [N, A] is NaN where it is not known."""
        xp = namespace(observations)
        memory = self.memory
        queue = state[:, self._first_queued : self._first_statistic]
        if memory.channels.discrete:
            return act(observations), queue
        placed = observations
        if memory.steps:
            is_given = _everywhere(abs(applied) < LARGEST_READING)
            placed = xp.where(is_given, memory.with_last_actions(observations, applied), placed)
        limit = partial(within_limits, memory, placed)
        if (integral := self.integral_action) is not None:
            observations = observations.clip(*integral.bounds)
            features = Features.for_policy(memory.channels)(observations)
            last = memory.last_actions(placed)
            outputs = act(observations)
            return integral.follow(outputs, queue, features, last, memory.has_begun(placed), limit)
        actions = act(observations)
        if self.chunking is not None:
            actions, queue = self.chunking.follow(actions, queue)
        return limit(actions), queue

    def step(self, act: Act, given: Array, applied: Array, state: Array, usual: Array) -> Stepped:
        """Act on readings [N, O], and remember them.

        While a reading is missing, its last value stands in for it and the actuators hold. At an
        episode's first step the `usual` readings [O] stand in.
        """
        xp = namespace(given)
        memory = self.memory
        flag = state[:, :1]
        has_begun = flag > 0
        before = state[:, 1 : 1 + memory.width]
        is_given = abs(applied) < LARGEST_READING
        last = xp.where(is_given, applied, state[:, 1 + memory.width : self._first_queued])
        is_sound = abs(given) < LARGEST_READING
        substitutes = xp.where(has_begun, before[:, : memory.first_difference], usual)
        readings = xp.where(is_sound, given, substitutes)
        first = xp.concatenate([readings, flag * 0 + memory.blank], axis=1)
        observations = xp.where(has_begun, memory.advance(before, last, readings), first)

        actions, queue = self.decide(act, observations, applied, state)
        all_sound = _everywhere(is_sound)
        remembered = actions
        if memory.channels.discrete:
            chosen = xp.expand_dims(actions, 1) == np.arange(len(memory.channels.actions))
            remembered = xp.where(chosen, flag * 0 + 1, flag * 0)
        else:
            held = xp.where(has_begun, last, xp.where(is_given, applied, actions))
            held = within_limits(memory, memory.with_last_actions(observations, held), held)
            remembered = actions = xp.where(all_sound, actions, held)
            queue = xp.where(all_sound, queue, queue * 0)  # It begins afresh, without a bump.
        flag = xp.where(all_sound, xp.maximum(flag - 1, 1), flag * 0 + memory.steps + 2)
        health = xp.min(xp.where(flag < 1.5, flag, flag * 0), axis=1)
        parts = [flag, observations, remembered, queue]
        if self.monitor is not None:
            statistics = state[:, self._first_statistic :]
            steps = xp.concatenate([before, last], axis=1)
            updated = self.monitor.updated(memory, statistics, steps, observations)
            updated = xp.where(flag < 1.5, xp.where(has_begun, updated, statistics), statistics)
            health = health * self.monitor.score(updated)
            parts.append(updated)
        return Stepped(actions, xp.concatenate(parts, axis=1), health)


class Remembering:
    """Turns a function of the env's observations into a controller that takes raw readings.

    Call `reset` whenever an episode begins. In a batch, row i must stay episode i.

    Args:
        act: Maps the env's observations, which include their history, to actions.
        channels: The build's channels.
        chunking: If it is given, `act` returns plans of several actions.

    Examples:
        >>> built = lease_envs.load_build("tank")
        >>> controller = Remembering(built.guide.act, built.channels)
        >>> controller([50, 60]).shape
        (1,)
    """

    def __init__(
        self, act: Callable[[np.ndarray], Any], channels: Channels, chunking: Chunking | None = None
    ) -> None:
        self._act = act
        self.controller = Controller(Memory(channels), chunking)
        self.reset()

    def reset(self) -> None:
        """Forget the history. Call it when an episode begins."""
        self._last: Stepped | None = None

    def __call__(self, readings: Any, applied: ArrayLike | None = None) -> np.ndarray:
        """Choose actions, and add this step to the history.

        Args:
            readings: [..., O], or dicts or a data frame of them by name.
            applied: [..., A]: what the actuators really got at the last step, if that is known.

        Returns:
            Actions [..., A] within their limits, or indices [...] of discrete ones.

        Raises:
            LeaseError: If the number of rows has changed since the last `reset`.
        """
        rows = as_rows(readings, self.controller.memory.channels)
        actions = self.step(rows.reshape(-1, rows.shape[-1]), self._act, applied)
        return actions.reshape(rows.shape[:-1] + actions.shape[1:])

    def health(self, readings: np.ndarray) -> np.ndarray | float:
        """Return the last step's health [N] if that step had these readings, and else 1."""
        last = self._last
        is_last = last and np.array_equal(last.state[:, 1 : 1 + readings.shape[1]], readings)
        return last.health if last and is_last else 1.0

    def _checked(self, applied: Any, count: int) -> np.ndarray:
        channels = self.controller.memory.channels
        shape = count, len(channels.actions)
        if applied is None:
            return np.full(shape, np.nan, np.float32)
        if isinstance(applied, Mapping) and {*channels.action_names} <= {*applied}:
            applied = np.stack([applied[name] for name in channels.action_names], axis=-1)
        if isinstance(applied, Mapping) or channels.discrete or np.size(applied) != np.prod(shape):
            raise LeaseError(
                f"`applied` must hold a continuous value of {listing(channels.action_names, 10)} "
                f"for each of the {count} rows of readings."
            )
        return np.asarray(applied, np.float32).reshape(shape)

    def step(
        self, rows: np.ndarray, act: Callable[[np.ndarray], Any], applied: ArrayLike | None = None
    ) -> np.ndarray:
        """Act on readings. Rows that already hold a history are used as they are, and not
        remembered."""
        controller = self.controller
        memory = controller.memory
        remembers = rows.shape[1] < memory.width
        has_queue = bool(controller.chunking or controller.integral_action)
        state = np.zeros((len(rows), controller.state_size), np.float32)
        if self._last is not None and (remembers or has_queue):
            state = self._last.state
        if len(state) != len(rows):
            raise LeaseError(
                f"This policy has a memory, of {len(state)} episodes, and got {len(rows)}. "
                "Give it the same episodes at every step, and call reset() when they begin."
            )

        def as_array(observations: np.ndarray) -> np.ndarray:
            return np.asarray(act(observations), None if memory.channels.discrete else np.float32)

        applied = self._checked(applied, len(rows))
        if remembers:
            self._last = controller.step(as_array, rows, applied, state, rows)
            return self._last.actions
        actions, queue = controller.decide(as_array, rows, applied, state)
        if has_queue:
            self._last = Stepped(actions, controller.with_queue(state, queue), np.ones(len(rows)))
        return actions
