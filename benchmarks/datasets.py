"""The logs that the judge and `improve` are measured on, each with its real simulator."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import gymnasium
import h5py
import numpy as np

import lease_envs
from benchmarks.records import SHARED
from lease_envs import TASKS, Build

Act = Callable[[np.ndarray], np.ndarray]
Arrays = dict[str, np.ndarray]
KEYS = ("observations", "actions", "next_observations", "rewards", "terminals", "timeouts")


def record(env: gymnasium.Env, controller: Callable[[int], Act], steps: int) -> Arrays:
    """Whole episodes until there are `steps` steps. `controller` gives each episode's policy."""
    rows: list[tuple] = []
    episode = 0
    while len(rows) < steps:
        (observation, _) = env.reset(seed=episode)
        act = controller(episode)
        ended = False
        while not ended:
            action = act(observation[None])[0]
            successor, reward, terminated, truncated, _ = env.step(action)
            rows.append((observation, action, successor, reward, terminated, truncated))
            observation = successor
            ended = terminated or truncated
        episode += 1
    return dict(zip(KEYS, map(np.array, zip(*rows, strict=True)), strict=True))


def swing_up(observations: np.ndarray) -> np.ndarray:
    """Pendulum's torque: pump energy, then balance."""
    cos, sin, spin = observations.T
    pump = -spin * (spin**2 / 30 + cos - 1) * 10
    return np.where(cos > 0.85, -10 * sin - 2 * spin, pump).clip(-2, 2)[:, None]


def pendulum() -> Arrays:
    """The controller is out of order in two episodes of three."""
    rng = np.random.default_rng(0)

    def controller(episode: int) -> Act:
        gain, noise = (1, 0.3) if episode % 3 == 0 else (0, 1.5)
        return lambda x: rng.normal(gain * swing_up(x), noise).clip(-2, 2)

    return record(gymnasium.make("Pendulum-v1"), controller, 18_000)


def cartpole() -> Arrays:
    """Two episodes of three are random, and the third balances, but for one step in ten."""
    rng = np.random.default_rng(0)

    def controller(episode: int) -> Act:
        slips = 0.1 if episode % 3 == 0 else 1
        return lambda x: np.where(
            rng.random(len(x)) < slips, rng.integers(2, size=len(x)), x @ [0.1, 0.5, 3, 1] > 0
        )

    return record(gymnasium.make("CartPole-v1"), controller, 15_000)


def d4rl_policy(robot: str) -> Arrays:
    """200,000 steps from the policy behind D4RL's medium file, with its own action noise."""
    with h5py.File(SHARED / f"d4rl-slices/{robot}_medium-v2.hdf5") as file:
        stored = file["metadata/policy"]
        layers = {k: (v["weight"][()].T, v["bias"][()]) for k, v in stored.items() if "fc" in k}
    rng = np.random.default_rng(0)

    def act(x: np.ndarray) -> np.ndarray:
        for name in ("fc0", "fc1"):
            x = np.maximum(x @ layers[name][0] + layers[name][1], 0)
        mean, log_std = (x @ layers[k][0] + layers[k][1] for k in ("last_fc", "last_fc_log_std"))
        return np.tanh(rng.normal(mean, np.exp(log_std.clip(-20, 2))))

    return record(lease_envs.make_simulator(f"{robot}-medium"), lambda _: act, 200_000)


class UMaze(gymnasium.Wrapper):
    """PointMaze's U-maze from one end to the other, observed as place and speed. A step costs its
    straight distance from the goal, so the way there first leads through worse places. Logs begin
    `anywhere` along the way."""

    CORNERS = np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])
    WAY = np.concatenate([np.linspace(a, b, 40) for a, b in pairwise(CORNERS)])

    def __init__(self, anywhere: bool = False) -> None:
        import gymnasium_robotics  # noqa: F401

        super().__init__(gymnasium.make("PointMaze_UMaze-v3", max_episode_steps=300))
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
        self.anywhere = anywhere

    def progress(self, place: np.ndarray) -> float:
        return float(np.square(self.WAY - place[:2]).sum(1).argmin() / (len(self.WAY) - 1))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        self.env.reset(seed=seed)
        rng, inner = self.np_random, self.unwrapped.point_env  # type: ignore[attr-defined]
        place = (rng.choice(self.WAY) if self.anywhere else self.WAY[0]) + rng.uniform(
            -0.25, 0.25, 2
        )
        inner.set_state(place, np.zeros(2))
        self.first = self.progress(place)
        self.arrived = False
        return np.concatenate([place, [0, 0]]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        found, _, _, truncated, _ = self.env.step(action)
        share = self.progress(observation := found["observation"])
        distance = float(np.linalg.norm(observation[:2] - self.WAY[-1]))
        self.arrived |= distance < 0.45
        strayed = self.anywhere and abs(share - self.first) > 0.15
        return observation, -distance, False, truncated or strayed, {}


def maze() -> Arrays:
    """Wandering in either direction, cut off before it has covered a third of the way."""
    rng = np.random.default_rng(0)

    def controller(_: int) -> Act:
        drift = rng.normal(0, 0.5, 2)

        def act(x: np.ndarray) -> np.ndarray:
            drift[:] = 0.95 * drift + rng.normal(0, 0.2, 2)
            return (drift + rng.normal(0, 0.3, (1, 2)) - 0.2 * x[:, 2:]).clip(-1, 1)

        return act

    return record(UMaze(anywhere=True), controller, 50_000)


@dataclass(frozen=True)
class Logs:
    name: str
    task: str | None = None
    """Whose simulator and reference scores apply."""
    arrays: Callable[[], Any] | None = None
    """None for a task's bundled data."""
    env: Callable[[], gymnasium.Env] | None = None
    hide_task: bool = False
    """Build without the task, so that the termination rule is learned."""
    segment_length: int = 50

    def build(self, seed: int) -> Build:
        """From 100 scripted labels, 15% of them wrong. A build that exists is reused."""
        name = f"bench-{self.name}-{seed}"
        task = None if self.hide_task else self.task
        return lease_envs.build(
            name,
            self.arrays and self.arrays(),
            task=task,
            seed=seed,
            mistake_rate=0.15,
            segment_length=self.segment_length,
        )

    def simulator(self) -> gymnasium.Env:
        return self.env() if self.env else lease_envs.make_simulator(str(self.task))

    def score(self, returns: float) -> float:
        """D4RL's scale for its robots. Pendulum has 0 at -1,200 and 100 at -150; CartPole counts
        steps, and the maze arrivals in 20 episodes."""
        if self.name == "pendulum":
            return 100 * (returns + 1200) / 1050
        return TASKS[self.task].robot.score(returns) if self.task else returns

    def real_score(self, policy: Act, episodes: int, seed: int) -> float:
        envs: list[Any] = [self.simulator() for _ in range(episodes)]
        returns = lease_envs.episode_returns(policy, envs, seed)
        if self.name == "maze":
            return 20 * float(np.mean([env.arrived for env in envs]))
        return self.score(float(returns.mean()))

    def logged_score(self, build: Build) -> float:
        assert build.true_rewards is not None
        return self.score(build.true_rewards.sum(dtype=float) / len(build.data.episode_lengths))


_ALL = [
    *(Logs(name, name) for name, task in TASKS.items() if task.bundled_policies),
    Logs(
        "hopper-no-task",
        "hopper-medium",
        partial(lease_envs.load_task_data, "hopper-medium"),
        hide_task=True,
    ),
    *(
        Logs(f"{r}-d4rl-policy", f"{r}-medium", partial(d4rl_policy, r))
        for r in ("hopper", "halfcheetah")
    ),
    Logs("pendulum", None, pendulum, partial(gymnasium.make, "Pendulum-v1")),
    Logs("cartpole", None, cartpole, partial(gymnasium.make, "CartPole-v1"), segment_length=10),
    Logs("maze", None, maze, UMaze, segment_length=20),
]
LOGS = {logs.name: logs for logs in _ALL}
