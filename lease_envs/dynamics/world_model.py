"""The learned world model, for a batch of arrays or of tensors. Every rollout calls its `step`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from lease_envs.base.arrays import Array, clip, map_arrays, namespace, normal_like
from lease_envs.base.errors import LeaseError
from lease_envs.data.limits import allowed_actions
from lease_envs.data.stepping import NO_ROW, Stepper
from lease_envs.data.transitions import FAILED, Act, Transitions, one_hot
from lease_envs.dynamics.ensemble import Dynamics
from lease_envs.dynamics.logged_steps import residuals
from lease_envs.dynamics.single_row import FoldedMember, FoldedReward
from lease_envs.dynamics.termination import Ends
from lease_envs.rewards.reward import Reward

NOT_FINITE = "The action holds NaN or infinity. Check the policy that made it."

Gaussians = tuple[Array, Array]
"""The mean and the log-variance of the standardised change."""


class Transition(NamedTuple):
    """The result of one step of N episodes, without the reward."""

    observations: Array
    actions: Array
    """The actions as they were applied, within their limits."""
    rows: Array | None
    """The rows of the logs that go with `observations`."""
    every: Gaussians | None
    """Every elite's mean and log-variance [M, N, P], if they were asked for."""


class Step(NamedTuple):
    """The next observations [N, O], the rewards [N] and the terminations [N] of one step."""

    observations: Array
    rewards: Array
    terminations: Array
    transition: Transition


class Rollout(NamedTuple):
    """T steps of N episodes. The values after an episode's termination are meaningless."""

    observations: np.ndarray
    """[N, T + 1, O]"""
    actions: np.ndarray
    """[N, T, A], as they were applied."""
    terminations: np.ndarray
    """[N, T]"""
    in_bounds: np.ndarray
    """[N, T]: false where the action was not finite or the prediction had to be clipped."""


@dataclass(frozen=True, kw_only=True)
class WorldModel:
    """A build's transition model, reward and termination rule, in the data's own units.

    Attributes:
        stepper: Advances the history and replays the exogenous channels.
        dynamics: The ensemble of M elites.
        reward: The learned reward.
        ends: The termination rule.
        action_low: [A]: the actions' lower limits.
        action_high: [A]: the actions' upper limits.
        noise: Multiplies each step's noise or residual: a number, or one for each row [N, 1].
        residuals: [logged steps, M, P]: what each elite leaves unexplained in a plant's logs. They
            stand for its disturbances and sensor noise, and are replayed in place of drawn noise.
        fixed_elites: Give each elite an equal block of the rows at every step, not random rows.

    Examples:
        >>> world = lease_envs.load_build("tank").world
        >>> starts = np.float32([[50, 60], [40, 60]])
        >>> valves = np.float32([[60], [60]])
        >>> world.rollout(starts, lambda _: valves, 5, np.random.default_rng(0)).actions.shape
        (2, 5, 1)
    """

    stepper: Stepper
    dynamics: Dynamics
    reward: Reward
    ends: Ends
    action_low: Array
    action_high: Array
    noise: Array | float = 1.0
    residuals: Array | None = None
    fixed_elites: bool = False

    def with_dynamics(self, dynamics: Dynamics, logs: Transitions) -> Self:
        """Put in another ensemble, with its residuals on `logs` if it replays them."""
        stepper = replace(self.stepper, low=dynamics.low, high=dynamics.high)
        if dynamics.replays is None:
            return replace(self, stepper=stepper, dynamics=dynamics, residuals=None)
        found = residuals(logs, stepper, dynamics)
        return replace(self, stepper=stepper.replaying(logs), dynamics=dynamics, residuals=found)

    def convert(self, convert: Callable[[Array], Array]) -> Self:
        """Move the model to another kind of array, such as tensors on a GPU.

        Args:
            convert: Converts one array.

        Returns:
            The same model. On tensors it is differentiable.
        """
        return replace(
            self,
            stepper=self.stepper.convert(convert),
            dynamics=map_arrays(self.dynamics, convert),
            reward=replace(self.reward, model=map_arrays(self.reward.model, convert)),
            ends=self.ends.convert(convert),
            action_low=convert(self.action_low),
            action_high=convert(self.action_high),
            residuals=None if self.residuals is None else convert(self.residuals),
        )

    def step(self, observations: Array, actions: Array, rng: Any, **options: Any) -> Step:
        """Take one step of N episodes, with its rewards and terminations.

        Args:
            observations: [N, O], float32.
            actions: [N, A], float32. They are clipped to their limits.
            rng: NumPy's generator for arrays, and torch's for tensors.
            **options: The keyword arguments of `transition`.

        Returns:
            The next `observations` [N, O], the `rewards` [N] and the `terminations` [N].

        Raises:
            LeaseError: If a NumPy action is not finite.
        """
        if (
            isinstance(actions, np.ndarray)
            and np.count_nonzero(np.isfinite(actions)) < actions.size
        ):
            raise LeaseError(NOT_FINITE)

        return self.scored(observations, self.transition(observations, actions, rng, **options))

    def scored(self, observations: Array, moved: Transition) -> Step:
        """Add the rewards and the terminations to a transition from `observations`."""
        observations = self._with_history(observations)
        steps = namespace(observations).concatenate([observations, moved.actions], 1)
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
        """Sample the next observations, each row from a random elite.

        Args:
            observations: [N, O], float32. Readings without a history count as an episode's first.
            actions: [N, A], float32. They are clipped to their limits.
            rng: NumPy's generator for arrays, and torch's for tensors.
            rows: [N]: the rows of the logs whose exogenous channels and residuals are to be
                replayed. Without them, those channels keep their values, and noise is drawn.
            every_elite: Run every elite on every row, which is slower, and return all Gaussians.
            mixtures: [N, M]: weights for the elites' predictions, in place of the random choice.

        Returns:
            The next `observations`, the `actions` as applied, and the next `rows`.
        """
        observations = self._with_history(observations)
        actions = self.allowed(observations, actions)
        return self.respond(
            observations, actions, rng, rows=rows, every_elite=every_elite, mixtures=mixtures
        )

    def allowed(self, observations: Array, actions: Array) -> Array:
        """Bring actions within their limits, links and rate limits."""
        actions = clip(actions, self.action_low, self.action_high)
        return allowed_actions(self.stepper.memory, observations, actions)

    def respond(
        self,
        observations: Array,
        actions: Array,
        rng: Any,
        *,
        rows: Array | None = None,
        every_elite: bool = False,
        mixtures: Array | None = None,
    ) -> Transition:
        """Do what `transition` does, to observations with a history and actions that nothing
        limits."""
        inputs = self.stepper.features(namespace(actions).concatenate([observations, actions], 1))
        every = self.dynamics.gaussian(inputs) if every_elite or mixtures is not None else None
        if every is None and _is_single_row(inputs):
            change = self._single_row_change(inputs[0], rows, rng)
        else:
            change = self._change(inputs, every, mixtures, rows, rng)
        change = self.dynamics.rounded(change)
        successors = self.stepper.advance(observations, actions, change, rows)
        return Transition(successors, actions, self.stepper.following(rows), every)

    def gaussian(self, observations: Array, actions: Array) -> Gaussians:
        """Return every elite's mean and log-variance [M, N, P] of the standardised change."""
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
        """Roll a policy out from each of N starts.

        Args:
            starts: [N, O]: the first observations.
            policy: Maps observations [N, O] to actions [N, A].
            steps: The number of steps, T.
            rng: Draws the elites and the noise.
            rows: [N]: the rows of the logs to replay exogenous channels from, or None to hold them.

        Returns:
            The `observations` [N, T + 1, O], `actions` [N, T, A] and `terminations` [N, T].

        Raises:
            LeaseError: If the policy returns another shape.
        """
        states = [self._with_history(np.asarray(starts, np.float32))]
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
        if self.dynamics.whole_steps is not None:
            held &= self.dynamics.whole_steps[0] == 0
        return Rollout(
            observations=observations,
            actions=np.stack(applied, axis=1),
            terminations=np.stack([*map(self.ends.terminated, states[1:])], axis=1),
            in_bounds=np.stack(finite, axis=1) & ~held.any(axis=2),
        )

    def as_vectors(self, actions: Any) -> np.ndarray:
        """Convert a batch of actions to float32. Whole numbers [N] are discrete, and become
        one-hot."""
        actions = np.asarray(actions)
        if actions.ndim == 1 and actions.dtype.kind in "iu" and len(self.action_low) > 1:
            return one_hot(actions, len(self.action_low))
        return actions.astype(np.float32, copy=False)

    def logged_rewards(
        self, data: Transitions, rows: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Return the rewards that `step` would give to logged steps."""
        rewards = self.reward(data.observations[rows], data.actions[rows])
        if self.ends.failure_cost and data.outcomes is not None:
            rewards[data.outcomes[rows] == FAILED] -= self.ends.failure_cost
        return rewards

    def _with_history(self, observations: Array) -> Array:
        """Treat readings without a history as an episode's first."""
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

    def _single_row_change(
        self, inputs: np.ndarray, rows: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        elite = int(rng.random() * self.dynamics.size)
        mean, deviation = self._folded[0][elite](inputs)
        if self.residuals is None or rows is None or rows[0] == NO_ROW:
            return mean + deviation * rng.standard_normal(len(mean), np.float32)
        return mean + self.residuals[rows[0], elite] * self.dynamics.change_std * self.noise

    def _change(
        self,
        inputs: Array,
        every: Gaussians | None,
        mixtures: Array | None,
        rows: Array | None,
        rng: Any,
    ) -> Array:
        """Sample the raw change [N, P], with the chosen elites' own residuals or noise."""
        xp = namespace(inputs)
        replayed = None
        if every is not None and mixtures is not None:
            mean, log_variance = (mixtures.T[:, :, None] * every[0]).sum(0), every[1].mean(0)
            if self.residuals is not None and rows is not None:
                replayed = (mixtures[:, :, None] * self.residuals[rows]).sum(1)
        else:
            mean, log_variance, elites = self._chosen(inputs, every, rng)
            if self.residuals is not None and rows is not None:
                replayed = self.residuals[rows, elites]
        if replayed is not None and hasattr(log_variance, "detach"):
            log_variance = log_variance.detach()
        noise = xp.exp(0.5 * log_variance) * normal_like(mean, rng) * self._noise_scale
        if replayed is not None and rows is not None:
            noise = xp.where((rows == NO_ROW)[:, None], noise, replayed * self.noise)
        return self.dynamics.raw(mean + noise)

    def _chosen(
        self, inputs: Array, every: Gaussians | None, rng: Any
    ) -> tuple[Array, Array, Array]:
        """Return the mean and the log-variance [N, P] of each row's elite, and those elites."""
        xp = namespace(inputs)
        size = self.dynamics.size
        count = len(inputs)
        if every is not None and _is_single_row(inputs):
            elite = int(rng.random() * size)
            return every[0][elite], every[1][elite], elite
        # Each elite owns an equal run of slots, and row i takes slot order[i], so one stacked
        # pass sends each row through its own elite alone.
        share = -(-count // size)
        if self.fixed_elites and every is None and count == share * size:
            mean, log_variance = self.dynamics.gaussian(inputs.reshape(size, share, -1))
            elites = xp.arange(count, device=inputs.device) // share
            return mean.reshape(count, -1), log_variance.reshape(count, -1), elites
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
        elites = slots // share
        return every[0][elites, places], every[1][elites, places], elites


def _is_single_row(rows: Array) -> bool:
    """Return whether the folded models of `single_row` apply."""
    return isinstance(rows, np.ndarray) and len(rows) == 1
