"""What the single and the batched env share: their keywords, and one step under them."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from annotated_types import Interval
from gymnasium.spaces import Box

from lease_envs.base.arrays import Array, map_arrays, moments, namespace, normal_like
from lease_envs.base.errors import LeaseError
from lease_envs.base.options import Count, Positive, Share, Weight, check_choice, validated
from lease_envs.builds.build import Build
from lease_envs.data.observations import as_rows
from lease_envs.dynamics.world_model import NOT_FINITE, Step, WorldModel
from lease_envs.policies.guide import REACH
from lease_envs.policies.policy import LARGEST_INPUT, Policy
from lease_envs.rewards.reward import Reward, scale_and_offset


@dataclass(frozen=True)
class Keywords:
    """The env's options, which docs/envs.md describes. The defaults are the plain env's."""

    start: Literal["first", "anywhere"] = "first"
    horizon: Count | None = None
    reach: Positive | None = None
    correction_penalty: Share = 0.0
    disagreement_penalty: Weight = 0.0
    max_disagreement: Positive | None = None
    noise: Annotated[float, Interval(ge=0, le=100)] = 1.0
    model_spread: Annotated[float, Interval(ge=0, le=100)] = 0.0
    margin: Annotated[float, Interval(ge=0, le=100)] = 0.0
    noise_floor: Share = 0.0
    standardise: bool = False


GUIDED = Keywords(
    start="anywhere",
    horizon=100,
    reach=1.0,
    correction_penalty=0.3,
    disagreement_penalty=0.3,
    max_disagreement=4.0,
    noise=1.3,
    model_spread=1.5,
    margin=0.4,
    noise_floor=0.5,
    standardise=True,
)


def _keywords(guided: bool, given: dict[str, object]) -> Keywords:
    defaults = vars(GUIDED if guided else Keywords())
    if guided and not given.get("standardise", True):
        defaults = defaults | {"reach": REACH}  # An agent on raw readings corrects `Build.guide`.
    for name in given:
        check_choice("env keyword", name, defaults)
    keywords = validated(Keywords, defaults | given, name=str)
    if given.get("standardise") and not keywords.reach:
        raise LeaseError(
            "Standardised observations are for an agent that corrects the guide. Pass a reach, or "
            "leave standardise out."
        )
    return keywords if keywords.reach else replace(keywords, standardise=False)


class State(NamedTuple):
    """The state of N episodes."""

    observations: Array
    rows: Array
    """The rows of the logs from which exogenous channels are replayed."""
    mixtures: Array
    """[N, M]: each episode's weights for the elites."""


class Outcome(NamedTuple):
    state: State
    rewards: Array
    terminations: Array
    info: dict[str, Array]


def checked_penalty(penalty: float) -> float:
    if not 0 <= penalty <= 1e6:
        raise LeaseError(f"uncertainty_penalty is {penalty}. Pass a number from 0 to 1e6.")
    return penalty


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The env's step with its penalties, on NumPy arrays or, after `convert`, on tensors."""

    keywords: Keywords
    world: WorldModel
    starts: Array
    start_rows: Array
    one_hot: Array | None
    """For discrete actions: the identity matrix."""
    guide: Policy | None
    usual_disagreement: float
    """The logs' 99th percentile of ensemble disagreement, or 0 if disagreement is not penalised."""
    spaces: tuple[Box, Any]
    """The spaces of the agent's observations and actions."""
    state_space: Box
    """The space of the observations in the data's own units."""
    ending_costs: bool
    """Whether terminating is bad for the agent. It is not if rewards are negative or centred."""
    margins: Array | None
    """[O]: the standard deviation of a random perturbation under which a state must not fail."""
    raw_inputs: np.ndarray | None
    """Logged steps on which a raw reward is made positive, so that leaving the data is a loss."""

    @classmethod
    def of(
        cls, build: Build, guided: bool, given: dict[str, object], device: str | None = None
    ) -> Self:
        keywords = _keywords(guided, given)
        guidance = cache(partial(build.guidance_on, device))  # The plain env needs none.
        anywhere = keywords.start == "anywhere"
        cautious = keywords.disagreement_penalty or keywords.max_disagreement
        size = len(build.world.action_low)
        observations, actions = build.spaces
        guide = guidance().reaching(keywords.reach) if keywords.reach else None
        # A saved agent keeps its spaces, so `evaluate` can tell from their marks how to run it.
        if keywords.reach:
            actions = Box(-1, 1, (size,))
            vars(actions)["corrects"] = {"build": build.fingerprint, "reach": keywords.reach}
        if guide is not None and keywords.standardise:
            seen = guide.guided_observations(build.start_states[:1])
            observations = Box(-LARGEST_INPUT, LARGEST_INPUT, seen.shape[1:])
            vars(observations)["standardised"] = True
        dynamics = build.dynamics
        if dynamics.noise_scale is not None:
            dynamics = replace(
                dynamics, noise_scale=np.maximum(dynamics.noise_scale, keywords.noise_floor)
            )
        transform = build.settings.reward.reward_transform
        raw_inputs = None
        if cautious and transform == "raw":
            raw_inputs = build.states.inputs(build.states.spread_rows(10_000))
        margins = None
        if keywords.margin and build.ending.reason in ("failure", "both"):
            margins = (
                keywords.margin * moments(build.data.readings[build.data.spread_rows(200_000)])[1]
            )
        return cls(
            keywords=keywords,
            world=replace(build.world, dynamics=dynamics, noise=keywords.noise),
            starts=guidance().starts if anywhere else build.start_states,
            start_rows=guidance().start_rows if anywhere else build.start_rows,
            one_hot=np.eye(size, dtype=np.float32) if build.discrete else None,
            guide=guide,
            usual_disagreement=guidance().usual_disagreement if cautious else 0.0,
            spaces=(observations, actions),
            state_space=build.spaces[0],
            ending_costs=build.ending.reason in ("none", "failure")
            and transform in ("positive", "raw"),
            margins=margins,
            raw_inputs=raw_inputs,
        ).with_reward(build.reward)

    def with_reward(self, reward: Reward, convert: Any = None) -> Self:
        if self.raw_inputs is not None and reward.scale:  # A constant reward stays constant.
            scale, offset = scale_and_offset(
                reward.model.mean(reward.model_inputs(self.raw_inputs)), "positive"
            )
            reward = replace(reward, scale=scale, offset=offset)
        if convert is not None:
            reward = replace(reward, model=map_arrays(reward.model, convert))
        return replace(self, world=replace(self.world, reward=reward))

    def convert(self, convert: Any) -> Self:
        arrays = {
            name: getattr(self, name) for name in ("starts", "start_rows", "one_hot", "margins")
        }
        return replace(
            self,
            world=self.world.convert(convert),
            guide=self.guide and self.guide.convert(convert),
            **{name: convert(array) for name, array in arrays.items() if array is not None},
        )

    def observe(self, states: Array) -> Array:
        """Return what the agent sees of observations [N, O] in the data's units, as a new array."""
        if self.guide is not None and self.keywords.standardise:
            return self.guide.guided_observations(states)
        return states.copy() if isinstance(states, np.ndarray) else states.clone()

    def checked_starts(self, observations: Any, count: int) -> np.ndarray:
        """Validate a caller's first observation, or one for each of `count` envs, as [count, O]."""
        space = self.state_space
        memory = self.world.stepper.memory
        try:
            rows = as_rows(observations, memory.channels)
            rows = rows if rows.shape[-1] == memory.width else memory.begin(rows)
            rows = np.broadcast_to(rows, (count, memory.width))
        except (LeaseError, ValueError, TypeError):
            rows = np.full((1, 1), np.nan)
        if not ((space.low <= rows) & (rows <= space.high)).all():
            raise LeaseError(
                f"The first observation must hold {len(memory.channels.readings)} finite values "
                "within the plain env's observation space, in the data's own units."
            )
        return rows.copy()

    def checked_actions(self, actions: Any, leading: tuple[int, ...]) -> np.ndarray:
        if self.one_hot is not None and self.guide is None:
            actions = np.asarray(actions)
            if actions.shape != leading or not np.isin(actions, range(len(self.one_hot))).all():
                raise LeaseError(f"Pass one whole number below {len(self.one_hot)} for each env.")
            return actions.astype(np.int64)
        actions = np.array(actions, np.float32)
        shape = (*leading, len(self.world.action_low))
        if actions.shape != shape:
            raise LeaseError(f"The action has shape {actions.shape}. Pass shape {shape}.")
        if np.count_nonzero(np.isfinite(actions)) < actions.size:  # Quicker than `all`.
            raise LeaseError(NOT_FINITE)
        return actions

    def mixtures(self, like: Array, rng: Any) -> Array:
        """Draw new episodes' weights [N, M] for the elites, in the shape of `like`.

        Each row sums to 1, and moves the mean prediction by about `model_spread` of the elites'
        standard deviations.
        """
        if not self.keywords.model_spread:
            return like
        draws = normal_like(like, rng)
        size = like.shape[1]
        return 1 / size + (draws - draws.mean(1)[:, None]) * self.keywords.model_spread / size**0.5

    def step(
        self, state: State, actions: Array, rng: Any, *, report: bool, penalty: float
    ) -> Outcome:
        """Take one step. `report` asks for the uncertainties, and `penalty` subtracts them."""
        corrections = actions
        if self.guide is not None:
            actions = self.guide.act(state.observations, actions)
        uncertain = report or penalty > 0
        step = self.world.step(
            state.observations,
            actions if self.one_hot is None else self.one_hot[actions],
            rng,
            rows=state.rows,
            every_elite=uncertain or self.usual_disagreement > 0,
            mixtures=state.mixtures if self.keywords.model_spread else None,
        )
        if self.margins is not None:
            readings = step.observations[:, : len(self.margins)]
            step = self._failing(
                step, self.world.ends.failed(readings + self.margins * normal_like(readings, rng))
            )
        if self.usual_disagreement:
            step = self._kept_near_the_data(step)
        if self.guide is not None and self.keywords.correction_penalty:
            sizes = (corrections.clip(-1, 1) ** 2).mean(1)
            step = self._penalised(step, self.keywords.correction_penalty * sizes)
        info = self._uncertainties(state.observations, step) if uncertain else {}
        rewards = (
            self._with_uncertainty_cost(step.rewards, penalty * sum(info.values()))
            if penalty
            else step.rewards
        )
        following = State(step.observations, step.transition.rows, state.mixtures)
        return Outcome(following, rewards, step.terminations, info if report else {})

    def _failing(self, step: Step, failures: Array) -> Step:
        rewards = step.rewards - self.world.ends.failure_cost * (failures & ~step.terminations)
        return step._replace(rewards=rewards, terminations=step.terminations | failures)

    def _penalised(self, step: Step, shares: Array) -> Step:
        """Subtract a share of the reward, which therefore never turns negative.

        So failing, which earns nothing from then on, is never better than the penalty. A centred
        reward has no natural size, and loses a share of its whole range.
        """
        sizes = 1 if self.world.ends.reason == "unknown" else abs(step.rewards)
        return step._replace(rewards=step.rewards - shares * sizes)

    def _kept_near_the_data(self, step: Step) -> Step:
        assert step.transition.every is not None
        excess = (
            self.world.dynamics.disagreement(step.transition.every[0]) / self.usual_disagreement
        )
        lost = 1 - namespace(excess).exp(-self.keywords.disagreement_penalty * excess)
        step = self._penalised(step, lost)
        if self.keywords.max_disagreement and self.ending_costs:
            step = self._failing(step, excess > self.keywords.max_disagreement)
        return step

    def _uncertainties(self, observations: Array, step: Step) -> dict[str, Array]:
        moved = step.transition
        assert moved.every is not None
        steps = namespace(observations).concatenate([observations, moved.actions], 1)
        return {
            "dynamics_uncertainty": self.world.dynamics.uncertainty(*moved.every),
            "reward_uncertainty": self.world.reward.uncertainty(steps),
        }

    def _with_uncertainty_cost(self, rewards: Array, cost: Array) -> Array:
        """Subtract a cost. Where failing earns 0 from then on, no cost takes a step below 0."""
        charged = rewards - cost
        if self.world.ends.reason != "failure":
            return charged
        return namespace(rewards).maximum(charged, rewards.clip(None, 0))
