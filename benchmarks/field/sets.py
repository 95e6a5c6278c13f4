"""What a set of the field benchmark is, and how one is recorded from a simulator."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

import lease_envs

Arrays = dict[str, np.ndarray]
Controller = Callable[[np.ndarray], np.ndarray]
"""One observation to one action. It may keep state, and serves one episode."""


@dataclass(frozen=True)
class Change:
    """How a plant differs from the one that was logged."""

    gain: float = 1.0
    """Multiplies the process gain."""
    load: float = 0.0
    """A constant disturbance at the actuator, as a share of its range."""
    dead_time: float = 1.0
    """Multiplies the dead time. A plant without any gets one step if this is above 1."""

    def delay(self, nominal: int) -> int:
        return nominal if self.dead_time == 1 else max(round(nominal * self.dead_time), 1)


UNCHANGED = Change()
CHANGES = {
    "unchanged": UNCHANGED,
    "gain -25%": Change(gain=0.75),
    "gain +25%": Change(gain=1.25),
    "load": Change(load=-0.1),
    "dead time +50%": Change(dead_time=1.5),
}


@dataclass(frozen=True)
class Tuning:
    """A family of conventional controllers, and the box in which to search for the best."""

    controller: Callable[..., Controller]
    """Takes a value for each of `bounds`, by name."""
    bounds: Mapping[str, tuple[float, float]]
    episodes: int = 20
    """How many real episodes score one point of the search."""


@dataclass(frozen=True)
class Baselines:
    """What a policy is compared with on a set of ordinary operation."""

    present: Callable[[np.random.Generator], Controller]
    """Makes the controller that produced the logs."""
    tuning: Tuning
    changed: Callable[[Change], gymnasium.Env] | None = None
    """For a plant with a set point: makes its changed versions."""


class OnePerEpisode:
    """A batched policy that runs a new controller in each episode."""

    def __init__(
        self, new_controller: Callable[[np.random.Generator], Controller], seed: int
    ) -> None:
        self._new_controller = new_controller
        self._seed = seed
        self.reset()

    def reset(self) -> None:
        self._controllers: list[Controller] = []

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        if not self._controllers:
            rngs = np.random.default_rng(self._seed).spawn(len(observations))
            self._controllers = [*map(self._new_controller, rngs)]
        pairs = zip(self._controllers, observations, strict=True)
        return np.array([controller(seen) for controller, seen in pairs], np.float32)


@dataclass(frozen=True)
class FieldSet:
    logs: Callable[[], Arrays]
    """With D4RL's keys. Only the scripted teacher and the logs' own score see `rewards`."""
    simulator: Callable[[], gymnasium.Env]
    score: Callable[[float], float] = float
    """Converts a mean return to the set's score."""
    names: Mapping[str, list[str]] = field(default_factory=dict)
    """`observation_names` and `action_names`, as a table's header would give them."""
    episode_return: Callable[[np.ndarray], float] = np.sum
    """Computes a logged episode's return from its rewards, as the simulator would."""
    episodes: int = 50
    """How many real episodes score a policy."""
    segment_length: int = 50
    labels: int = 100
    mistakes: int = 15
    """How many of the labels are reversed."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Options for the build: a loop's actuator limits, or what spoils a set on purpose."""
    teacher: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    """The rewards of a clip's readings and actions, by which a check is answered."""
    baselines: Baselines | None = None
    """Only the sets of ordinary operation have them."""
    test_sizes: Mapping[str, float] | None = None
    """If they are given, the plant test that `plan_test` plans is run, and the build updated."""

    def real_score(self, policy: Any, seed: int) -> float:
        seed_globals(seed)
        envs = [self.simulator() for _ in range(self.episodes)]
        return self.score(float(lease_envs.episode_returns(policy, envs, seed).mean()))

    def logged_score(self, logs: Arrays) -> float:
        episodes = np.split(logs["rewards"], episode_ends(logs)[:-1])
        return self.score(float(np.mean([self.episode_return(rewards) for rewards in episodes])))


def seed_globals(seed: int) -> None:
    """Some simulators ignore the seed that `reset` is given."""
    random.seed(seed)
    np.random.seed(seed)


def episode_ends(logs: Arrays) -> np.ndarray:
    return np.flatnonzero(logs["terminals"] | logs["timeouts"]) + 1


def between(least: float, greatest: float) -> Callable[[float], float]:
    """The score that is 0 at the return `least`, and 100 at `greatest`."""
    return lambda value: 100 * (value - least) / (greatest - least)


def record(
    env: gymnasium.Env,
    new_controller: Callable[[np.random.Generator], Controller],
    episodes: int,
    seed: int = 0,
) -> Arrays:
    seed_globals(0)
    rng = np.random.default_rng(0)
    steps = []
    for episode in range(episodes):
        observation, _ = env.reset(seed=seed + episode)
        controller = new_controller(rng)
        ended = False
        while not ended:
            action = np.asarray(controller(observation), env.action_space.dtype)[()]
            successor, reward, terminated, truncated, _ = env.step(action)
            steps.append(
                {
                    "observations": observation,
                    "actions": action,
                    "next_observations": successor,
                    "rewards": float(reward),
                    "terminals": bool(terminated),
                    "timeouts": bool(truncated),
                }
            )
            observation = successor
            ended = terminated or truncated
    return {key: np.array([step[key] for step in steps]) for key in steps[0]}


@dataclass
class NoisyPI:
    """A PI loop with anti-windup, and with test noise of size `noise` on its output."""

    gain: Any
    reset_steps: Any
    limits: tuple[float, float]
    noise: float
    rng: np.random.Generator
    integral: Any = 0.0

    def __call__(self, error: np.ndarray) -> np.ndarray:
        self.integral = np.clip(self.integral + self.gain * error / self.reset_steps, *self.limits)
        return np.clip(self.rng.normal(self.gain * error + self.integral, self.noise), *self.limits)
