"""A build as a single Gymnasium env."""

from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import Build
from lease_envs.builds.making import load_or_build
from lease_envs.data.stepping import NO_ROW
from lease_envs.envs.rules import Rules, State, checked_penalty
from lease_envs.rewards.reward import Reward

if TYPE_CHECKING:
    from lease_envs.tasks.pictures import Renderer


class ModelEnv(gymnasium.Env):
    """A build as a Gymnasium env, with learned dynamics and a learned reward, in the data's units.

    An episode starts where a logged one did. Each step samples from a random elite. The episode
    ends by the task's termination rule or the learned one, or at the time limit.

    Args:
        name: A build or its name. A task is built on first use.
        report_uncertainty: Put `dynamics_uncertainty` and `reward_uncertainty` in `info`.
        uncertainty_penalty: Subtract this multiple of the two uncertainties' sum from the reward.
        guided: Make the env for residual RL: short episodes from logged states, in which an action
            corrects the build's `guide` and leaving the data is penalised. Its observations are
            standardised, and `to_policy` turns its agents into policies.
        render_mode: `rgb_array` draws the locomotion robots. Other builds have no picture.
        fingerprint: Refuse a build with any other fingerprint. Exported datasets pass theirs.
        **keywords: The parts of `guided`, one by one: `start`, `horizon`, `reach`,
            `correction_penalty`, `disagreement_penalty`, `max_disagreement`, `noise`,
            `noise_floor`, `model_spread`, `margin` and `standardise`. See docs/envs.md.

    Raises:
        LeaseError: If there is no such build, or a keyword is invalid.

    Examples:
        >>> env = gymnasium.make("LEASE-tank-v0")
        >>> observation, info = env.reset(seed=0)
        >>> observation, reward, terminated, truncated, info = env.step([60.0])
        >>> terminated, truncated
        (False, False)
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        name: str | Build,
        report_uncertainty: bool = False,
        uncertainty_penalty: float = 0.0,
        *,
        guided: bool = False,
        render_mode: str | None = None,
        fingerprint: str | None = None,
        **keywords: object,
    ) -> None:
        build = load_or_build(name, fingerprint)
        self.report_uncertainty = report_uncertainty
        self.uncertainty_penalty = checked_penalty(uncertainty_penalty)
        self._rules = Rules.of(build, guided, keywords)
        self.guide = self._rules.guide
        self.reward_spaces = self._rules.spaces
        self.observation_space, self.action_space = self._rules.spaces
        self._limit = build.max_episode_steps
        self._horizon = self._rules.keywords.horizon or np.inf
        self._state: State | None = None
        self._steps = 0
        self._distance = 0.0
        self._renderer: Renderer | None = None
        self.metadata = {"render_modes": []}
        if build.task is not None and build.task.robot.observes_pose:
            fps = round(1 / build.task.robot.seconds_per_step)
            self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
            if render_mode == "rgb_array":
                from lease_envs.tasks import pictures  # Only drawing needs MuJoCo.

                self.render_mode = render_mode
                self._renderer = pictures.Renderer(build.task)

    def set_reward(self, reward: Reward) -> None:
        """Use another reward from now on.

        Args:
            reward: The new reward, such as a `Refiner`'s.
        """
        self._rules = self._rules.with_reward(reward)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Begin an episode.

        Args:
            seed: Seeds the start and the model's noise.
            options: `{"observation": ...}` says where to start, in the data's units. Its set
                points are then held.

        Returns:
            The first observation [O], and an empty info.

        Raises:
            LeaseError: If a given observation lies outside the observation space.
        """
        super().reset(seed=seed)
        rules = self._rules
        if (given := (options or {}).get("observation")) is not None:
            observations = rules.checked_starts(given, 1)
            rows = np.array([NO_ROW])
        else:
            pick = [self.np_random.integers(len(rules.starts))]
            observations = rules.starts[pick]
            rows = rules.start_rows[pick]
        mixtures = rules.mixtures(
            np.zeros((1, rules.world.dynamics.size), np.float32), self.np_random
        )
        self._state = State(observations, rows, mixtures)
        self._steps = 0
        self._distance = 0.0
        return rules.observe(observations)[0], {}

    def render(self) -> Any:
        if self._renderer is None or self._state is None:
            raise LeaseError(
                "Only hopper, walker2d and halfcheetah builds can be drawn. Make the env with "
                "render_mode='rgb_array', and call reset() first."
            )
        return self._renderer.picture(self._state.observations[0], self._distance)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Take one step in the model.

        Args:
            action: [A], or the index of a discrete action. In the guided env, a correction in [-1,
                1].

        Returns:
            The observation [O], the reward, whether it terminated, whether it was truncated, and
            info.

        Raises:
            LeaseError: If the action has another shape or is not finite, or `reset` was not called.
        """
        if self._state is None:
            raise LeaseError("The episode has not begun. Call reset() before step().")
        outcome = self._rules.step(
            self._state,
            self._rules.checked_actions(action, ())[None],
            self.np_random,
            report=self.report_uncertainty,
            penalty=self.uncertainty_penalty,
        )
        self._state = outcome.state
        self._steps += 1
        if self._renderer is not None:
            self._distance += self._renderer.advance(outcome.state.observations).item()
        # Under gymnasium.make, which sets the spec, TimeLimit truncates where the caller chose.
        truncated = self._steps >= self._horizon or (
            self.spec is None and self._steps >= self._limit
        )
        info = {key: value.item() for key, value in outcome.info.items()}
        observation = self._rules.observe(outcome.state.observations)[0]
        return observation, outcome.rewards.item(), outcome.terminations.item(), truncated, info
