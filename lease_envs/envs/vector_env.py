"""A build as many Gymnasium envs, stepped as one batch."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from lease_envs.base.devices import choose_device, hidden_type, with_hidden_type
from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import Build
from lease_envs.builds.making import load_or_build
from lease_envs.data.stepping import NO_ROW
from lease_envs.dynamics.world_model import NOT_FINITE
from lease_envs.envs.rules import Rules, State, checked_penalty
from lease_envs.rewards.reward import Reward

TensorStep = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]


class ModelVectorEnv(VectorEnv):
    """N copies of `ModelEnv`, stepped as one batch.

    `reset` and `step` use NumPy. `reset_tensors` and `step_tensors` do the same on tensors that
    stay on `device`.

    Args:
        name: A build or its name. A task is built on first use.
        num_envs: The number of envs, N.
        report_uncertainty: As for `ModelEnv`.
        uncertainty_penalty: As for `ModelEnv`.
        max_episode_steps: The time limit. By default the build's, and -1 means none.
        autoreset_mode: Any of Gymnasium's three.
        device: The torch device.
        precision: The type of the transition model's hidden layers. `auto` is bfloat16 on CPUs that
            have it, and `float32` elsewhere.
        guided: As for `ModelEnv`.
        render_mode: It must be None, since the batched env draws nothing.
        fingerprint: As for `ModelEnv`.
        **keywords: As for `ModelEnv`.

    Raises:
        LeaseError: If there is no such build, or an argument is invalid.

    Examples:
        >>> envs = gymnasium.make_vec("LEASE-tank-v0", num_envs=8)
        >>> observations, info = envs.reset(seed=0)
        >>> envs.step(np.full((8, 1), 60))[1].shape
        (8,)
    """

    def __init__(
        self,
        name: str | Build,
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
        self.num_envs = num_envs
        self.device = choose_device(device)
        self.metadata = {"autoreset_mode": AutoresetMode(autoreset_mode), "render_modes": []}
        rules = Rules.of(build, guided, keywords, str(self.device))
        self.guide = rules.guide
        self.reward_spaces = rules.spaces
        self.single_observation_space, self.single_action_space = rules.spaces
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        limits = (max_episode_steps or build.max_episode_steps, rules.keywords.horizon)
        self._limit = min((limit for limit in limits if limit and limit > 0), default=2**62)
        rules = rules.convert(self._tensor)
        dynamics = with_hidden_type(rules.world.dynamics, hidden_type(precision, self.device))
        self._rules = replace(rules, world=replace(rules.world, dynamics=dynamics))
        self._generator = torch.Generator(self.device)
        self._state = State(
            observations=rules.starts[:1].repeat(num_envs, 1),
            rows=rules.start_rows[:1].repeat(num_envs),
            mixtures=torch.zeros(num_envs, dynamics.size, device=self.device),
        )
        self._steps = torch.zeros(num_envs, dtype=torch.int64, device=self.device)
        self._ended = torch.zeros(num_envs, dtype=torch.bool, device=self.device)
        self._begun = False

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=self.device)

    def set_reward(self, reward: Reward) -> None:
        """Use another reward from now on.

        Args:
            reward: The new reward, such as a `Refiner`'s.
        """
        self._rules = self._rules.with_reward(reward, self._tensor)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Collect everything that changes as the envs run, for a checkpoint.

        Returns:
            Tensors by name.
        """
        random = self._generator.get_state()
        return {
            "states": self._state.observations,
            "rows": self._state.rows,
            "steps": self._steps,
            "ended": self._ended,
            "mixtures": self._state.mixtures,
            "random": random,
        }

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        """Restore the envs from a checkpoint.

        Args:
            state: What `state_dict` returned.
        """
        own = {key: value.to(self.device) for key, value in state.items()}
        self._state = State(own["states"], own["rows"], own["mixtures"])
        self._steps = own["steps"]
        self._ended = own["ended"]
        self._generator.set_state(state["random"])
        self._begun = True

    def _take(self, mask: torch.Tensor, new: State) -> None:
        self._state = State(
            observations=torch.where(mask[:, None], new.observations, self._state.observations),
            rows=torch.where(mask, new.rows, self._state.rows),
            mixtures=torch.where(mask[:, None], new.mixtures, self._state.mixtures),
        )

    def _restart(self, mask: torch.Tensor) -> None:
        rules = self._rules
        picks = torch.randint(
            len(rules.starts), mask.shape, generator=self._generator, device=self.device
        )
        mixtures = rules.mixtures(self._state.mixtures, self._generator)
        self._take(mask, State(rules.starts[picks], rules.start_rows[picks], mixtures))
        self._steps = self._steps * ~mask
        self._ended = self._ended & ~mask

    def reset_tensors(
        self,
        *,
        seed: int | None = None,
        mask: torch.Tensor | None = None,
        observations: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Begin new episodes.

        Args:
            seed: Seeds the one random stream that the envs share.
            mask: [N]: which envs to restart. By default all.
            observations: [N, O]: where they start. By default where logged episodes did.

        Returns:
            The observations [N, O].

        Raises:
            LeaseError: If a mask has another shape, or comes before a full reset.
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
            self._take(
                mask,
                State(observations, torch.full_like(self._steps, NO_ROW), self._state.mixtures),
            )
        self._begun = True
        return self._rules.observe(self._state.observations)

    @torch.no_grad()
    def step_tensors(self, actions: torch.Tensor) -> TensorStep:
        """Step every env.

        Args:
            actions: [N, A], or the indices [N] of discrete actions.

        Returns:
            The observations, rewards, terminations, truncations and info. In same-step autoreset
            mode, `info["final_obs"]` [N, O] is always there.

        Raises:
            LeaseError: If the actions have another shape or are not finite, or an env needs a
                reset.
        """
        mode = self.metadata["autoreset_mode"]
        if not self._begun or (mode == AutoresetMode.DISABLED and self._ended.any()):
            raise LeaseError("An env has ended or has not begun. Call reset() before step().")
        if actions.shape != self.action_space.shape:
            raise LeaseError(
                f"The action has shape {tuple(actions.shape)}. Pass {self.action_space.shape}."
            )
        if actions.is_cpu and not actions.isfinite().all():
            raise LeaseError(NOT_FINITE)
        outcome = self._rules.step(
            self._state,
            actions.float() if actions.ndim == 2 else actions.long(),
            self._generator,
            report=self.report_uncertainty,
            penalty=self.uncertainty_penalty,
        )
        if not actions.is_cpu:  # A check would wait for the device, so NaN shows in the reward.
            outcome = outcome._replace(
                rewards=outcome.rewards + 0 * actions.reshape(self.num_envs, -1).sum(1)
            )
        self._state = outcome.state
        self._steps = self._steps + 1

        # In next-step mode, an env that has just ended spends this step on its reset.
        resting = self._ended
        live = ~resting
        terminations = outcome.terminations & live
        truncations = (self._steps >= self._limit) & live
        self._ended = terminations | truncations
        info = {key: value * live for key, value in outcome.info.items()}
        if mode == AutoresetMode.SAME_STEP:
            info["final_obs"] = self._rules.observe(self._state.observations)
            self._restart(self._ended)
        elif mode == AutoresetMode.NEXT_STEP:
            self._restart(resting)
        return (
            self._rules.observe(self._state.observations),
            outcome.rewards * live,
            terminations,
            truncations,
            info,
        )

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
        finals = info.pop("final_obs", None)
        ended = terminations | truncations
        info |= {f"_{key}": np.ones(self.num_envs, bool) for key in info}
        if finals is not None and ended.any():
            final_obs = np.full(self.num_envs, None)
            for index in np.flatnonzero(ended):
                final_obs[index] = finals[index]
            final_info = {key: np.where(ended, v, np.zeros_like(v)) for key, v in info.items()}
            info |= {"final_obs": final_obs, "_final_obs": ended}
            info |= {"final_info": final_info, "_final_info": ended.copy()}
        return observations, rewards.astype(np.float64), terminations, truncations, info
