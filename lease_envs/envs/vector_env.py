"""Many learned environments, stepped as one batch."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from lease_envs.base.errors import LeaseError
from lease_envs.envs.model_env import build_for_env, check_actions, penalised, uncertainties
from lease_envs.learning.devices import hidden_type
from lease_envs.learning.rewards.reward import Reward
from lease_envs.learning.training import to_tensors, with_hidden_type

TensorStep = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]


class ModelVectorEnv(VectorEnv):
    """`num_envs` copies of `ModelEnv`, which see for the shared arguments.

    `reset` and `step` speak NumPy. `reset_tensors` and `step_tensors` do the same work on tensors
    that stay on `device`.

    Args:
        max_episode_steps: The time limit. By default the build's.
        autoreset_mode: Any of Gymnasium's three.
        precision: Of the dynamics' hidden layers. `auto` is bfloat16 on CPUs that have it, and
            `float32` elsewhere.
    """

    def __init__(
        self,
        name: str,
        num_envs: int = 1,
        report_uncertainty: bool = False,
        uncertainty_penalty: float = 0.0,
        *,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        device: str | torch.device = "cpu",
        precision: str = "auto",
        fingerprint: str | None = None,
    ) -> None:
        if num_envs < 1:
            raise LeaseError(f"num_envs is {num_envs}. Pass 1 or more.")
        build = build_for_env(name, fingerprint, uncertainty_penalty)
        self.num_envs, self.device = num_envs, torch.device(device)
        self.metadata = {"autoreset_mode": AutoresetMode(autoreset_mode), "render_modes": []}
        self.single_observation_space, self.single_action_space = build.spaces
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.report_uncertainty = report_uncertainty
        self.uncertainty_penalty = uncertainty_penalty
        self._limit = max_episode_steps or build.max_episode_steps
        world = build.world.convert(lambda array: torch.tensor(array, device=device))
        dynamics = with_hidden_type(world.dynamics, hidden_type(precision, self.device))
        self._world = replace(world, dynamics=dynamics)
        self._starts = torch.tensor(build.start_states, device=device)
        self._generator = torch.Generator(device)
        self._states = self._starts[:1].repeat(num_envs, 1)
        self._steps = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self._ended = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self._begun = False

    def set_reward(self, reward: Reward) -> None:
        """Pay `reward`, such as a `Refiner`'s, from now on."""
        reward = replace(reward, model=to_tensors(reward.model, self.device))
        self._world = replace(self._world, reward=reward)

    def _restart(self, mask: torch.Tensor) -> None:
        picks = torch.randint(
            len(self._starts), mask.shape, generator=self._generator, device=self.device
        )
        self._states = torch.where(mask[:, None], self._starts[picks], self._states)
        self._steps = self._steps * ~mask
        self._ended = self._ended & ~mask

    def reset_tensors(
        self, *, seed: int | None = None, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Restart every env, or those in the boolean `mask` [N]. Returns observations [N, O]."""
        if mask is not None and (mask.shape != self._ended.shape or not self._begun):
            raise LeaseError(
                f"A reset mask needs {self.num_envs} booleans, and a full reset() before it."
            )
        super().reset(seed=seed)
        if seed is not None or not self._begun:
            self._generator.manual_seed(int(self.np_random.integers(2**63)))
        self._restart(torch.ones_like(self._ended) if mask is None else mask)
        self._begun = True
        return self._states.clone()

    @torch.no_grad()
    def step_tensors(self, actions: torch.Tensor) -> TensorStep:
        """As `step`, except that in same-step mode `info["final_obs"]` is always there, [N, O]."""
        mode, world = self.metadata["autoreset_mode"], self._world
        if not self._begun or (mode == AutoresetMode.DISABLED and self._ended.any()):
            raise LeaseError("An env has ended or has not begun. Call reset() before step().")
        check_actions(actions, (self.num_envs, len(world.action_low)))
        uncertain = self.report_uncertainty or self.uncertainty_penalty > 0
        outcome = world.step(self._states, actions.float(), self._generator, uncertain)
        rewards = penalised(outcome, self.uncertainty_penalty)

        # In next-step mode, an env that has just ended spends this step on its reset.
        resting, live = self._ended, ~self._ended
        self._states, self._steps = outcome.observations, self._steps + 1
        terminations, truncations = outcome.terminations & live, (self._steps >= self._limit) & live
        self._ended = terminations | truncations
        info = {}
        if self.report_uncertainty:
            info = {key: value * live for key, value in uncertainties(outcome).items()}
        if mode == AutoresetMode.SAME_STEP:
            info["final_obs"] = self._states
            self._restart(self._ended)
        elif mode == AutoresetMode.NEXT_STEP:
            self._restart(resting)
        return self._states.clone(), rewards * live, terminations, truncations, info

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        if isinstance(seed, list | tuple):
            raise LeaseError("The envs share one random stream. Pass one seed, not a list.")
        mask = (options or {}).get("reset_mask")
        mask = mask if mask is None else torch.tensor(mask, dtype=torch.bool, device=self.device)
        return self.reset_tensors(seed=seed, mask=mask).cpu().numpy(), {}

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        actions = np.array(actions, np.float32)
        check_actions(actions, (self.num_envs, len(self._world.action_low)))
        *results, extras = self.step_tensors(torch.from_numpy(actions).to(self.device))
        observations, rewards, terminations, truncations = (x.cpu().numpy() for x in results)
        info: dict[str, Any] = {key: value.cpu().numpy() for key, value in extras.items()}
        finals, ended = info.pop("final_obs", None), terminations | truncations
        info |= {f"_{key}": np.ones(self.num_envs, bool) for key in info}
        if finals is not None and ended.any():
            final_obs = np.full(self.num_envs, None)
            for index in np.flatnonzero(ended):
                final_obs[index] = finals[index]
            final_info = {key: np.where(ended, v, np.zeros_like(v)) for key, v in info.items()}
            info |= {"final_obs": final_obs, "_final_obs": ended}
            info |= {"final_info": final_info, "_final_info": ended.copy()}
        return observations, rewards.astype(np.float64), terminations, truncations, info
