"""Action chunking: a network plans several actions at once, and they are taken one by one."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lease_envs.base.arrays import Array, namespace
from lease_envs.data.channels import Channels
from lease_envs.data.memory import shortest, wrapped
from lease_envs.data.transitions import Transitions

NEAR = 0.5
"""An action is a position if its gap to some reading varies by less than this share of itself."""


@dataclass(frozen=True)
class Chunking:
    steps: int
    """How many actions of a plan are taken."""
    anchors: tuple[int | None, ...]
    """For each action that is a position, the reading that it is planned relative to."""

    @classmethod
    def of(cls, data: Transitions, steps: int) -> Self:
        """With the anchors that `data` shows."""
        rows = data.spread_rows(20_000)
        found = (_anchor(data.channels, data.readings[rows], a) for a in data.actions[rows].T)
        return cls(steps, tuple(found))

    @property
    def queue_size(self) -> int:
        """A queue holds how many actions are left, and then those. At first it is zeros."""
        return 1 + self.steps * len(self.anchors)

    def offsets(self, channels: Channels, readings: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """What a network is to give for `actions` [N, T, A], at `readings` [N, O]."""
        offsets = actions.copy()
        for action, anchor in enumerate(self.anchors):
            if anchor is not None:
                gaps = actions[:, :, action] - readings[:, anchor, None]
                offsets[:, :, action] = shortest(gaps, channels.turns.get(anchor))
        return offsets

    def plans(self, channels: Channels, readings: Array, offsets: Array) -> Array:
        """The reverse, with each plan in one row [N, steps x A]."""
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
        """The next actions and the next queue. A new plan is taken up once none is left."""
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
