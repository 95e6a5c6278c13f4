"""Process plants under cautious PI loops. A score is minus the mean error, in the plant's units."""

import contextlib
import importlib
import io
import random
from collections import deque
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit

from benchmarks.field.sets import Controller, FieldSet, NoisyPI, record

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]
HEATER_STEPS = 300
TANK_STEPS = 400
TANK_LOGGED_STEPS = 30_000
OVEN_STEPS = 400


class Heaters(gymnasium.Env):
    """TCLab's model of its two heaters, read every 5 s, with new set points every 100 steps."""

    observation_space = Box(-np.inf, np.inf, (4,))
    action_space = Box(0, 100, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        random.seed(seed)  # TCLab draws its sensors' noise from here.
        with contextlib.redirect_stdout(io.StringIO()):
            self.lab = importlib.import_module("tclab").TCLabModel(synced=False)
        self.lab.tlast = 0
        self.steps = 0
        return self.read(), {}

    def read(self) -> np.ndarray:
        if self.steps % 100 == 0:
            self.setpoints = self.np_random.uniform([35, 30], [60, 45])
        return np.array([self.lab.T1, self.lab.T2, *self.setpoints], np.float32)

    def step(self, action: np.ndarray) -> Step:
        self.lab.Q1(float(action[0]))
        self.lab.Q2(float(action[1]))
        self.steps += 1
        self.lab.update(5 * self.steps)
        wanted = self.setpoints
        seen = self.read()
        return seen, -abs(seen[:2] - wanted).mean(), False, self.steps == HEATER_STEPS, {}


def heater_loops(rng: np.random.Generator) -> Controller:
    loops = NoisyPI(
        gain=rng.uniform(0.7, 2.5, 2),
        reset_steps=rng.uniform(100, 250, 2) / 5,
        limits=(0, 100),
        noise=2,
        rng=rng,
    )
    return lambda seen: loops(seen[2:] - seen[:2])


class Tank(gymnasium.Env):
    """A level, held by an outlet valve with a lag against a wandering inflow. As a historian's
    export would, the readings also hold the logged error and a sensor that has nothing to do with
    the loop."""

    NAMES = ("Ambient", "Error", "Level SP", "Inflow", "Level")
    observation_space = Box(-np.inf, np.inf, (5,))
    action_space = Box(0, 100, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.level, self.setpoint = self.np_random.uniform(35, 65, 2)
        self.inflow = 5.0
        self.opening = 50.0
        self.ambient = self.np_random.normal(20, 2)
        return self.read(), {}

    def read(self) -> np.ndarray:
        level = self.level + self.np_random.normal(0, 0.05)
        readings = [self.ambient, self.setpoint - level, self.setpoint, self.inflow, level]
        return np.array(readings, np.float32)

    def step(self, action: np.ndarray) -> Step:
        rng = self.np_random
        self.opening += (float(np.clip(action[0], 0, 100)) - self.opening) / 3
        outflow = 0.1 * self.opening * (self.level / 50) ** 0.5
        self.level = float(np.clip(self.level + 0.3 * (self.inflow - outflow), 0, 100))
        reward = -abs(self.level - self.setpoint)
        self.inflow += 0.02 * (5 - self.inflow) + rng.normal(0, 0.15)
        self.ambient += 0.002 * (20 - self.ambient) + rng.normal(0, 0.1)
        if rng.random() < 1 / 150:
            self.setpoint = rng.uniform(35, 65)
        return self.read(), reward, False, False, {}


def tank_loop(rng: np.random.Generator) -> Controller:
    loop = NoisyPI(gain=1.0, reset_steps=60, limits=(0, 100), noise=3, rng=rng, integral=50.0)
    return lambda seen: loop(-seen[1:2])


class Oven(gymnasium.Env):
    """A temperature with a dead time of 35 steps behind its burner, read by a noisy sensor."""

    DEAD_TIME = 35
    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Box(0, 100, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.temperature = 200.0
        self.burning = deque([50.0] * self.DEAD_TIME)
        self.setpoint = self.np_random.uniform(160, 240)
        return self.read(), {}

    def read(self) -> np.ndarray:
        return np.array([self.setpoint, self.np_random.normal(self.temperature, 0.2)], np.float32)

    def step(self, action: np.ndarray) -> Step:
        self.burning.append(float(np.clip(action[0], 0, 100)))
        self.temperature += (100 + 2 * self.burning.popleft() - self.temperature) / 30
        reward = -abs(self.temperature - self.setpoint)
        if self.np_random.random() < 1 / 200:
            self.setpoint = self.np_random.uniform(160, 240)
        return self.read(), reward, False, False, {}


def oven_loop(rng: np.random.Generator) -> Controller:
    gain = rng.uniform(0.05, 0.2)
    loop = NoisyPI(gain=gain, reset_steps=40, limits=(0, 100), noise=5, rng=rng, integral=50.0)
    return lambda seen: loop(seen[:1] - seen[1:])


HEATERS = FieldSet(
    logs=partial(record, Heaters(), heater_loops, 100),
    simulator=Heaters,
    score=lambda value: value / HEATER_STEPS,
    teacher=lambda seen, _: -abs(seen[:, :2] - seen[:, 2:]).mean(axis=1),
    names={"observation_names": ["T1", "T2", "SP1", "SP2"], "action_names": ["Q1", "Q2"]},
)
TANK = FieldSet(
    logs=partial(record, TimeLimit(Tank(), TANK_LOGGED_STEPS), tank_loop, 1),
    simulator=lambda: TimeLimit(Tank(), TANK_STEPS),
    score=lambda value: value / TANK_STEPS,
    teacher=lambda seen, _: -abs(seen[:, 1]),
    names={"observation_names": [*Tank.NAMES], "action_names": ["Valve"]},
    episode_return=lambda rewards: rewards.mean() * TANK_STEPS,
)
OVEN = FieldSet(
    logs=partial(record, TimeLimit(Oven(), OVEN_STEPS), oven_loop, 80),
    simulator=lambda: TimeLimit(Oven(), OVEN_STEPS),
    score=lambda value: value / OVEN_STEPS,
    teacher=lambda seen, _: -abs(seen[:, 0] - seen[:, 1]),
    names={"observation_names": ["Wanted", "Temperature"], "action_names": ["Burner"]},
)
