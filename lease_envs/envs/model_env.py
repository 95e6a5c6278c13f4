"""One learned environment."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from lease_envs.base.arrays import Array
from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import Build
from lease_envs.builds.pipeline import load_or_build
from lease_envs.learning.rewards.reward import Reward
from lease_envs.learning.world import Step

if TYPE_CHECKING:
    from lease_envs.tasks.pictures import Renderer


class ModelEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    """The build `name` as an environment: learned dynamics and learned reward, in raw units.

    An episode starts where a logged one did. Each step samples from a random elite, and the
    episode ends by the task's rule (or the learned one), or at the time limit.

    Args:
        name: A build, or a task, which is built on first use.
        report_uncertainty: Put `dynamics_uncertainty` and `reward_uncertainty` in `info`.
        uncertainty_penalty: Subtract this multiple of the two uncertainties' sum from the reward.
        render_mode: `rgb_array` draws the locomotion robots. Other builds have no picture.
        fingerprint: Refuse a build with any other fingerprint. Exported datasets pass theirs.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        name: str,
        report_uncertainty: bool = False,
        uncertainty_penalty: float = 0.0,
        *,
        render_mode: str | None = None,
        fingerprint: str | None = None,
    ) -> None:
        build = build_for_env(name, fingerprint, uncertainty_penalty)
        self.observation_space, self.action_space = build.spaces
        self.report_uncertainty = report_uncertainty
        self.uncertainty_penalty = uncertainty_penalty
        self._world, self._starts = build.world, build.start_states
        self._limit = build.max_episode_steps
        self._state: np.ndarray | None = None
        self._steps, self._distance = 0, 0.0
        self._renderer: Renderer | None = None
        self.metadata = {"render_modes": []}
        if build.task is not None and build.task.robot.observes_pose:
            fps = round(1 / build.task.robot.seconds_per_step)
            self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
            if render_mode == "rgb_array":
                from lease_envs.tasks import pictures  # Only drawing needs MuJoCo.

                self.render_mode, self._renderer = render_mode, pictures.Renderer(build.task)

    def set_reward(self, reward: Reward) -> None:
        """Pay `reward`, such as a `Refiner`'s, from now on."""
        self._world = replace(self._world, reward=reward)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, self._steps = self._starts[self.np_random.integers(len(self._starts)), None], 0
        self._distance = 0.0
        return self._state[0].copy(), {}

    def render(self) -> Any:
        if self._renderer is None or self._state is None:
            raise LeaseError(
                "Only hopper, walker2d and halfcheetah builds can be drawn. Make the env with "
                "render_mode='rgb_array', and call reset() first."
            )
        return self._renderer.picture(self._state[0], self._distance)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise LeaseError("The episode has not begun. Call reset() before step().")
        world, rng, action = self._world, self.np_random, np.asarray(action, np.float32)
        check_actions(action, world.action_low.shape)
        uncertain = self.report_uncertainty or self.uncertainty_penalty > 0
        outcome = world.step(self._state, action[None], rng, uncertain)
        self._state, self._steps = outcome.observations, self._steps + 1
        if self._renderer is not None:
            self._distance += self._renderer.advance(self._state).item()
        info = {}
        if self.report_uncertainty:
            info = {key: value.item() for key, value in uncertainties(outcome).items()}
        # Under gymnasium.make, which sets the spec, TimeLimit truncates where the caller chose.
        truncated = self.spec is None and self._steps >= self._limit
        terminated = outcome.terminations.item()
        reward = penalised(outcome, self.uncertainty_penalty).item()
        return outcome.observations[0].copy(), reward, terminated, truncated, info


def build_for_env(name: str, fingerprint: str | None, uncertainty_penalty: float) -> Build:
    if not 0 <= uncertainty_penalty <= 1e6:
        raise LeaseError(
            f"uncertainty_penalty is {uncertainty_penalty}. Pass a number from 0 to 1e6."
        )
    return load_or_build(name, fingerprint)


def check_actions(actions: Array, shape: tuple[int, ...]) -> None:
    if tuple(actions.shape) != shape:
        raise LeaseError(f"The action has shape {tuple(actions.shape)}. Pass shape {shape}.")
    # Looking at a tensor's values would make the host wait for the GPU.
    if isinstance(actions, np.ndarray) and not np.isfinite(actions).all():
        raise LeaseError("The action holds NaN or infinity. Check the policy that made it.")


def penalised(outcome: Step, penalty: float) -> Array:
    if outcome.dynamics_uncertainty is None:
        return outcome.rewards
    return outcome.rewards - penalty * (outcome.dynamics_uncertainty + outcome.reward_uncertainty)


def uncertainties(outcome: Step) -> dict[str, Any]:
    return {
        "dynamics_uncertainty": outcome.dynamics_uncertainty,
        "reward_uncertainty": outcome.reward_uncertainty,
    }
