"""Recording an imagined episode as the logs' sensors would have, so that a check stays blind.

Logged values show a sensor's steps, its sampling period and a historian's deadband. A model's
predictions have none of these, and a person would soon tell the two sides apart by that alone. The
policy gets the recorded readings too, since a controller that sees steps answers in steps.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lease_envs.data.memory import Memory
from lease_envs.data.transitions import Act, Transitions
from lease_envs.identify.excitation import SWITCH_LEVELS

ROWS = 200_000
PHASE_STEPS = 500
MOST = 0.9
"""A pattern must hold for this share of the logs. Bridged gaps and resets break it elsewhere."""
SLACK = 0.1
"""A level may lie this share of a step off its grid, since steps are rounded when written."""
MAX_CHOICES = 10
"""An action with so few values is the controller's choice among them, which is behaviour."""


def _grid(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Return a signal's usual values, and the step between them, or 0 if they lie on no grid."""
    levels, counts = np.unique(values.astype(float), return_counts=True)
    if counts[counts > 1].sum() > MOST * len(values):
        levels = levels[counts > 1]
    gaps = np.diff(levels)
    for step in np.quantile(gaps, [1 - MOST, 0], method="lower") if len(gaps) else ():
        multiples = np.sort(gaps)[: len(gaps) // 2 + 2] / step
        if np.mean(abs(multiples - np.maximum(multiples.round(), 1)) < SLACK) > MOST:
            return levels, float(gaps[abs(gaps / step - 1) < SLACK].mean())
    return levels, 0.0


def _period(changes: np.ndarray, episodes: np.ndarray) -> int:
    """Return the number of steps between samples, from the rows at which a signal changes."""
    holds = np.diff(changes)[np.diff(episodes[changes]) == 0]
    if len(holds) < MAX_CHOICES:
        return 1
    shortest = int(np.quantile(holds, 1 - MOST, method="lower"))
    return shortest if np.mean(holds % shortest == 0) > MOST else 1


@dataclass(frozen=True)
class Sensor:
    """How one channel was recorded. The defaults leave a signal as it is."""

    levels: np.ndarray | None = None
    """The logged values to which a signal is rounded."""
    step: float = 0.0
    """The step of the grid between and beyond those levels, or 0 if there are no others."""
    period: int = 1
    """A new sample is taken once in this many steps, and held until the next."""
    deadband: float = 0.0
    """A change is recorded only once it is this large."""

    @classmethod
    def of_reading(cls, values: np.ndarray, episodes: np.ndarray) -> Self:
        levels, step = _grid(values)
        if len(levels) <= SWITCH_LEVELS:
            return cls(levels)
        moves = abs(np.diff(values.astype(float)))
        within = np.diff(episodes) == 0
        changes = np.flatnonzero(within & (moves > 0))
        holds = len(changes) < MOST * within.sum() and len(changes) > MAX_CHOICES
        return cls(
            levels=levels if step else None,
            step=step,
            period=_period(changes, episodes),
            deadband=float(moves[changes].min()) if holds else 0.0,
        )

    @classmethod
    def of_action(cls, values: np.ndarray) -> Self:
        """An action is only rounded. When it moves is the controller's own behaviour."""
        levels, step = _grid(values)
        return cls(levels, step) if step and len(levels) > MAX_CHOICES else cls()

    def rounded(self, values: np.ndarray) -> np.ndarray:
        if (levels := self.levels) is None:
            return values
        nearest = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, values)]
        if not self.step:
            return nearest
        return nearest + np.round((values - nearest) / self.step) * self.step

    def phases(self, logged: np.ndarray) -> np.ndarray:
        """Find a step at which each of some logged signals [N, L] took a sample."""
        return np.argmax(np.diff(logged, prepend=logged[:, :1]) != 0, axis=1)

    def next_record(self, values: np.ndarray, last: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """Record N values. `last` were recorded a step ago, and a sample was taken `ages` ago."""
        rounded = self.rounded(values)
        is_small = abs(rounded - last) < (1 - SLACK) * self.deadband
        return np.where(is_small | (ages % self.period != 0), last, rounded)


class Recorder:
    """Puts the logs' sensors between a model and a policy, for rollouts from logged starts.

    Call it in the policy's place, once a step. `steps` then gives the episodes as recorded.
    """

    def __init__(self, data: Transitions, episodes: np.ndarray, policy: Act) -> None:
        channels = data.channels
        self._policy = policy
        self._memory = Memory(channels)
        self._sensors = {
            column: Sensor.of_reading(data.readings[:ROWS, column], data.episode_of_row[:ROWS])
            for column in (*channels.measured, *channels.computed)
        }
        self._actions = [Sensor.of_action(values) for values in data.actions[:ROWS].T]
        steps = np.arange(min(data.episode_lengths[episodes].max(), PHASE_STEPS))
        rows = data.episode_starts[episodes, None] + steps
        logged = data.readings[np.minimum(rows, data.episode_ends[episodes, None] - 1)]
        self._phases = {c: sensor.phases(logged[..., c]) for c, sensor in self._sensors.items()}
        self._readings: list[np.ndarray] = []
        self._seen = np.zeros(0)

    def reset(self) -> None:
        self._readings = []
        getattr(self._policy, "reset", lambda: None)()

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        memory = self._memory
        readings = observations[:, : len(memory.channels.readings)].copy()
        if step := len(self._readings):
            last = self._readings[-1]
            for column, sensor in self._sensors.items():
                ages = step - self._phases[column]
                readings[:, column] = sensor.next_record(readings[:, column], last[:, column], ages)
            if memory.steps:
                applied = memory.last_actions(observations)
                observations = memory.advance(self._seen, applied, readings)
            else:
                observations = readings
        self._seen = observations
        self._readings.append(readings)
        return self._policy(observations.copy())

    def steps(self, actions: np.ndarray) -> np.ndarray:
        """Return the recorded readings beside the rollouts' rounded `actions`: [N, T, O + A]."""
        rounded = (sensor.rounded(actions[..., i]) for i, sensor in enumerate(self._actions))
        return np.dstack([np.stack(self._readings, axis=1), *rounded]).astype(np.float32)
