"""The learned world, for a batch of arrays or of tensors."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from lease_envs.base.arrays import Array, map_arrays, namespace, normal_like
from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Act, Transitions, one_hot
from lease_envs.learning.dynamics import Dynamics
from lease_envs.learning.rewards.reward import Reward
from lease_envs.learning.single_row import FoldedMember, FoldedReward


class Step(NamedTuple):
    """One step of N episodes. The uncertainties are None unless they were asked for."""

    observations: Array
    rewards: Array
    terminations: Array
    dynamics_uncertainty: Array | None = None
    reward_uncertainty: Array | None = None
    disagreement: Array | None = None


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
    noise: Array | float = 1.0
    """Multiplies each step's calibrated noise: a number, or one for each row [N, 1]."""
    fixed_elites: bool = False
    """Give each elite an equal run of the rows at every step, in place of random ones."""

    def convert(self, convert: Callable[[Array], Array]) -> Self:
        """The same world on other arrays, such as tensors on a GPU."""
        rule = self.terminated
        return type(self)(
            map_arrays(self.dynamics, convert),
            replace(self.reward, model=map_arrays(self.reward.model, convert)),
            map_arrays(rule, convert) if is_dataclass(rule) else rule,
            convert(self.action_low),
            convert(self.action_high),
            self.noise,
            self.fixed_elites,
        )

    def step(
        self, observations: Array, actions: Array, rng: Any, uncertain: bool = False,
        disagreement: bool = False, mixtures: Array | None = None,
    ) -> Step:  # fmt: skip
        """From float32 observations [N, O] and actions [N, A], each row by a random elite.

        `rng` is NumPy's generator for arrays, and torch's for tensors. Asking for the
        uncertainties or the elites' disagreement runs every elite on every row. So do `mixtures`
        [N, M], which weigh the elites' predictions for each row in place of the random choice.
        """
        dynamics, all_elites = self.dynamics, uncertain or disagreement or mixtures is not None
        inputs, successors, every = self._predict(observations, actions, rng, all_elites, mixtures)
        successors = clip(successors, dynamics.low, dynamics.high)
        return Step(
            successors,
            self.reward.of(inputs),
            self.terminated(successors),
            dynamics.uncertainty(*every) if uncertain else None,
            self.reward.uncertainty(inputs) if uncertain else None,
            dynamics.disagreement(every[0]) if disagreement else None,
        )

    def rollout(
        self, starts: np.ndarray, policy: Act, steps: int, rng: np.random.Generator
    ) -> Rollout:
        """Follow `policy`, from observations [N, O] to actions [N, A], from each of `starts`."""
        states, rows = [np.asarray(starts, np.float32)], []
        for _ in range(steps):
            actions = self.as_vectors(policy(states[-1].copy()))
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

    def as_vectors(self, actions: Any) -> np.ndarray:
        """A batch of actions as float32. Whole numbers [N] are discrete actions, made one-hot."""
        actions, size = np.asarray(actions), len(self.action_low)
        if actions.ndim == 1 and actions.dtype.kind in "iu" and size > 1:
            return one_hot(actions, size)
        return actions.astype(np.float32, copy=False)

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

    @property
    def _noise_scale(self) -> Array | float:
        calibrated = self.dynamics.noise_scale
        return self.noise if calibrated is None else self.noise * calibrated

    @cached_property
    def _folded(self) -> tuple[list[FoldedMember], FoldedReward]:
        dynamics = self.dynamics
        elites = [FoldedMember(dynamics, i, self._noise_scale) for i in range(dynamics.size)]
        return elites, FoldedReward(self.reward)

    def step_one(
        self, observation: np.ndarray, action: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, float, bool]:
        """`step` for one observation [O] and action [A], in about half the time."""
        (elites, reward), dynamics = self._folded, self.dynamics
        action = np.fmin(np.fmax(action, self.action_low), self.action_high)
        inputs = np.concatenate((observation, action))
        mean, change = elites[int(rng.random() * len(elites))](inputs)
        change *= rng.standard_normal(len(mean), np.float32)
        change += mean
        change += observation
        successor = np.fmin(np.fmax(change, dynamics.low), dynamics.high)
        return successor, reward(inputs).item(), self.terminated(successor).item()

    def _predict(
        self,
        observations: Array,
        actions: Array,
        rng: Any,
        all_elites: bool,
        mixtures: Array | None = None,
    ) -> tuple[Array, Array, Any]:
        """The models' inputs, next observations not yet held in range, and every Gaussian."""
        xp, dynamics, count = namespace(actions), self.dynamics, len(actions)
        inputs = xp.concatenate([observations, clip(actions, self.action_low, self.action_high)], 1)
        random = {} if xp is np else {"generator": rng, "device": inputs.device}
        every = dynamics.gaussian(inputs) if all_elites else None
        if every is not None and mixtures is not None:
            mean, log_variance = (mixtures.T[:, :, None] * every[0]).sum(0), every[1].mean(0)
        elif xp is np and count == 1:
            elite = int(rng.random() * dynamics.size)
            mean, log_variance = (
                (part[elite] for part in every)
                if every
                else dynamics.subset(elite).gaussian(inputs)
            )
        else:
            # Each elite owns an equal run of slots, and row i takes slot order[i], so one stacked
            # pass sends each row through its own elite alone.
            share = -(-count // dynamics.size)
            order = (rng.permutation if xp is np else xp.randperm)(share * dynamics.size, **random)
            order = order[order.argsort()] if self.fixed_elites else order
            slots = order[:count]
            if every is None:
                dealt = inputs[order.argsort() % count].reshape(dynamics.size, share, -1)
                found, places = dynamics.gaussian(dealt), slots % share
            else:
                found, places = every, xp.ones_like(slots).cumsum(0) - 1
            mean, log_variance = (part[slots // share, places] for part in found)
        change = mean + xp.exp(0.5 * log_variance) * normal_like(mean, rng) * self._noise_scale
        return inputs, dynamics.advance(observations, change), every


def clip(x: Array, low: Array, high: Array) -> Array:
    """Unlike the libraries' own, this also turns NaN into a number (`low`)."""
    xp = namespace(x)
    return xp.fmin(xp.fmax(x, low), high)
