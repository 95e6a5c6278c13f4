"""The learned world, for a batch of arrays or of tensors. Everything that imagines calls `step`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from lease_envs.base.arrays import Array, clip, map_arrays, moments, namespace, normal_like
from lease_envs.base.errors import LeaseError
from lease_envs.data.limits import within_max_change
from lease_envs.data.stepping import Stepper
from lease_envs.data.transitions import FAILED, Act, Transitions, one_hot
from lease_envs.dynamics.ensemble import Dynamics
from lease_envs.dynamics.single_row import FoldedMember, FoldedReward
from lease_envs.dynamics.termination import Ends
from lease_envs.rewards.reward import Reward

NOT_FINITE = "The action holds NaN or infinity. Check the policy that made it."

Gaussians = tuple[Array, Array]
"""The mean and the log-variance of the standardised change."""


class Transition(NamedTuple):
    """Where one step of N episodes led."""

    observations: Array
    actions: Array
    """As they were applied, within their limits."""
    rows: Array | None
    """The rows of the logs that go with `observations`."""
    every: Gaussians | None
    """[M, N, P] each, if every elite was asked for."""


class Step(NamedTuple):
    observations: Array
    rewards: Array
    terminations: Array
    transition: Transition


class Rollout(NamedTuple):
    """T steps of N episodes. An episode's rows go on past its termination, and mean nothing."""

    observations: np.ndarray
    """[N, T + 1, O]"""
    actions: np.ndarray
    """[N, T, A], as they were applied."""
    terminations: np.ndarray
    """[N, T]"""
    in_bounds: np.ndarray
    """[N, T]: false where the action was not finite or the prediction had to be held in range."""


@dataclass(frozen=True, kw_only=True)
class WorldModel:
    """Dynamics, reward and ends, in the data's own units."""

    stepper: Stepper
    dynamics: Dynamics
    reward: Reward
    ends: Ends
    action_low: Array
    action_high: Array
    noise: Array | float = 1.0
    """Multiplies each step's calibrated noise: a number, or one for each row [N, 1]."""
    fixed_elites: bool = False
    """Give each elite an equal run of the rows at every step, in place of random ones."""

    def convert(self, convert: Callable[[Array], Array]) -> Self:
        """The same world on other arrays, such as tensors on a GPU."""
        return replace(
            self,
            stepper=self.stepper.convert(convert),
            dynamics=map_arrays(self.dynamics, convert),
            reward=replace(self.reward, model=map_arrays(self.reward.model, convert)),
            ends=self.ends.convert(convert),
            action_low=convert(self.action_low),
            action_high=convert(self.action_high),
        )

    def step(self, observations: Array, actions: Array, rng: Any, **options: Any) -> Step:
        """`transition`, which see for the arguments, with its rewards and terminations."""
        if (
            isinstance(actions, np.ndarray)
            and np.count_nonzero(np.isfinite(actions)) < actions.size
        ):
            raise LeaseError(NOT_FINITE)

        moved = self.transition(observations, actions, rng, **options)
        steps = namespace(actions).concatenate([self._whole(observations), moved.actions], 1)
        rewards = self._folded[1](steps[0]) if _is_single_row(steps) else self.reward.of(steps)
        if self.ends.failure_cost:
            rewards = rewards - self.ends.failure_cost * self.ends.failed(moved.observations)
        return Step(moved.observations, rewards, self.ends.terminated(moved.observations), moved)

    def transition(
        self,
        observations: Array,
        actions: Array,
        rng: Any,
        *,
        rows: Array | None = None,
        every_elite: bool = False,
        mixtures: Array | None = None,
    ) -> Transition:
        """From float32 observations [N, O] and actions [N, A], each row by a random elite.

        On tensors, gradients pass.

        Args:
            rng: NumPy's generator for arrays, and torch's for tensors.
            rows: [N], the rows of the logs whose exogenous channels are to be replayed. Without
                them, those channels keep their values.
            every_elite: Run every elite on every row, which is slower, and return all Gaussians.
            mixtures: [N, M], to weigh the elites' predictions in place of the random choice.
        """
        observations = self._whole(observations)
        actions = clip(actions, self.action_low, self.action_high)
        actions = within_max_change(self.stepper.memory, observations, actions)
        inputs = self.stepper.features(namespace(actions).concatenate([observations, actions], 1))
        every = self.dynamics.gaussian(inputs) if every_elite or mixtures is not None else None
        if every is None and _is_single_row(inputs):
            change = self._single_row_change(inputs[0], rng)
        else:
            mean, log_variance = self._chosen(inputs, every, mixtures, rng)
            deviation = namespace(mean).exp(0.5 * log_variance)
            change = self.dynamics.raw(
                mean + deviation * normal_like(mean, rng) * self._noise_scale
            )
        successors = self.stepper.advance(observations, actions, change, rows)
        return Transition(successors, actions, self.stepper.following(rows), every)

    def gaussian(self, observations: Array, actions: Array) -> Gaussians:
        """Of every elite."""
        steps = namespace(actions).concatenate([observations, actions], -1)
        return self.dynamics.gaussian(self.stepper.features(steps))

    def rollout(
        self,
        starts: np.ndarray,
        policy: Act,
        steps: int,
        rng: np.random.Generator,
        rows: np.ndarray | None = None,
    ) -> Rollout:
        """Follow `policy`, from observations [N, O] to actions [N, A], from each of `starts`."""
        states = [self._whole(np.asarray(starts, np.float32))]
        expected = (len(starts), len(self.action_low))
        applied = []
        finite = []
        for _ in range(steps):
            actions = self.as_vectors(policy(states[-1].copy()))
            if actions.shape != expected:
                raise LeaseError(
                    f"The policy returned shape {actions.shape} for a batch of observations. "
                    f"It must return one action for each, shape {expected}."
                )
            moved = self.transition(states[-1], actions, rng, rows=rows)
            rows = moved.rows
            states.append(moved.observations)
            applied.append(moved.actions)
            finite.append(np.isfinite(actions).all(axis=1))
        observations = np.stack(states, axis=1)
        measured = observations[:, 1:, self.stepper.channels.measured]
        held = (measured == self.stepper.low) | (measured == self.stepper.high)
        return Rollout(
            observations=observations,
            actions=np.stack(applied, axis=1),
            terminations=np.stack([*map(self.ends.terminated, states[1:])], axis=1),
            in_bounds=np.stack(finite, axis=1) & ~held.any(axis=2),
        )

    def as_vectors(self, actions: Any) -> np.ndarray:
        """A batch of actions as float32. Whole numbers [N] are discrete actions, made one-hot."""
        actions = np.asarray(actions)
        if actions.ndim == 1 and actions.dtype.kind in "iu" and len(self.action_low) > 1:
            return one_hot(actions, len(self.action_low))
        return actions.astype(np.float32, copy=False)

    def logged_rewards(
        self, data: Transitions, rows: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """What `step` pays for logged steps."""
        rewards = self.reward(data.observations[rows], data.actions[rows])
        if self.ends.failure_cost and data.outcomes is not None:
            rewards[data.outcomes[rows] == FAILED] -= self.ends.failure_cost
        return rewards

    def errors_by_horizon(
        self, data: Transitions, rows: np.ndarray, horizon: int = 100
    ) -> tuple[np.ndarray, np.ndarray]:
        """Replay the logged actions from some of `rows`, and compare with the log.

        Returns two errors for each step ahead, up to `horizon` or as far as half the rollouts
        reach: the model's, and that of guessing that nothing changes. Each is the median over
        rollouts of the root mean square over measured channels, in their standard deviations.
        """
        rng = np.random.default_rng(0)
        rows = rng.choice(rows, min(len(rows), 500), replace=False)
        ends = data.episode_ends[data.episode_of_row[rows]]
        room = ends - rows - ~data.has_next[ends - 1]
        horizon = min(horizon, int(np.median(room)))
        steps = rows[room >= horizon, None] + np.arange(horizon)
        actions = iter(data.actions[steps.T])
        starts = data.observations[steps[:, 0]]
        states = self.rollout(
            starts, lambda _: next(actions), horizon, rng, steps[:, 0]
        ).observations
        scale = moments(data.readings[data.spread_rows(200_000)])[1][data.channels.measured]
        logged = data.next_observations[steps.ravel()]

        def error(guesses: np.ndarray) -> np.ndarray:
            misses = self.stepper.memory.changes(logged, guesses.reshape(logged.shape)) / scale
            return np.median(np.sqrt(np.mean(misses**2, axis=1)).reshape(steps.shape), axis=0)

        return error(states[:, 1:]), error(starts.repeat(horizon, axis=0))

    def _whole(self, observations: Array) -> Array:
        """Readings without a past are taken as an episode's first."""
        memory = self.stepper.memory
        return observations if observations.shape[1] == memory.width else memory.begin(observations)

    @property
    def _noise_scale(self) -> Array | float:
        calibrated = self.dynamics.noise_scale
        return self.noise if calibrated is None else self.noise * calibrated

    @cached_property
    def _folded(self) -> tuple[list[FoldedMember], FoldedReward]:
        dynamics = self.dynamics
        elites = [FoldedMember(dynamics, i, self._noise_scale) for i in range(dynamics.size)]
        return elites, FoldedReward(self.reward)

    def _single_row_change(self, inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        elites = self._folded[0]
        mean, deviation = elites[int(rng.random() * len(elites))](inputs)
        return mean + deviation * rng.standard_normal(len(mean), np.float32)

    def _chosen(
        self, inputs: Array, every: Gaussians | None, mixtures: Array | None, rng: Any
    ) -> Gaussians:
        """[N, P] each: the prediction that each row follows."""
        xp = namespace(inputs)
        size = self.dynamics.size
        count = len(inputs)
        if every is not None and mixtures is not None:
            return (mixtures.T[:, :, None] * every[0]).sum(0), every[1].mean(0)
        if every is not None and _is_single_row(inputs):
            elite = int(rng.random() * size)
            return every[0][elite], every[1][elite]
        # Each elite owns an equal run of slots, and row i takes slot order[i], so one stacked
        # pass sends each row through its own elite alone.
        share = -(-count // size)
        if self.fixed_elites and every is None and count == share * size:
            mean, log_variance = self.dynamics.gaussian(inputs.reshape(size, share, -1))
            return mean.reshape(count, -1), log_variance.reshape(count, -1)
        if xp is np:
            order = rng.permutation(share * size)
        else:
            order = xp.randperm(share * size, generator=rng, device=inputs.device)
        order = order[order.argsort()] if self.fixed_elites else order
        slots = order[:count]
        if every is None:
            every = self.dynamics.gaussian(inputs[order.argsort() % count].reshape(size, share, -1))
            places = slots % share
        else:
            places = xp.ones_like(slots).cumsum(0) - 1
        return every[0][slots // share, places], every[1][slots // share, places]


def _is_single_row(rows: Array) -> bool:
    """For one row of NumPy's, each call costs more than its arithmetic: see `single_row`."""
    return isinstance(rows, np.ndarray) and len(rows) == 1
