"""What the single and the batched env share: their keywords, and one step under them."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Annotated, Any, Literal, Self

import numpy as np
from annotated_types import Interval
from gymnasium.spaces import Box

from lease_envs.base.arrays import Array, map_arrays, namespace, normal_like
from lease_envs.base.errors import LeaseError
from lease_envs.base.options import Count, Positive, Share, Weight, check_choice, validated
from lease_envs.builds.build import Build
from lease_envs.builds.guide import REACH
from lease_envs.learning.policy import Policy, as_rows
from lease_envs.learning.rewards.reward import Reward, scale_and_offset
from lease_envs.learning.world import WorldModel


@dataclass(frozen=True)
class Keywords:
    """docs/envs.md describes each. The defaults are the plain env's."""

    start: Literal["first", "anywhere"] = "first"
    horizon: Count | None = None
    reach: Positive | None = None
    disagreement_penalty: Weight = 0.0
    max_disagreement: Positive | None = None
    noise: Annotated[float, Interval(ge=0, le=100)] = 1.0
    model_spread: Annotated[float, Interval(ge=0, le=100)] = 0.0
    margin: Annotated[float, Interval(ge=0, le=100)] = 0.0
    noise_floor: Share = 0.0


GUIDED = Keywords(
    start="anywhere", horizon=100, reach=REACH, disagreement_penalty=0.3, max_disagreement=4.0,
    noise=1.3, model_spread=1.5, margin=0.4, noise_floor=0.5,
)  # fmt: skip


def checked_penalty(penalty: float) -> float:
    if not 0 <= penalty <= 1e6:
        raise LeaseError(f"uncertainty_penalty is {penalty}. Pass a number from 0 to 1e6.")
    return penalty


@dataclass(frozen=True)
class Rules:
    """On NumPy arrays, or after `convert` on tensors."""

    keywords: Keywords
    world: WorldModel
    starts: Array
    one_hot: Array | None
    """For discrete actions: the identity matrix."""
    guide: Policy | None
    usual_disagreement: float
    """0 where disagreement does not count."""
    spaces: tuple[Box, Any]
    """Of observations and of the agent's actions."""
    ending_costs: bool
    raw_inputs: np.ndarray | None
    """Logged steps on which to make a raw reward positive, where leaving the data must cost."""

    @classmethod
    def of(
        cls, build: Build, guided: bool, given: dict[str, object], device: str | None = None
    ) -> Self:
        defaults = vars(GUIDED if guided else Keywords())
        for name in given:
            check_choice("env keyword", name, defaults)
        keywords = validated(Keywords, defaults | given, name=str)
        starts, (observations, actions) = build.start_states, build.spaces
        transform, size = build.settings.reward.reward_transform, len(build.world.action_low)
        guide, usual, raw_inputs = None, 0.0, None
        guidance = cache(partial(build.guidance_on, device))  # The plain env trains none.
        if keywords.start == "anywhere":
            starts = guidance().starts
        if keywords.reach:
            guide, actions = guidance().reaching(keywords.reach), Box(-1, 1, (size,))
        if keywords.disagreement_penalty or keywords.max_disagreement:
            usual = guidance().usual_disagreement
            if transform == "raw":
                raw_inputs = build.data.inputs(build.data.spread_rows(10_000))
        if (scale := (dynamics := build.dynamics).noise_scale) is not None:
            dynamics = replace(dynamics, noise_scale=np.maximum(scale, keywords.noise_floor))
        return cls(
            keywords, replace(build.world, dynamics=dynamics, noise=keywords.noise), starts,
            np.eye(size, dtype=np.float32) if build.discrete else None, guide, usual,
            (observations, actions), transform != "negative", raw_inputs,
        ).paying(build.reward)  # fmt: skip

    @cached_property
    def plain(self) -> bool:
        """Whether a step is the world model's own, with nothing added."""
        keywords = self.keywords
        return not (
            keywords.reach or keywords.model_spread or keywords.margin or self.usual_disagreement
        )

    def paying(self, reward: Reward, convert: Any = None) -> Self:
        if self.raw_inputs is not None and reward.scale:  # A constant reward stays constant.
            scale, offset = scale_and_offset(reward.model.mean(self.raw_inputs), "positive")
            reward = replace(reward, scale=scale, offset=offset)
        if convert is not None:
            reward = replace(reward, model=map_arrays(reward.model, convert))
        return replace(self, world=replace(self.world, reward=reward))

    def convert(self, convert: Any) -> Self:
        return replace(
            self,
            world=self.world.convert(convert),
            starts=convert(self.starts),
            one_hot=None if self.one_hot is None else convert(self.one_hot),
            guide=self.guide and self.guide.convert(convert),
        )

    def checked_starts(self, observations: Any, count: int) -> np.ndarray:
        """A caller's first observation, or one for each of `count` envs, as [count, O]."""
        space = self.spaces[0]
        try:
            rows = np.broadcast_to(as_rows(observations, space.shape[0]), (count, *space.shape))
        except (LeaseError, ValueError, TypeError):
            rows = np.full((1, 1), np.nan)
        if not ((space.low <= rows) & (rows <= space.high)).all():
            raise LeaseError(
                f"The first observation must hold {space.shape[0]} finite values within the env's "
                "observation space, in the data's own units."
            )
        return rows.copy()

    def checked_actions(self, actions: Any, leading: tuple[int, ...]) -> np.ndarray:
        if self.one_hot is not None and self.guide is None:
            actions = np.asarray(actions)
            if actions.shape != leading or not np.isin(actions, range(len(self.one_hot))).all():
                raise LeaseError(f"Pass one whole number below {len(self.one_hot)} for each env.")
            return actions.astype(np.int64)
        actions, shape = np.array(actions, np.float32), (*leading, len(self.world.action_low))
        if actions.shape != shape:
            raise LeaseError(f"The action has shape {actions.shape}. Pass shape {shape}.")
        if np.count_nonzero(np.isfinite(actions)) < actions.size:  # Quicker than `all`.
            raise LeaseError("The action holds NaN or infinity. Check the policy that made it.")
        return actions

    def mixtures(self, like: Array, rng: Any) -> Array:
        """New episodes' weights [N, M] for the elites, in place of `like`. Each row sums to 1, and
        moves the mean prediction by about `model_spread` of the elites' deviations."""
        if not self.keywords.model_spread:
            return like
        draws, size = normal_like(like, rng), like.shape[1]
        return 1 / size + (draws - draws.mean(1)[:, None]) * (
            self.keywords.model_spread / size**0.5
        )

    def step(
        self, states: Array, actions: Array, mixtures: Array, rng: Any, report: bool, penalty: float
    ) -> tuple[Array, Array, Array, dict[str, Array]]:
        """The next states, rewards, terminations, and what was asked to be reported."""
        keywords, guide, info = self.keywords, self.guide, {}
        if guide is not None:
            actions = guide.act((states - guide.observation_mean) / guide.observation_std, actions)
        actions = actions if self.one_hot is None else self.one_hot[actions]
        uncertain = report or penalty > 0
        mixed = mixtures if keywords.model_spread else None
        step = self.world.step(states, actions, rng, uncertain, self.usual_disagreement > 0, mixed)
        rewards, ended = step.rewards, step.terminations
        if keywords.margin and self.ending_costs:
            away = keywords.margin * self.world.dynamics.input_std[: states.shape[1]]
            ended = ended | self.world.terminated(
                step.observations + away * normal_like(states, rng)
            )
        if step.disagreement is not None:
            # The cost is a share of the reward, so it never turns one negative. A fall, which pays
            # nothing from then on, is therefore never better than leaving the data.
            excess = step.disagreement / self.usual_disagreement
            kept = namespace(excess).exp(-keywords.disagreement_penalty * excess)
            rewards = rewards - abs(rewards) * (1 - kept)
            if keywords.max_disagreement and self.ending_costs:  # Else an end would be a prize.
                ended = ended | (excess > keywords.max_disagreement)
        if step.dynamics_uncertainty is not None:
            both = step.dynamics_uncertainty + step.reward_uncertainty
            rewards = rewards - penalty * both
        if report:
            info = {
                key: getattr(step, key) for key in ("dynamics_uncertainty", "reward_uncertainty")
            }
        return step.observations, rewards, ended, info
