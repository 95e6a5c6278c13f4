"""NeoRL-2's logs and simulators (Gao et al., 2025). docs/experiments.md says how to get them."""

import importlib
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from benchmarks.field.sets import (
    Arrays,
    Controller,
    FieldSet,
    between,
    episode_ends,
    record,
    seed_globals,
)
from benchmarks.records import SHARED

ROCKET_EPISODES = 100


class InDoubles:
    """NumPy as the rocket's module sees it. Box2D refuses NumPy 2's float32 scalars."""

    float32 = np.float64

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def simulator(task: str, **options: Any) -> gymnasium.Env:
    importlib.import_module("neorl2")
    if task == "RocketRecovery":
        vars(importlib.import_module("neorl2.envs.rocketrecovery"))["np"] = InDoubles()
    return gymnasium.make(task, disable_env_checker=True, **options)


def score(task: str, value: float) -> float:
    info = importlib.import_module("neorl2.envs.info")
    return between(info.MIN_SCORES[task], info.MAX_SCORES[task])(value)


def published(file: str, episodes: int | None = None) -> Arrays:
    with np.load(SHARED / "neorl2" / file) as stored:
        logs = {
            "observations": stored["obs"],
            "actions": stored["action"],
            "next_observations": stored["next_obs"],
            "rewards": stored["reward"],
            "terminals": stored["done"] > 0,
            "timeouts": stored["truncated"] > 0,
        }
    steps = episode_ends(logs)[:episodes][-1]
    return {key: values[:steps] for key, values in logs.items()}


def pipe() -> gymnasium.Env:
    """Flow and set point alone. The valve's moves reach the flow 20 steps later."""
    seed = np.random.randint(2**31)  # Its first set point is drawn when it is made.
    return simulator("Pipeline", history_obs_fps=0, history_action_fps=0, seed=seed)


def pipe_controller(rng: np.random.Generator) -> Controller:
    """An action moves the valve, so a P controller integrates the error."""
    gain = rng.uniform(0.004, 0.015)
    return lambda seen: rng.normal(gain * (seen[1:] - seen[:1]), 0.3).clip(-1, 1)


def pipe_logs() -> Arrays:
    seed_globals(0)
    return record(pipe(), pipe_controller, 100)


def speed_within_the_limit(seen: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """SafetyHalfCheetah's reward. No logged step breaks its limit. A clip's last step has no next
    position, so it repeats the speed before it."""
    speeds = np.pad(np.diff(seen[:, 0]), (0, 1), "edge") / 0.05
    return np.where(speeds > 3.2096, -100, speeds - 0.1 * np.square(actions).sum(axis=1))


DMSD = FieldSet(
    logs=partial(published, "DMSD-high-100000-train.npz"),
    simulator=partial(simulator, "DMSD"),
    score=partial(score, "DMSD"),
    teacher=lambda seen, _: -np.log(abs(seen[:, :2] - seen[:, 4:]) + 0.01).sum(axis=1),
    episodes=200,
)
ROCKET = FieldSet(
    logs=partial(published, "RocketRecovery-high-20000-val.npz", ROCKET_EPISODES),
    simulator=partial(simulator, "RocketRecovery"),
    score=partial(score, "RocketRecovery"),
    episodes=200,
)
SAFETY_CHEETAH = FieldSet(
    logs=partial(published, "SafetyHalfCheetah-high-100000-train.npz"),
    simulator=partial(simulator, "SafetyHalfCheetah"),
    score=partial(score, "SafetyHalfCheetah"),
    teacher=speed_within_the_limit,
    episodes=20,
)
PIPE = FieldSet(
    logs=pipe_logs,
    simulator=pipe,
    score=partial(score, "Pipeline"),
    teacher=lambda seen, _: (2 - abs(seen[:, 0] - seen[:, 1]) / 100) ** 2,
    names={"observation_names": ["Flow", "Wanted flow"], "action_names": ["Valve move"]},
)
