"""The learned world, for a batch of arrays or of tensors."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from lease_envs.base.arrays import Array, map_arrays, namespace
from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Act, Transitions
from lease_envs.learning.dynamics import Dynamics
from lease_envs.learning.rewards.reward import Reward


class Step(NamedTuple):
    """One step of N episodes. The uncertainties are None unless they were asked for."""

    observations: Array
    rewards: Array
    terminations: Array
    dynamics_uncertainty: Array | None = None
    reward_uncertainty: Array | None = None


class Rollout(NamedTuple):
    """T steps of N episodes. An episode's rows go on past its termination, and mean nothing."""

    observations: np.ndarray
    """[N, T + 1, O]"""
    actions: np.ndarray
    """[N, T, A], as clipped to the bounds."""
    terminations: np.ndarray
    """[N, T]"""
    in_bounds: np.ndarray
    """[N, T]: false where the action was not finite or the prediction had to be held in range."""


@dataclass(frozen=True)
class WorldModel:
    """Dynamics, reward and termination rule, in the data's own units."""

    dynamics: Dynamics
    reward: Reward
    terminated: Callable[[Array], Array]
    action_low: Array
    action_high: Array

    def convert(self, convert: Callable[[Array], Array]) -> Self:
        """The same world on other arrays, such as tensors on a GPU."""
        rule = self.terminated
        return type(self)(
            map_arrays(self.dynamics, convert),
            replace(self.reward, model=map_arrays(self.reward.model, convert)),
            map_arrays(rule, convert) if is_dataclass(rule) else rule,
            convert(self.action_low),
            convert(self.action_high),
        )

    def step(self, observations: Array, actions: Array, rng: Any, uncertain: bool = False) -> Step:
        """From float32 observations [N, O] and actions [N, A], each row by a random elite.

        `rng` is NumPy's generator for arrays, and torch's for tensors.
        """
        inputs, successors, uncertainty = self._predict(observations, actions, rng, uncertain)
        successors = clip(successors, self.dynamics.low, self.dynamics.high)
        spread = self.reward.uncertainty(inputs) if uncertain else None
        rewards, ended = self.reward.of(inputs), self.terminated(successors)
        return Step(successors, rewards, ended, uncertainty, spread)

    def rollout(
        self, starts: np.ndarray, policy: Act, steps: int, rng: np.random.Generator
    ) -> Rollout:
        """Follow `policy`, from observations [N, O] to actions [N, A], from each of `starts`."""
        states, rows = [np.asarray(starts, np.float32)], []
        for _ in range(steps):
            actions = np.asarray(policy(states[-1].copy()), np.float32)
            if actions.shape != (expected := (len(starts), len(self.action_low))):
                raise LeaseError(
                    f"The policy returned shape {actions.shape} for a batch of observations. "
                    f"It must return one action for each, shape {expected}."
                )
            inputs, successors, _ = self._predict(states[-1], actions, rng, False)
            states.append(clip(successors, self.dynamics.low, self.dynamics.high))
            sound = np.isfinite(actions).all(axis=1) & (states[-1] == successors).all(axis=1)
            rows.append((inputs[:, -expected[1] :], self.terminated(states[-1]), sound))
        return Rollout(*(np.stack(column, 1) for column in (states, *zip(*rows, strict=True))))

    def errors_by_horizon(
        self, data: Transitions, rows: np.ndarray, horizon: int = 100
    ) -> tuple[np.ndarray, np.ndarray]:
        """Replay the logged actions from some of `rows`, and compare with the log.

        Returns two errors for each step ahead, up to `horizon` or as far as half the rollouts
        reach: the model's, and that of guessing that nothing changes. Each is the median over
        rollouts of the root mean square over dimensions, in standard deviations of the data.
        """
        rng = np.random.default_rng(0)
        rows = rng.choice(rows, min(len(rows), 500), replace=False)
        ends = data.episode_ends[np.searchsorted(data.episode_ends, rows, side="right")]
        room = ends - rows - ~data.has_next[ends - 1]
        horizon = min(horizon, int(np.median(room)))
        steps = rows[room >= horizon, None] + np.arange(horizon)
        starts, actions = data.observations[steps[:, 0]], iter(data.actions[steps.T])
        states = self.rollout(starts, lambda _: next(actions), horizon, rng).observations
        scale, logged = self.dynamics.input_std[: starts.shape[1]], data.next_observations[steps]
        model, still = (
            np.median(np.sqrt(np.mean(((guess - logged) / scale) ** 2, axis=-1)), axis=0)
            for guess in (states[:, 1:], states[:, :1])
        )
        return model, still

    @cached_property
    def _elites(self) -> list[Dynamics]:
        return [self.dynamics.subset(index) for index in range(self.dynamics.size)]

    def _predict(
        self, observations: Array, actions: Array, rng: Any, uncertain: bool
    ) -> tuple[Array, Array, Array | None]:
        """The models' inputs, next observations not yet held in range, and their uncertainty."""
        xp, dynamics, count = namespace(actions), self.dynamics, len(actions)
        inputs = xp.concatenate([observations, clip(actions, self.action_low, self.action_high)], 1)
        random = {} if xp is np else {"generator": rng, "device": inputs.device}
        every = dynamics.gaussian(inputs) if uncertain else None
        if xp is np and count == 1:
            mean, log_variance = self._elites[int(rng.random() * dynamics.size)].gaussian(inputs)
        else:
            # Each elite owns an equal run of slots, and row i takes slot order[i], so one stacked
            # pass sends each row through its own elite alone.
            share = -(-count // dynamics.size)
            order = (rng.permutation if xp is np else xp.randperm)(share * dynamics.size, **random)
            slots = order[:count]
            if every is None:
                dealt = inputs[order.argsort() % count].reshape(dynamics.size, share, -1)
                found, places = dynamics.gaussian(dealt), slots % share
            else:
                found, places = every, xp.ones_like(slots).cumsum(0) - 1
            mean, log_variance = (part[slots // share, places] for part in found)
        shape = mean.shape
        noise = rng.standard_normal(shape, np.float32) if xp is np else xp.randn(shape, **random)
        successors = dynamics.advance(observations, mean + xp.exp(0.5 * log_variance) * noise)
        return inputs, successors, dynamics.uncertainty(*every) if every else None


def clip(x: Array, low: Array, high: Array) -> Array:
    """Unlike the libraries' own, this also turns NaN into a number (`low`)."""
    xp = namespace(x)
    return xp.fmin(xp.fmax(x, low), high)
