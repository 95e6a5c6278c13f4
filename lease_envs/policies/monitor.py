"""Watching a running plant for a frozen sensor, and for behaviour that the logs never showed."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from lease_envs.base.arrays import Array, moments, namespace, ridge
from lease_envs.data.features import Feature, Features
from lease_envs.data.memory import Memory
from lease_envs.data.transitions import Transitions

CELLS = 6_000_000
SHORT_AVERAGE = 20
LONG_AVERAGE = 120
"""The numbers of steps over which the moving averages forget."""
MARGIN = 2.0
"""An alarm needs this multiple of the largest value in the logs."""
LEAST_HOLD = 5
MODEL_ERROR = 0.1
"""A new controller makes new moves, so a mean prediction error below this share of a reading's
usual change raises no alarm. A channel with less noise than that may also come to rest."""
NEVER = 1e30
_KNOWN: WeakKeyDictionary[Transitions, "Monitor | None"] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Monitor:
    """Control charts on a linear model's one-step errors.

    For each measured channel, its statistics are the number of steps for which it has not changed,
    and a short and a long moving average of its prediction error. For each loop there is also a
    long moving average of its set point error.
    """

    centre: np.ndarray
    weights: np.ndarray
    """[F + 1, P]: predict the next change from the centred inputs, and from a constant."""
    limits: np.ndarray
    """[3 P + loops]: the value of each statistic at which the score is 0.5."""

    @staticmethod
    def of(data: Transitions) -> "Monitor | None":
        """Fit it to a plant's logs, which must have their history. Other logs get none."""
        if data not in _KNOWN:  # A run asks at every checkpoint.
            is_plant = data.has_past and (data.channels.loops or data.channels.exogenous)
            _KNOWN[data] = _fitted(data) if is_plant else None
        return _KNOWN[data]

    def updated(self, memory: Memory, statistics: Array, before: Array, now: Array) -> Array:
        """Advance the statistics, from the last observation and action to the new observation."""
        xp = namespace(now)
        count = len(memory.channels.measured)
        changes = memory.changes(before, now)
        inputs = Features.for_dynamics(memory.channels)(before) - self.centre
        errors = changes - (inputs @ self.weights[:-1] + self.weights[-1])
        is_whole = before[:, memory.width - 1 : memory.width] > 1 - 0.5 / memory.steps
        errors = xp.where(is_whole, errors, errors * 0)
        held = xp.where(abs(changes) > 0, changes * 0, statistics[:, :count] + 1)
        signals = [errors, errors, *([_gaps(memory)(now)] if memory.channels.loops else [])]
        averages = statistics[:, count:]
        rates = _rates(count, len(memory.channels.loops))
        averages = averages + (xp.concatenate(signals, axis=1) - averages) * rates
        return xp.concatenate([held, averages], axis=1)

    def score(self, statistics: Array) -> Array:
        """Map the statistics to [N]: near 1 within their limits, and near 0 beyond any of them."""
        xp = namespace(statistics)
        power = (abs(statistics) / self.limits).clip(0, 10)
        for _ in range(3):
            power = power * power
        return xp.exp(xp.min(power * -np.log(2, dtype=np.float32), axis=1))


def _gaps(memory: Memory) -> Features:
    channels = memory.channels
    return Features(channels, tuple(Feature("gap", *loop) for loop in channels.loops))


def _rates(measured: int, loops: int) -> np.ndarray:
    return 1 / np.repeat(np.array([SHORT_AVERAGE, LONG_AVERAGE], "f"), [measured, measured + loops])


def _longest_hold(changes: np.ndarray) -> int:
    return int(np.diff(np.flatnonzero(np.r_[1, changes, 1])).max()) - 1


def _fitted(data: Transitions) -> Monitor | None:
    from scipy.signal import lfilter  # Running a policy needs NumPy alone.

    memory = Memory(data.channels)
    rows = np.flatnonzero(data.has_next & (data.ages >= memory.steps))[-CELLS // memory.width :]
    if len(rows) < LONG_AVERAGE:
        return None
    inputs = Features.for_dynamics(data.channels)(data.inputs(rows)).astype(float)
    centre, sizes = moments(inputs)
    changes = memory.changes(data.observations[rows], data.next_observations[rows])
    level = changes.mean(axis=0)
    weights = ridge((inputs - centre) / sizes, changes - level, 1e-6) / sizes[:, None]
    errors = changes - level - (inputs - centre) @ weights
    floors = MODEL_ERROR * moments(changes)[1]
    holds = np.maximum([*map(_longest_hold, changes.T)], LEAST_HOLD)
    holds = np.where(errors.std(axis=0) > floors, holds, NEVER)
    gaps = [_gaps(memory)(data.next_observations[rows])] if data.channels.loops else []
    signals = np.hstack([errors, errors, *gaps])
    rates = _rates(len(floors), len(data.channels.loops))
    pairs = zip(signals.T, rates, strict=True)
    largest = np.array(
        [abs(lfilter([rate], [1, rate - 1], signal)).max() for signal, rate in pairs]
    )
    largest[: 2 * len(floors)] += np.tile(floors, 2)
    largest[2 * len(floors) :] /= MARGIN**0.5  # A good controller has less offset than the logs.
    limits = MARGIN * np.concatenate([holds, largest + 1e-12])
    return Monitor(centre, np.vstack([weights, level]), limits.astype(np.float32))
