"""People's demonstrations, and tasks whose episodes end on success."""

import importlib
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

import lease_envs
from benchmarks.field.plants import Step
from benchmarks.field.sets import Arrays, Controller, FieldSet, record
from benchmarks.records import SHARED

DOCK_STEPS = 120


class BestCoverage(gymnasium.Wrapper):
    """PushT, whose return is the best coverage that the episode reached."""

    def __init__(self) -> None:
        importlib.import_module("gym_pusht")
        super().__init__(gymnasium.make("gym_pusht/PushT-v0", disable_env_checker=True))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        self.best = 0.0
        return self.env.reset(seed=seed)

    def step(self, action: np.ndarray) -> Step:
        observation, coverage, terminated, truncated, info = self.env.step(action)
        gain = max(float(coverage) - self.best, 0)
        self.best += gain
        return observation, gain, terminated, truncated, info


def pusht() -> Arrays:
    """Diffusion Policy's 206 human episodes. A step's reward is the coverage of its state."""
    data = lease_envs.load_dataset(SHARED / "real-logs/pusht/pusht_lowdim.zarr.zip")
    scene: Any = BestCoverage().unwrapped
    scene.reset(seed=0)

    def coverage(state: np.ndarray) -> float:
        scene.block.angle = float(state[4])  # First, since turning the block moves it.
        scene.block.position = state[2:4].tolist()
        return min(scene._get_coverage() / scene.success_threshold, 1)

    return {
        "observations": data.observations,
        "actions": data.actions,
        "rewards": np.array([coverage(state) for state in data.observations]),
        "terminals": data.terminations,
        "timeouts": data.truncations,
    }


def lander() -> gymnasium.Env:
    return gymnasium.make("LunarLander-v3", continuous=True, disable_env_checker=True)


def lander_pilot(rng: np.random.Generator) -> Controller:
    """Gymnasium's own heuristic, with action noise whose size varies between episodes."""
    heuristic = importlib.import_module("gymnasium.envs.box2d.lunar_lander").heuristic
    env = lander()
    noise = rng.uniform(0.1, 0.8)
    return lambda seen: rng.normal(heuristic(env, seen), noise).clip(-1, 1)


class Dock(gymnasium.Env):
    """A boat that drifts, and whose episode ends when it reaches the dock at the origin. A step
    costs its distance from there."""

    observation_space = Box(-np.inf, np.inf, (4,))
    action_space = Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        bearing = self.np_random.uniform(0, 2 * np.pi)
        self.place = self.np_random.uniform(2, 4) * np.array([np.cos(bearing), np.sin(bearing)])
        self.speed = np.zeros(2)
        self.steps = 0
        return self.read(), {}

    def read(self) -> np.ndarray:
        return np.concatenate([self.place, self.speed], dtype=np.float32)

    def step(self, action: np.ndarray) -> Step:
        self.speed += 0.2 * (action.clip(-1, 1) - self.speed)
        self.place += 0.1 * self.speed
        self.steps += 1
        distance = float(np.linalg.norm(self.place))
        return self.read(), -distance, distance < 0.3, self.steps == DOCK_STEPS, {}


def skipper(rng: np.random.Generator) -> Controller:
    """Make a pilot who aims beside the dock, by a distance that varies between episodes."""
    aim = rng.normal(0, 0.5, 2)
    gain = rng.uniform(0.1, 0.6)
    return lambda seen: rng.normal(gain * (aim - seen[:2]), 0.3).clip(-1, 1)


PUSHT = FieldSet(logs=pusht, simulator=BestCoverage, episode_return=np.max)
LANDER = FieldSet(logs=lambda: record(lander(), lander_pilot, 100), simulator=lander)
DOCK = FieldSet(
    logs=partial(record, Dock(), skipper, 150),
    simulator=Dock,
    teacher=lambda seen, _: -np.linalg.norm(seen[:, :2], axis=1),
    episodes=200,
    segment_length=20,
)
