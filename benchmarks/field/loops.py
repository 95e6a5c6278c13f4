"""Single loops in ordinary operation: one tuned controller, no test noise, and unlogged loads.

Each plant's first two readings are its measurement and its set point. A score is minus the mean
error of the true value, in the plant's units.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from benchmarks.field.baselines import PID
from benchmarks.field.plants import Step
from benchmarks.field.sets import (
    UNCHANGED,
    Baselines,
    Change,
    Controller,
    FieldSet,
    Tuning,
    record,
)


class Drift:
    """An AR(1) disturbance, which starts at its mean and returns to it over `steps`."""

    def __init__(self, mean: float, steps: float, shock: float, rng: np.random.Generator) -> None:
        self._mean = mean
        self._keeps = 1 - 1 / steps
        self._shock = shock
        self._rng = rng
        self.value = mean

    def advance(self) -> None:
        self.value = self._rng.normal(
            self._mean + self._keeps * (self.value - self._mean), self._shock
        )


class Loop(gymnasium.Env):
    """One measurement, one set point and one actuator with a dead time.

    An episode begins at its set point. Its random numbers do not depend on the actions, so all
    controllers meet the same disturbances.

    Args:
        change: How it differs from the logged plant.
        setpoint_interval: The mean number of steps between set point moves. None holds the set
            point constant.
    """

    READINGS: ClassVar[tuple[str, ...]]
    ACTION: ClassVar[str]
    SETPOINTS: ClassVar[tuple[float, float]]
    STEADY_SETPOINT: ClassVar[float]
    LIMITS: ClassVar[tuple[float, float]] = (0, 100)
    DEAD_TIME: ClassVar[int]
    NOISE: ClassVar[float]
    STEPS: ClassVar[int]

    def __init__(self, change: Change = UNCHANGED, setpoint_interval: float | None = None) -> None:
        self.change = change
        self.setpoint_interval = setpoint_interval
        self.observation_space = Box(-np.inf, np.inf, (len(self.READINGS),))
        self.action_space = Box(*self.LIMITS, (1,))

    @staticmethod
    def resting_action(setpoint: float) -> float:
        """Return the action that holds the unchanged, undisturbed plant at this set point."""
        raise NotImplementedError

    @staticmethod
    def cost(errors: Any) -> Any:
        return abs(errors)

    def begin(self) -> None:
        """Draw the disturbances, and set any further state."""
        raise NotImplementedError

    def advance(self, action: float) -> None:
        """Move `value` and the disturbances on by one step, under the delayed action."""
        raise NotImplementedError

    def further_readings(self) -> list[float]:
        return []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.setpoint = self.STEADY_SETPOINT
        if self.setpoint_interval:
            self.setpoint = self.np_random.uniform(*self.SETPOINTS)
        self.value = self.setpoint
        self.steps = 0
        self.pending = deque(
            [self.resting_action(self.setpoint)] * self.change.delay(self.DEAD_TIME)
        )
        self.begin()
        return self._read(), {}

    def _read(self) -> np.ndarray:
        measured = self.np_random.normal(self.value, self.NOISE)
        return np.array([measured, self.setpoint, *self.further_readings()], np.float32)

    def step(self, action: np.ndarray) -> Step:
        low, high = self.LIMITS
        self.pending.append(min(max(float(action[0]), low), high))
        self.advance(self.pending.popleft() + self.change.load * (high - low))
        reward = -self.cost(self.value - self.setpoint)
        if self.setpoint_interval and self.np_random.random() < 1 / self.setpoint_interval:
            self.setpoint = self.np_random.uniform(*self.SETPOINTS)
        self.steps += 1
        return self._read(), reward, False, self.steps == self.STEPS, {}


class Exchanger(Loop):
    """A steam heat exchanger, read once a minute. Its flow is logged, but not its steam."""

    READINGS = ("Outlet", "Outlet SP", "Flow")
    ACTION = "Valve"
    SETPOINTS = (58, 74)
    STEADY_SETPOINT = 65
    DEAD_TIME = 8
    NOISE = 0.1
    STEPS = 360

    @staticmethod
    def resting_action(setpoint: float) -> float:
        return 100 * ((setpoint - 25) / 75) ** (1 / 0.8)

    def begin(self) -> None:
        self.flow = Drift(1, 80, 0.012, self.np_random)
        self.steam = Drift(1, 150, 0.008, self.np_random)

    def advance(self, action: float) -> None:
        heat = 75 * self.change.gain * self.steam.value * (max(action, 0) / 100) ** 0.8
        self.value += (25 + heat / self.flow.value - self.value) / 15
        self.flow.advance()
        self.steam.advance()

    def further_readings(self) -> list[float]:
        return [self.flow.value]


class SluggishExchanger(Loop):
    """An exchanger whose only disturbance is its logged flow, for a loop that is detuned."""

    READINGS = ("PV", "SP", "Flow")
    ACTION = "Valve"
    SETPOINTS = (50, 70)
    STEADY_SETPOINT = 60
    DEAD_TIME = 8
    NOISE = 0.05
    STEPS = 600

    @staticmethod
    def resting_action(setpoint: float) -> float:
        return (setpoint - 20) / 0.8

    def begin(self) -> None:
        self.flow = Drift(10, 50, 0.12, self.np_random)

    def advance(self, action: float) -> None:
        self.value += (20 + 8 * self.change.gain * action / self.flow.value - self.value) / 12
        self.flow.advance()

    def further_readings(self) -> list[float]:
        return [self.flow.value]


class StickyValve(Loop):
    """A header pressure behind a valve with stiction, so that a PI loop cycles.

    The stem stays put until the command is `STICTION` percent away, and then jumps to within
    `SLIP` of it. Neither its position nor the demand on the header is logged.
    """

    READINGS = ("Pressure", "Pressure SP")
    ACTION = "Valve"
    SETPOINTS = (4, 6)
    STEADY_SETPOINT = 5
    DEAD_TIME = 2
    NOISE = 0.01
    STEPS = 400
    STICTION = 4.0
    SLIP = 1.0

    @staticmethod
    def resting_action(setpoint: float) -> float:
        return 10 * setpoint

    def begin(self) -> None:
        self.stem = self.resting_action(self.setpoint)
        self.demand = Drift(0, 120, 0.03, self.np_random)

    def advance(self, action: float) -> None:
        if abs(action - self.stem) > self.STICTION:
            self.stem = action - self.SLIP * np.sign(action - self.stem)
        supply = 0.1 * self.change.gain * self.stem
        self.value += (supply - self.demand.value - self.value) / 10
        self.demand.advance()


class Dosing(Loop):
    """The chlorine in a basin, which an unlogged demand consumes. A dose mixes in after a delay."""

    READINGS = ("Chlorine", "Chlorine SP")
    ACTION = "Dose"
    SETPOINTS = (1.5, 2.5)
    STEADY_SETPOINT = 2
    DEAD_TIME = 4
    NOISE = 0.01
    STEPS = 400
    DECAY = 0.01
    STRENGTH = 0.006

    @staticmethod
    def resting_action(setpoint: float) -> float:
        return Dosing.DECAY * setpoint / Dosing.STRENGTH

    def begin(self) -> None:
        self.demand = Drift(0, 100, 0.04, self.np_random)

    def advance(self, action: float) -> None:
        consumed = self.DECAY * np.exp(self.demand.value) * self.value
        self.value += self.STRENGTH * self.change.gain * max(action, 0) - consumed
        self.demand.advance()


def pid_loop(
    plant: type[Loop], gain: float, reset_time: float, derivative_time: float = 0
) -> Controller:
    """Make a PID that starts from the action which holds the first set point."""
    loops: list[PID] = []

    def control(readings: np.ndarray) -> np.ndarray:
        measurement, setpoint = readings[:2].tolist()
        if not loops:
            resting = plant.resting_action(setpoint)
            loops.append(PID(gain, reset_time, derivative_time, plant.LIMITS, resting))
        return np.array([loops[0](measurement, setpoint)])

    return control


def pulse_doser(rng: np.random.Generator) -> Controller:
    """Make a controller that doses for one step when the reading is low, and then waits."""
    waiting = 0

    def control(readings: np.ndarray) -> np.ndarray:
        nonlocal waiting
        doses = waiting <= 0 and readings[0] < readings[1] - 0.15
        waiting = 8 if doses else waiting - 1
        return np.array([80.0 if doses else 0.0])

    return control


def loop_set(
    plant: type[Loop],
    present: Callable[[np.random.Generator], Controller],
    bounds: Mapping[str, tuple[float, float]],
    *,
    runs: int,
    setpoint_interval: float | None,
    changed_interval: float | None = None,
) -> FieldSet:
    """Describe a set of `runs` logged episodes, whose PID is searched for within `bounds`.

    The changed plants move their set points every `changed_interval` steps, if that is given.
    """
    simulator = partial(plant, setpoint_interval=setpoint_interval)
    return FieldSet(
        logs=lambda: record(simulator(), present, runs),
        simulator=simulator,
        score=lambda value: value / plant.STEPS,
        names={"observation_names": [*plant.READINGS], "action_names": [plant.ACTION]},
        settings={"action_low": plant.LIMITS[0], "action_high": plant.LIMITS[1]},
        teacher=lambda seen, _: -plant.cost(seen[:, 0] - seen[:, 1]),
        baselines=Baselines(
            present=present,
            tuning=Tuning(partial(pid_loop, plant), bounds),
            changed=partial(plant, setpoint_interval=changed_interval or setpoint_interval),
        ),
    )


_exchanger_set = partial(
    loop_set,
    Exchanger,
    lambda _: pid_loop(Exchanger, gain=1.3, reset_time=15),
    {"gain": (0.3, 5), "reset_time": (5, 60), "derivative_time": (0, 8)},
    runs=60,
)
STEADY_EXCHANGER = _exchanger_set(setpoint_interval=None)
SELDOM_EXCHANGER = _exchanger_set(setpoint_interval=1000, changed_interval=200)
TESTED_EXCHANGER = replace(STEADY_EXCHANGER, test_sizes={"Valve": 2})
SLUGGISH_EXCHANGER = loop_set(
    SluggishExchanger,
    lambda _: pid_loop(SluggishExchanger, gain=0.5, reset_time=20),
    {"gain": (0.3, 5), "reset_time": (5, 60), "derivative_time": (0, 8)},
    runs=34,
    setpoint_interval=120,
)
STICKY_VALVE = loop_set(
    StickyValve,
    lambda _: pid_loop(StickyValve, gain=12, reset_time=10),
    {"gain": (2, 60), "reset_time": (3, 100), "derivative_time": (0, 4)},
    runs=60,
    setpoint_interval=800,
)
DOSING = loop_set(
    Dosing,
    pulse_doser,
    {"gain": (2, 60), "reset_time": (5, 150), "derivative_time": (0, 5)},
    runs=60,
    setpoint_interval=800,
)
