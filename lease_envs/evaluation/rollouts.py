"""Whole episodes, logged or rolled out in a model, and calibrating that model's noise."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from lease_envs.base.console import progress
from lease_envs.base.devices import CPU, hidden_type, with_hidden_type
from lease_envs.data.transitions import Transitions
from lease_envs.dynamics.changed_plants import ChangedPlants, PlantChanges
from lease_envs.dynamics.world_model import WorldModel
from lease_envs.policies.cloning import Imitator
from lease_envs.rewards.reward import scale_and_offset

MAX_EPISODE_STEPS = 2000
NOISE_SCALES = np.array([0, 0.3, 0.6, 1], np.float32)
CALIBRATION_EPISODES = 60
PROBE_EVERY = 10
LAST_SHARE = 0.1


@dataclass(frozen=True)
class Episodes:
    """N episodes of at most T steps. The values past an episode's length are padding."""

    returns: np.ndarray
    """[N], under the learned reward."""
    lengths: np.ndarray
    observations: np.ndarray
    """[N, T, O]: the readings, without their history."""
    actions: np.ndarray
    """[N, T, A]"""
    steps: np.ndarray
    """[N, T]: which steps were taken."""
    succeeded: np.ndarray
    """[N]"""
    probes: np.ndarray | None = None
    """A sample of one rollout step in `PROBE_EVERY`, with its history and its action."""
    extremes: np.ndarray | None = None
    """[N, 2, F]: the least and the greatest value of each of the reward's inputs, in a rollout."""

    def only(self, rows: np.ndarray) -> Self:
        """Return some of the episodes, without their probes."""
        parts = {name: value for name, value in vars(self).items() if name != "probes"}
        return type(self)(**{name: a[rows] for name, a in parts.items() if a is not None})


def judged_length(data: Transitions, limit: int) -> int:
    """Return the evaluation horizon: the time limit, unless 90% of episodes were truncated sooner.

    The logs then show too little of what comes later.
    """
    lengths = np.where(data.terminations[data.episode_ends - 1], limit, data.episode_lengths)
    return int(min(np.quantile(lengths, 0.9, method="higher"), limit, MAX_EPISODE_STEPS))


def logged_episodes(
    data: Transitions,
    world: WorldModel,
    episodes: np.ndarray,
    length: int,
    takeover_reward: float = 0.0,
) -> Episodes:
    """Collect logged episodes, and extrapolate any that was truncated before `length`.

    Its missing steps earn the mean reward of its `LAST_SHARE`. Recording often stops once a goal is
    reached, so the mean of the whole episode would let any policy win by staying there.

    A step of a trial at which operators had taken over earns `takeover_reward`.
    """
    counts = np.minimum(data.episode_lengths[episodes], length)
    steps = np.arange(counts.max(initial=1)) < counts[:, None]
    last = data.episode_starts[episodes] + counts - 1
    rows = np.minimum(
        data.episode_starts[episodes, None] + np.arange(steps.shape[1]), last[:, None]
    )
    rewards = np.zeros(steps.shape)
    rewards[steps] = world.logged_rewards(data, rows[steps])
    if data.taken_over is not None:
        rewards[steps & data.taken_over[rows]] = takeover_reward
    ended = data.terminations[last]
    lengths = np.where(ended, counts, length)
    is_late = steps & (np.arange(steps.shape[1]) >= ((1 - LAST_SHARE) * counts[:, None]) // 1)
    all_succeed = world.ends.reason == "success"
    return Episodes(
        returns=rewards.sum(axis=1) + (lengths - counts) * rewards.mean(axis=1, where=is_late),
        lengths=lengths.astype(float),
        observations=data.readings[rows],
        actions=data.actions[rows],
        steps=steps,
        succeeded=ended & (all_succeed | (data.end_reasons[episodes] == "succeeded")),
    )


def valuations(episodes: Episodes, world: WorldModel, data: Transitions, length: int) -> np.ndarray:
    """Return the returns [valuations, N], under each possible reason for terminations.

    If the reason is unknown, a termination is valued both as a failure and as a success. Each step
    that it forgoes then counts as it would under that reason's reward transform.
    """
    if world.ends.reason != "unknown":
        return episodes.returns[None]
    usual = world.logged_rewards(data, data.spread_rows(10_000))
    transforms = (scale_and_offset(usual, name) for name in ("positive", "negative"))
    zeros = [-offset / scale for scale, offset in transforms]
    return episodes.returns + np.outer(zeros, length - episodes.lengths)


@torch.no_grad()
@threadpool_limits.wrap(limits=1, user_api="blas")  # NumPy's threads would compete with torch's.
def imagine(
    world: WorldModel,
    data: Transitions,
    episodes: np.ndarray,
    act: Callable[[np.ndarray], np.ndarray],
    *,
    length: int,
    seed: int,
    device: torch.device = CPU,
    changes: PlantChanges | None = None,
) -> Episodes:
    """Roll out one episode from the start of each logged one, replaying its disturbances.

    `act` gets all rows at every step. An episode that has ended keeps its last observation.
    """
    world = world.convert(lambda array: torch.tensor(array, device=device))
    dynamics = with_hidden_type(world.dynamics, hidden_type("auto", device))
    world = replace(world, dynamics=dynamics, noise=torch.tensor(world.noise, device=device))
    generator = torch.Generator(device).manual_seed(seed)
    rows: torch.Tensor | None = torch.tensor(data.episode_starts[episodes], device=device)
    states = torch.tensor(data.observations[data.episode_starts[episodes]], device=device)
    plants: WorldModel | ChangedPlants = world
    if changes is not None:
        tensors = (None if a is None else torch.tensor(a, device=device) for a in changes)
        plants = ChangedPlants(world, states, PlantChanges(*tensors))
    least, greatest = np.array(np.inf), np.array(-np.inf)
    running = np.ones(len(episodes), bool)
    succeeded = np.zeros(len(episodes), bool)
    returns = np.zeros(len(episodes))
    observations = []
    actions = []
    probes = []
    steps: list[np.ndarray] = []
    while running.any() and len(steps) < length:
        seen = states.cpu().numpy()
        wanted = torch.tensor(act(seen.copy()), dtype=torch.float32, device=device)
        step = plants.step(states, wanted, generator, rows=rows)
        observations.append(seen[:, : len(data.channels.readings)].copy())
        actions.append(step.transition.actions.cpu().numpy())
        probed = running & ((np.arange(len(running)) + len(steps)) % PROBE_EVERY == 0)
        taken = np.hstack([seen, actions[-1]])
        probes.append(taken[probed])
        inputs = np.where(running[:, None], world.reward.model_inputs(taken), np.nan)
        least, greatest = np.fmin(least, inputs), np.fmax(greatest, inputs)
        steps.append(running)
        returns += step.rewards.cpu().numpy() * running
        ended = step.terminations.cpu().numpy() & running
        if world.ends.reason in ("success", "both") and ended.any():
            succeeded |= ended & ~world.ends.failed(step.observations).cpu().numpy()
        running = running & ~ended
        states = torch.where(
            torch.tensor(running, device=device)[:, None], step.observations, states
        )
        rows = step.transition.rows
    return Episodes(
        returns=returns,
        lengths=np.sum(steps, axis=0, dtype=float),
        observations=np.stack(observations, axis=1),
        actions=np.stack(actions, axis=1),
        steps=np.stack(steps, axis=1),
        succeeded=succeeded,
        probes=np.vstack(probes),
        extremes=np.stack([least, greatest], axis=1),
    )


def unbound(world: WorldModel, data: Transitions) -> WorldModel:
    """Return the model for the logging controller, which the user's action limits did not bind."""
    data = data.with_logged_limits()
    return replace(world, action_low=data.action_low, action_high=data.action_high)


def calibrate(
    world: WorldModel,
    imitator: Imitator,
    episodes: np.ndarray,
    *,
    length: int,
    by: Literal["returns", "lengths"],
    rng: np.random.Generator,
    device: torch.device = CPU,
) -> float:
    """Find the largest noise scale at which the cloned logging policy does as well as the logs.

    If there is none, the closest is returned. Most of the predicted noise stands for the model's
    own error. Drawn afresh at every step, it would knock a robot over far more often than the real
    one falls.
    """
    data = imitator.data
    target = getattr(logged_episodes(data, world, rng.permutation(episodes)[:500], length), by)
    chosen = np.repeat(
        np.resize(rng.permutation(episodes), CALIBRATION_EPISODES), len(NOISE_SCALES)
    )
    with progress(None, "Calibrating the noise", total=length) as bar:

        def act(observations: np.ndarray) -> np.ndarray:
            bar.update()
            return imitator(observations, chosen, rng)

        noise = np.tile(NOISE_SCALES, CALIBRATION_EPISODES)[:, None]
        noisy = replace(unbound(world, data), noise=noise)
        seed = int(rng.integers(2**63))
        found = imagine(noisy, data, chosen, act, length=length, seed=seed, device=device)
    means = getattr(found, by).reshape(CALIBRATION_EPISODES, -1).mean(axis=0)
    scales = np.linspace(1, 0, 21)
    gaps = abs(np.interp(scales, NOISE_SCALES, means) - target.mean())
    return round(float(scales[np.argmax(gaps <= gaps.min() + 0.005 * abs(target).mean())]), 2)
