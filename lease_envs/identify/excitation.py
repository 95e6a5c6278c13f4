"""Whether the logs show what an actuator does, apart from the feedback that moved it.

An action's innovation is the part of it that the plant's past does not predict. Set points are left
out of that past, so their moves count. Only the innovation can identify an effect: the rest of the
action is confounded with the disturbances to which the controller was responding.
"""

from collections.abc import Collection, Hashable
from functools import cached_property
from typing import Self

import numpy as np

from lease_envs.data.transitions import Transitions
from lease_envs.identify.regression import (
    EXACT,
    MATERIAL,
    SIGNIFICANT,
    SPANS,
    LaggedLogs,
    Regression,
    recent_past,
)

SWITCH_LEVELS = 3
"""A signal with this many values at most is a switch, whose values are exact and not rounded."""


def resolution(values: np.ndarray) -> float:
    """Return the step to which a signal was rounded when it was logged."""
    levels = np.unique(values)
    return float(np.diff(levels).min()) if len(levels) > SWITCH_LEVELS else 0.0


class Excitation:
    """The tests of excitation, for logs whose set points are known."""

    def __init__(self, logs: LaggedLogs) -> None:
        self._logs = logs
        setpoints = logs.data.channels.setpoints.values()
        self._columns = [column for column in logs.columns if column not in setpoints]
        self._past = logs.named(["reading"], self._columns)
        self._past |= logs.named(["past action"], logs.actions) | {*logs.clocks}
        # A change between two horizons shows an effect that a slow disturbance hides in their sum.
        changes = map(logs.futures, self._columns)
        futures = np.hstack([np.hstack([each, np.diff(each)]) for each in changes])
        self._surprises = logs.residuals(self._past, futures, held_out=False)
        self._innovations = logs.residuals(self._past, logs.moves(), held_out=False)
        self._rounding = self._innovations_rounded_again() - self._innovations

    @classmethod
    def of(cls, data: Transitions) -> Self | None:
        """Set up the tests, or return None if the logs are too short for them."""
        logs = LaggedLogs.of(data, linear=True)
        return None if logs is None else cls(logs)

    def _innovations_rounded_again(self) -> np.ndarray:
        """Repeat the regression with as much noise again as the logs' rounding has added.

        The controller saw the readings before they were rounded. So rounding passes for an
        innovation, and has a spurious effect.
        """
        logs = self._logs
        data = logs.data
        ages = data.ages[logs.rows]
        rng = np.random.default_rng(0)

        def dithered(signal: np.ndarray) -> np.ndarray:
            return signal + resolution(signal[logs.rows]) * rng.uniform(-0.5, 0.5, len(signal))

        groups: dict[Hashable, np.ndarray] = {**logs.clocks}
        for column in self._columns:
            turn = data.channels.turns.get(column)
            signal = data.readings[:, column]
            signal = signal if ("clock", column) in logs.clocks else dithered(signal)
            groups["reading", column] = recent_past(signal, logs.rows, ages, turn)
        moves = []
        for column, action in enumerate(map(dithered, data.actions.T)):
            groups["past action", column] = recent_past(action, logs.rows - 1, ages - 1)
            moves.append(action[logs.rows] - action[logs.rows - 1])
        return Regression(groups).residuals(groups, np.column_stack(moves), held_out=False)

    def _apart_from(self, action: int, others: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return an action's innovation beyond those of `others`, and the rounding within it."""
        rest = [*others]
        weights = np.linalg.lstsq(self._innovations[:, rest], self._innovations[:, action])[0]
        own, rounding = (
            values[:, action] - values[:, rest] @ weights
            for values in (self._innovations, self._rounding)
        )
        return own, rounding

    def _effects(self, innovation: np.ndarray) -> np.ndarray:
        """Return whether the innovation has a significant effect, for each reading.

        These are local projections (Jorda, 2005). Their standard errors allow for rare moves, and
        for moves that are held.
        """
        slopes = innovation @ self._surprises / (innovation @ innovation + 1e-30)
        leftover = self._surprises - np.outer(innovation, slopes)
        scores = innovation[:, None] * leftover
        by_run = np.add.reduceat(scores, np.arange(0, len(scores), SPANS[-1]))
        squares = np.maximum((scores**2).sum(axis=0), (by_run**2).sum(axis=0))
        errors = np.sqrt(squares) / (innovation @ innovation + 1e-30)
        # Among K tests, the largest statistic is about the root of 2 log K by chance alone.
        needed = np.sqrt(SIGNIFICANT**2 + 2 * np.log(len(slopes)))
        return (abs(slopes) > needed * errors).reshape(len(self._columns), -1).any(axis=1)

    def is_excited(self, action: int, others: Collection[int] = ()) -> bool:
        """Test whether the logs show an action's effect, apart from the effects of `others`.

        They do if its innovation has a significant effect, or is so large that any effect which
        matters would have been significant.
        """
        innovation, rounding = self._apart_from(action, others)
        logged = self._logs.data.actions[self._logs.rows, action]
        negligible = 2 * rounding.var() + EXACT**2 * logged.var(dtype=float)
        if not np.ptp(logged) or innovation.var() <= negligible:
            return False
        is_ample = innovation @ innovation * MATERIAL**2 > logged.var(dtype=float)
        return bool(is_ample or self._effects(innovation).any())

    def moves(self, action: int, column: int) -> bool:
        """Test whether an action's innovation has a significant effect on a reading."""
        return bool(self._moved[action][self._columns.index(column)])

    @cached_property
    def _moved(self) -> list[np.ndarray]:
        actions = self._logs.actions
        return [self._effects(self._innovations[:, a]) & self.is_excited(a) for a in actions]
