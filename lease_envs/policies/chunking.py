"""Action chunking: a network plans several actions at once, and they are taken one by one."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lease_envs.base.arrays import Array, namespace
from lease_envs.data.channels import Channels
from lease_envs.data.memory import shortest, wrapped
from lease_envs.data.transitions import Transitions

NEAR = 0.5
"""An action is a target position if its difference from some reading varies by less than this share
of its own variation."""


@dataclass(frozen=True)
class Chunking:
    """How a policy plans several actions at once. Pass it to `Policy.from_network`.

    Attributes:
        steps: How many actions of a plan are taken before the next plan.
        anchors: For each action that is a target position, the reading that it is relative to.
    """

    steps: int
    anchors: tuple[int | None, ...]

    @classmethod
    def of(cls, data: Transitions, steps: int) -> Self:
        """Find the anchors in the logs.

        Args:
            data: The logs.
            steps: How many actions of a plan are to be taken.

        Returns:
            The chunking.
        """
        rows = data.spread_rows(20_000)
        found = (_anchor(data.channels, data.readings[rows], a) for a in data.actions[rows].T)
        return cls(steps, tuple(found))

    @property
    def queue_size(self) -> int:
        """The size of the queue: the number of actions left, and then those actions."""
        return 1 + self.steps * len(self.anchors)

    def offsets(self, channels: Channels, readings: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Compute the network's regression targets.

        Args:
            channels: The logs' channels.
            readings: [N, O]: the readings when each plan is made.
            actions: [N, T, A]: the actions that followed.

        Returns:
            [N, T, A]: the actions, each relative to its anchor if it has one.
        """
        offsets = actions.copy()
        for action, anchor in enumerate(self.anchors):
            if anchor is not None:
                gaps = actions[:, :, action] - readings[:, anchor, None]
                offsets[:, :, action] = shortest(gaps, channels.turns.get(anchor))
        return offsets

    def plans(self, channels: Channels, readings: Array, offsets: Array) -> Array:
        """Invert `offsets`, with each plan in one row [N, steps x A]."""
        size = len(self.anchors)
        columns = []
        for action, anchor in enumerate(self.anchors):
            values = offsets[:, [*range(action, self.steps * size, size)]]
            if anchor is not None:
                values = values + readings[:, anchor : anchor + 1]
            if anchor in channels.turns:
                middle = float(channels.action_low[action] + channels.action_high[action]) / 2
                half = float(np.ptp(channels.turns[anchor])) / 2
                values = wrapped(values, middle - half, middle + half)
            columns.append(values)
        by_step = np.arange(self.steps * size).reshape(size, self.steps).T.ravel()
        return namespace(offsets).concatenate(columns, axis=1)[:, by_step.tolist()]

    def follow(self, plans: Array, queue: Array) -> tuple[Array, Array]:
        """Return the next actions and the next queue. A new plan begins once the queue is empty."""
        xp = namespace(plans)
        size = len(self.anchors)
        left = queue[:, :1]
        plan = xp.where(left > 0.5, queue[:, 1:], plans)
        left = xp.where(left > 0.5, left, left * 0 + self.steps) - 1
        return plan[:, :size], xp.concatenate([left, plan[:, size:], plan[:, :size]], axis=1)


def _anchor(channels: Channels, readings: np.ndarray, actions: np.ndarray) -> int | None:
    spreads = {}
    for column in channels.measured:
        turn = channels.turns.get(column)
        if turn is None or np.ptp(actions) <= 1.001 * np.ptp(turn):
            spreads[column] = shortest(actions - readings[:, column], turn).std()
    near = [column for column, spread in spreads.items() if spread < NEAR * actions.std()]
    return min(near, key=spreads.__getitem__, default=None)
