"""Keeping a policy's history, so that it can be called with the plant's readings alone."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lease_envs.base.arrays import Array, namespace
from lease_envs.base.errors import LeaseError
from lease_envs.data.channels import Channels
from lease_envs.data.limits import within_max_change
from lease_envs.data.memory import Memory
from lease_envs.data.observations import as_rows
from lease_envs.policies.chunking import Chunking


def state_size(memory: Memory) -> int:
    """Return the size of a state: a flag of 1, the last observation and the last action."""
    return 1 + memory.width + len(memory.channels.actions)


def recall(memory: Memory, readings: Array, state: Array) -> Array:
    """Combine new readings with the state, into the observations [N, O] that the env would give."""
    xp = namespace(readings)
    first = xp.concatenate([readings, readings[:, :1] * 0 + memory.blank], axis=1)
    later = memory.advance(state[:, 1 : 1 + memory.width], state[:, 1 + memory.width :], readings)
    return xp.where(state[:, :1] > 0, later, first)


def next_state(channels: Channels, observations: Array, actions: Array) -> Array:
    """Return the state after these actions. Discrete `actions` are indices [N]."""
    xp = namespace(observations)
    zeros = observations[:, :1] * 0
    if channels.discrete:
        chosen = xp.expand_dims(actions, 1) == np.arange(len(channels.actions))
        actions = xp.where(chosen, zeros + 1, zeros)
    return xp.concatenate([zeros + 1, observations, actions], axis=1)


def within_limits(memory: Memory, observations: Array, actions: Array) -> Array:
    bounded = actions.clip(memory.channels.action_low, memory.channels.action_high)
    return within_max_change(memory, observations, bounded)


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
        self._memory = Memory(channels)
        self._chunking = chunking
        self._state: np.ndarray | None = None
        self._queue: np.ndarray | None = None

    def reset(self) -> None:
        """Forget the history. Call it when an episode begins."""
        self._state = None
        self._queue = None

    def __call__(self, readings: Any) -> np.ndarray:
        """Choose actions, and add this step to the history.

        Args:
            readings: [..., O], or dicts or a data frame of them by name.

        Returns:
            Actions [..., A] within their limits, or indices [...] of discrete ones.

        Raises:
            LeaseError: If the number of rows has changed since the last `reset`.
        """
        rows = as_rows(readings, self._memory.channels)
        actions = self.step(rows.reshape(-1, rows.shape[-1]), self._act)
        return actions.reshape(rows.shape[:-1] + actions.shape[1:])

    def step(self, rows: np.ndarray, act: Callable[[np.ndarray], Any]) -> np.ndarray:
        """Act on readings. Rows that already hold a history are used as they are, and not
        remembered."""
        memory = self._memory
        channels = memory.channels
        remembers = rows.shape[1] < memory.width
        kept = self._state if remembers and self._queue is None else self._queue
        if kept is not None and len(kept) != len(rows):
            raise LeaseError(
                f"This policy has a memory, of {len(kept)} episodes, and got {len(rows)}. "
                "Give it the same episodes at every step, and call reset() when they begin."
            )
        if remembers:
            rows = memory.begin(rows) if self._state is None else recall(memory, rows, self._state)
        actions = np.asarray(act(rows))
        if (chunking := self._chunking) is not None:
            if self._queue is None:
                self._queue = np.zeros((len(rows), chunking.queue_size), np.float32)
            actions, self._queue = chunking.follow(actions, self._queue)
        if not channels.discrete:
            actions = within_limits(memory, rows, actions.astype(np.float32))
        if remembers:
            self._state = next_state(channels, rows, actions)
        return actions
