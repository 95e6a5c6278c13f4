"""Whole episodes inside the world model, and calibrating its noise against the logs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

from lease_envs.data.transitions import Transitions
from lease_envs.learning.cloning import Imitator
from lease_envs.learning.devices import CPU, hidden_type
from lease_envs.learning.rewards.reward import Reward
from lease_envs.learning.training import with_hidden_type
from lease_envs.learning.world import WorldModel

MAX_HORIZON = 2000
NOISE_SCALES = np.array([0, 0.3, 0.6, 1], np.float32)
CALIBRATION_EPISODES = 60


@dataclass(frozen=True)
class Episodes:
    """Learned returns and lengths, both within the horizon."""

    returns: np.ndarray
    lengths: np.ndarray


def horizon_of(data: Transitions, limit: int) -> int:
    """The time limit, unless nine logged episodes in ten were cut off sooner: the logs then show
    little of what comes later."""
    lengths = np.where(data.terminations[data.episode_ends - 1], limit, data.episode_lengths)
    return int(min(np.quantile(lengths, 0.9, method="higher"), limit, MAX_HORIZON))


def logged_episodes(
    data: Transitions, reward: Reward, episodes: np.ndarray, horizon: int
) -> Episodes:
    """One that was cut off before the horizon is taken to go on as it went."""
    returns, lengths = np.zeros((2, len(episodes)))
    for index, episode in enumerate(episodes):
        start, length = data.episode_starts[episode], min(data.episode_lengths[episode], horizon)
        rows = slice(start, start + length)
        lengths[index] = length if data.terminations[rows][-1] else horizon
        returns[index] = reward(data.observations[rows], data.actions[rows]).mean() * lengths[index]
    return Episodes(returns, lengths)


@torch.no_grad()
def imagine(
    world: WorldModel,
    starts: np.ndarray,
    act: Callable[[np.ndarray, np.ndarray], np.ndarray],
    horizon: int,
    rng: np.random.Generator,
    device: torch.device = CPU,
) -> Episodes:
    """One episode from each of `starts`. `act` gets all observations [N, O] and which episodes are
    still running [N]; the actions [N, A] that it gives for the others do not count."""
    world = world.convert(lambda array: torch.tensor(array, device=device))
    dynamics = with_hidden_type(world.dynamics, hidden_type("auto", device))
    world = replace(world, dynamics=dynamics, noise=torch.tensor(world.noise, device=device))
    generator = torch.Generator(device).manual_seed(int(rng.integers(2**63)))
    states, running = torch.tensor(starts, device=device), np.ones(len(starts), bool)
    returns, lengths = np.zeros((2, len(starts)))
    for _ in range(horizon):
        actions = torch.tensor(
            act(states.cpu().numpy(), running), dtype=torch.float32, device=device
        )
        states, rewards, ended, *_ = world.step(states, actions, generator)
        returns += rewards.cpu().numpy() * running
        lengths += running
        running = running & ~ended.cpu().numpy()
        if not running.any():
            break
    return Episodes(returns, lengths)


def calibrate(
    world: WorldModel,
    imitator: Imitator,
    episodes: np.ndarray,
    horizon: int,
    by: Literal["returns", "lengths"],
    rng: np.random.Generator,
    device: torch.device = CPU,
) -> float:
    """The largest share of the predicted noise under which imitating `episodes` does as well in the
    model as they did in the logs; failing that, the share that comes nearest.

    Most of that noise stands for the model's own error. Drawn afresh at every step, it knocks a
    robot over far more often than the real one falls.
    """
    data, count = imitator.data, CALIBRATION_EPISODES
    target = getattr(
        logged_episodes(data, world.reward, rng.permutation(episodes)[:500], horizon), by
    )
    chosen = np.repeat(np.resize(rng.permutation(episodes), count), len(NOISE_SCALES))
    world = replace(world, noise=np.tile(NOISE_SCALES, count)[:, None])
    starts = data.observations[data.episode_starts[chosen]]
    found = imagine(world, starts, lambda x, _: imitator(x, chosen, rng), horizon, rng, device)
    means = getattr(found, by).reshape(count, -1).mean(axis=0)
    scales = np.linspace(1, 0, 21)
    gaps = abs(np.interp(scales, NOISE_SCALES, means) - target.mean())
    return round(float(scales[np.argmax(gaps <= gaps.min() + 0.005 * abs(target).mean())]), 2)
