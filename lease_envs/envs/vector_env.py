"""Many learned environments, stepped as one batch."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from lease_envs.base.errors import LeaseError
from lease_envs.builds.pipeline import load_or_build
from lease_envs.envs.rules import Rules, checked_penalty
from lease_envs.learning.devices import choose_device, hidden_type
from lease_envs.learning.rewards.reward import Reward
from lease_envs.learning.training import with_hidden_type

TensorStep = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]


class ModelVectorEnv(VectorEnv):
    """`num_envs` copies of `ModelEnv`, which see for the shared arguments.

    `reset` and `step` speak NumPy. `reset_tensors` and `step_tensors` do the same work on tensors
    that stay on `device`.

    Args:
        max_episode_steps: The time limit. By default the build's; -1 is none.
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
        guided: bool = False,
        render_mode: str | None = None,
        fingerprint: str | None = None,
        **keywords: object,
    ) -> None:
        if num_envs < 1:
            raise LeaseError(f"num_envs is {num_envs}. Pass 1 or more.")
        if max_episode_steps is not None and max_episode_steps < 1 and max_episode_steps != -1:
            raise LeaseError(f"max_episode_steps is {max_episode_steps}. Pass 1 or more, or -1.")
        if render_mode is not None:
            raise LeaseError("The batched env draws nothing. Add vectorization_mode='sync'.")
        build = load_or_build(name, fingerprint)
        self.report_uncertainty = report_uncertainty
        self.uncertainty_penalty = checked_penalty(uncertainty_penalty)
        self.num_envs, self.device = num_envs, choose_device(device)
        self.metadata = {"autoreset_mode": AutoresetMode(autoreset_mode), "render_modes": []}
        rules = Rules.of(build, guided, keywords, str(self.device))
        self.guide, self.paid_spaces = rules.guide, rules.spaces
        self.single_observation_space, self.single_action_space = rules.spaces
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        limits = (max_episode_steps or build.max_episode_steps, rules.keywords.horizon)
        self._limit = min((limit for limit in limits if limit and limit > 0), default=2**62)
        rules = rules.convert(self._tensor)
        dynamics = with_hidden_type(rules.world.dynamics, hidden_type(precision, self.device))
        self._rules = replace(rules, world=replace(rules.world, dynamics=dynamics))
        self._starts = rules.starts
        self._generator = torch.Generator(self.device)
        self._states = self._starts[:1].repeat(num_envs, 1)
        self._steps = torch.zeros(num_envs, dtype=torch.int64, device=self.device)
        self._ended = torch.zeros(num_envs, dtype=torch.bool, device=self.device)
        self._mixtures = torch.zeros(num_envs, dynamics.size, device=self.device)
        self._begun = False

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=self.device)

    def set_reward(self, reward: Reward) -> None:
        """Pay `reward`, such as a `Refiner`'s, from now on."""
        self._rules = self._rules.paying(reward, self._tensor)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """All that changes as the envs run, for a checkpoint."""
        random = self._generator.get_state()
        return {
            "states": self._states,
            "steps": self._steps,
            "ended": self._ended,
            "mixtures": self._mixtures,
            "random": random,
        }

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._states, self._steps, self._ended, self._mixtures = (
            state[k].to(self.device) for k in ("states", "steps", "ended", "mixtures")
        )
        self._generator.set_state(state["random"])
        self._begun = True

    def _restart(self, mask: torch.Tensor) -> None:
        picks = torch.randint(
            len(self._starts), mask.shape, generator=self._generator, device=self.device
        )
        self._states = torch.where(mask[:, None], self._starts[picks], self._states)
        if (fresh := self._rules.mixtures(self._mixtures, self._generator)) is not self._mixtures:
            self._mixtures = torch.where(mask[:, None], fresh, self._mixtures)
        self._steps = self._steps * ~mask
        self._ended = self._ended & ~mask

    def reset_tensors(
        self,
        *,
        seed: int | None = None,
        mask: torch.Tensor | None = None,
        observations: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Restart every env, or those in the boolean `mask` [N]. Returns observations [N, O].

        Given `observations` [N, O], they start there.
        """
        if mask is not None and (mask.shape != self._ended.shape or not self._begun):
            raise LeaseError(
                f"A reset mask needs {self.num_envs} booleans, and a full reset() before it."
            )
        super().reset(seed=seed)
        if seed is not None or not self._begun:
            self._generator.manual_seed(int(self.np_random.integers(2**63)))
        self._restart(mask := torch.ones_like(self._ended) if mask is None else mask)
        if observations is not None:
            self._states = torch.where(mask[:, None], observations, self._states)
        self._begun = True
        return self._states.clone()

    @torch.no_grad()
    def step_tensors(self, actions: torch.Tensor) -> TensorStep:
        """As `step`, except that in same-step mode `info["final_obs"]` is always there, [N, O]."""
        mode = self.metadata["autoreset_mode"]
        if not self._begun or (mode == AutoresetMode.DISABLED and self._ended.any()):
            raise LeaseError("An env has ended or has not begun. Call reset() before step().")
        if actions.shape != self.action_space.shape:
            raise LeaseError(
                f"The action has shape {tuple(actions.shape)}. Pass {self.action_space.shape}."
            )
        self._states, rewards, terminations, reported = self._rules.step(
            self._states, actions.float() if actions.ndim == 2 else actions.long(), self._mixtures,
            self._generator, self.report_uncertainty, self.uncertainty_penalty,
        )  # fmt: skip

        # In next-step mode, an env that has just ended spends this step on its reset.
        resting, live, self._steps = self._ended, ~self._ended, self._steps + 1
        terminations, truncations = terminations & live, (self._steps >= self._limit) & live
        self._ended = terminations | truncations
        info = {key: value * live for key, value in reported.items()}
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
        if (given := (options or {}).get("observation")) is not None:
            given = self._tensor(self._rules.checked_starts(given, self.num_envs))
        return self.reset_tensors(seed=seed, mask=mask, observations=given).cpu().numpy(), {}

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        actions = self._rules.checked_actions(actions, (self.num_envs,))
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
