"""Other people's plants in ordinary operation: PC-Gym's CSTR, Tennessee Eastman and CityLearn.

Their packages are optional. docs/experiments.md says how to install them.
"""

import csv
import json
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.resources import files
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from scipy.integrate import odeint

from benchmarks.field.baselines import PID
from benchmarks.field.loops import Drift, Loop, loop_set, pid_loop
from benchmarks.field.plants import Step
from benchmarks.field.sets import Baselines, Controller, FieldSet, Tuning, record


class Reactor(Loop):
    """PC-Gym's continuous stirred tank reactor, with its usual step and jacket limits.

    The feed temperature drifts, and is not logged. A step costs 1,000 times the squared error of
    the concentration. A changed gain scales the jacket's deviation from the middle of its range.
    """

    READINGS = ("Ca", "Ca SP", "T")
    ACTION = "Tc"
    SETPOINTS = (0.86, 0.9)
    STEADY_SETPOINT = 0.88
    LIMITS = (295, 302)
    DEAD_TIME = 0
    NOISE = 0.0005
    STEPS = 120
    MINUTES = 26 / 60

    @staticmethod
    def resting_action(setpoint: float) -> float:
        """The steady states are nearly a line over the set points."""
        return 299.7 - 70 * (setpoint - 0.88)

    @staticmethod
    def cost(errors: Any) -> Any:
        return 1000 * errors**2

    def begin(self) -> None:
        self.model = import_module("pcgym.model_classes").cstr(int_method="casadi")
        # The temperature at which the reaction holds the concentration at its set point.
        rate = (self.model.Caf - self.value) / self.value * self.model.q / self.model.V
        self.temperature = self.model.EA_over_R / np.log(self.model.k0 / rate)
        self.feed = Drift(350, 40, 0.2, self.np_random)

    def advance(self, action: float) -> None:
        middle = np.mean(self.LIMITS)
        inputs = np.array([middle + self.change.gain * (action - middle), self.feed.value, 1.0])
        states = odeint(
            lambda state, _: self.model(state, inputs),
            [self.value, self.temperature],
            [0, self.MINUTES],
        )
        self.value, self.temperature = states[-1]
        self.feed.advance()

    def further_readings(self) -> list[float]:
        return [self.np_random.normal(self.temperature, 0.05)]


CSTR = loop_set(
    Reactor,
    lambda _: pid_loop(Reactor, gain=-30, reset_time=3),
    {"gain": (-250, -5), "reset_time": (1, 20), "derivative_time": (0, 2)},
    runs=150,
    setpoint_interval=40,
)

SUPERVISED = {
    "reactor_pressure": (2620, 2705, 2800),
    "reactor_level": (65, 75, 85),
    "reactor_temperature": (118, 120.4, 123),
    "compressor_recycle_valve": (5, 22.21, 35),
    "stripper_steam_valve": (10, 47.45, 70),
}
"""The least, the usual and the greatest value of three set points and two valves."""
_LEAST, _USUAL, _GREATEST = np.array([*SUPERVISED.values()], np.float32).T


class Tennessee(gymnasium.Env):
    """The Tennessee Eastman process under Ricker's PI loops, supervised every quarter of an hour.

    The readings are its 41 measurements. The feed's composition varies at random. A step costs the
    operating cost in dollars an hour, and a shutdown costs `SHUTDOWN` for each step that is lost.
    """

    STEPS = 192
    LOOP_HOURS = 0.01
    LOOP_STEPS = 25
    SHUTDOWN = 1000
    FEED_COMPOSITION = 7
    """The index of the disturbance IDV(8)."""
    observation_space = Box(-np.inf, np.inf, (41,))
    action_space = Box(_LEAST, _GREATEST)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        studio = import_module("tep_studio")
        self.process = studio.TennesseeEastmanProcess()
        self.readings, _ = self.process.reset(
            seed=float(self.np_random.integers(1, 2**31)),
            disturbances=np.eye(28)[self.FEED_COMPOSITION],
        )
        self.loops = studio.RickerMultiLoopController()
        self.loops.reset(self.readings)
        valves = self.process.schema.names("manipulated_variables")
        self.valves = [valves.index(name) for name in [*SUPERVISED][3:]]
        self.steps = 0
        return self.readings.astype(np.float32), {}

    def step(self, action: np.ndarray) -> Step:
        action = np.clip(action, _LEAST, _GREATEST).astype(float)
        setpoints = dict(zip([*SUPERVISED][:3], action[:3], strict=True))
        self.loops.setpoints = replace(self.loops.setpoints, **setpoints)
        self.steps += 1
        costs = []
        for _ in range(self.LOOP_STEPS):
            positions, _ = self.loops.compute_action(self.readings, time=self.process.time)
            positions[self.valves] = action[3:]
            result = self.process.advance(positions, control_interval=self.LOOP_HOURS)
            self.readings = result.measurements
            costs.append(result.objective_terms["operating_cost_internal_per_hour"])
            if result.shutdown_status["terminated"]:
                lost = self.SHUTDOWN * (self.STEPS - self.steps + 1)
                return self.readings.astype(np.float32), -lost, True, False, {}
        truncated = self.steps == self.STEPS
        return self.readings.astype(np.float32), -float(np.mean(costs)), False, truncated, {}


def _ramped(position: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Move towards `target`, at a rate that crosses a whole range in four hours."""
    most = (_GREATEST - _LEAST) / 16
    return position + np.clip(target - position, -most, most)


def operator(rng: np.random.Generator) -> Controller:
    """Make an operator who ramps one of the supervised values about every six hours."""
    position = _USUAL.copy()
    target = _USUAL.copy()

    def control(readings: np.ndarray) -> np.ndarray:
        if rng.random() < 1 / 24:
            chosen = rng.integers(len(target))
            target[chosen] = rng.uniform(_LEAST[chosen], _GREATEST[chosen])
        position[:] = _ramped(position, target)
        return position.copy()

    return control


def fixed_setpoints(**targets: float) -> Controller:
    """Make a supervisor who ramps to constant values, and leaves the rest to the PI loops."""
    position = _USUAL.copy()
    target = np.array([targets[name] for name in SUPERVISED])

    def control(readings: np.ndarray) -> np.ndarray:
        position[:] = _ramped(position, target)
        return position.copy()

    return control


TENNESSEE = FieldSet(
    logs=cache(lambda: record(Tennessee(), operator, 80)),
    simulator=Tennessee,
    score=lambda value: value / Tennessee.STEPS,
    names={"action_names": [*SUPERVISED]},
    episodes=10,
    baselines=Baselines(
        present=operator,
        tuning=Tuning(
            fixed_setpoints,
            {name: (least, greatest) for name, (least, _, greatest) in SUPERVISED.items()},
            episodes=1,
        ),
    ),
)


@cache
def _house() -> tuple[np.ndarray, dict[str, float]]:
    """Return the hour, temperature, load, solar power and price of a year, and the battery."""
    folder = files("citylearn") / "data" / "citylearn_challenge_2022_phase_1"
    house = json.loads((folder / "schema.json").read_text())["buildings"]["Building_1"]

    def column(table: str, name: str) -> np.ndarray:
        rows = csv.DictReader((folder / house[table]).read_text().splitlines())
        return np.array([float(row[name]) for row in rows])

    panels = house["pv"]["attributes"]["nominal_power"] / 1000
    columns = [
        column("energy_simulation", "Hour"),
        column("weather", "Outdoor Drybulb Temperature [C]"),
        column("energy_simulation", "Equipment Electric Power [kWh]"),
        column("energy_simulation", "Solar Generation [W/kW]") * panels,
        column("pricing", "Electricity Pricing [$/kWh]"),
    ]
    return np.column_stack(columns), house["electrical_storage"]["attributes"]


class House(gymnasium.Env):
    """One week of house 1 in CityLearn's 2022 challenge, with CityLearn's model of its battery.

    The action charges a share of the battery's capacity. A step costs the price of what is drawn
    from the grid, and exports earn nothing. The seed chooses one of the year's 52 weeks.
    """

    READINGS = ("Hour", "Outdoor", "Load", "Solar", "Price", "Charge", "Last net use")
    STEPS = 168
    WEEKS = 52
    observation_space = Box(-np.inf, np.inf, (len(READINGS),))
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.year, attributes = _house()
        self.hour = (seed or 0) % self.WEEKS * self.STEPS
        tracker = import_module("citylearn.base").EpisodeTracker(0, self.STEPS)
        tracker.next_episode(self.STEPS + 1, False, False, 0)
        battery = import_module("citylearn.energy_model").Battery
        self.battery = battery(**attributes, episode_tracker=tracker)
        self.battery.reset()
        self.net_use = 0.0
        return self._read(), {}

    def _read(self) -> np.ndarray:
        charge = self.battery.soc[self.battery.time_step]
        return np.array([*self.year[self.hour], charge, self.net_use], np.float32)

    def step(self, action: np.ndarray) -> Step:
        _, _, load, solar, price = self.year[self.hour]
        battery = self.battery
        battery.next_time_step()
        battery.charge(float(np.clip(action[0], -1, 1)) * battery.capacity)
        self.net_use = load - solar + battery.energy_balance[battery.time_step]
        self.hour += 1
        truncated = battery.time_step == self.STEPS
        return self._read(), -price * max(self.net_use, 0), False, truncated, {}


def clock_rule(rng: np.random.Generator) -> Controller:
    """Make CityLearn's basic rule: charge from 6 to 14 o'clock, and else discharge."""
    return lambda readings: np.array([0.11 if 6 <= readings[0] <= 14 else -0.067])


def self_consumption(gain: float, reset_time: float, derivative_time: float) -> Controller:
    """Make a PID that charges the battery with the solar surplus, and covers a deficit from it."""
    loop = PID(gain, reset_time, derivative_time, limits=(-1, 1), integral=0)
    return lambda readings: np.array([loop(float(readings[2] - readings[3]), 0)])


BATTERY = FieldSet(
    logs=lambda: record(House(), clock_rule, House.WEEKS),
    simulator=House,
    score=lambda value: value / 7,
    names={"observation_names": [*House.READINGS], "action_names": ["Battery"]},
    episodes=House.WEEKS,
    teacher=lambda seen, _: -np.append(seen[:-1, 4] * np.maximum(seen[1:, 6], 0), 0),
    baselines=Baselines(
        present=clock_rule,
        tuning=Tuning(
            self_consumption,
            {"gain": (0.01, 0.4), "reset_time": (10, 2000), "derivative_time": (0, 1)},
        ),
    ),
)
