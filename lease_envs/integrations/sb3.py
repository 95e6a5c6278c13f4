"""stable-baselines3: the batched model as a `VecEnv`, and reward refinement as a callback."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, flatdim, flatten_space
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import RescaleAction

from lease_envs.base.errors import LeaseError, missing_extra
from lease_envs.builds.refiner import Refiner
from lease_envs.data.features import Features
from lease_envs.data.observations import flatten
from lease_envs.envs.learned_reward import LearnedReward, column_order
from lease_envs.envs.vector_env import ModelVectorEnv

try:
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import (
        StackedObservations,
        VecEnvWrapper,
        VecFrameStack,
        VecNormalize,
    )
    from stable_baselines3.common.vec_env.base_vec_env import (
        VecEnv,
        VecEnvIndices,
        VecEnvStepReturn,
    )
except ImportError as error:
    raise missing_extra("sb3", error) from error


class ModelVecEnv(VecEnv):
    """A build's batched env, as a stable-baselines3 `VecEnv`.

    Args:
        name: The build's name.
        num_envs: The number of envs.
        **options: Further arguments of `ModelVectorEnv`, such as `guided=True`.
    """

    def __init__(self, name: str, num_envs: int = 1, **options: Any) -> None:
        self.env = ModelVectorEnv(name, num_envs, autoreset_mode=AutoresetMode.SAME_STEP, **options)
        super().__init__(num_envs, self.env.single_observation_space, self.env.single_action_space)

    def reset(self) -> np.ndarray:
        observations, _ = self.env.reset(seed=self._seeds[0])
        for index, options in enumerate(self._options):
            if options:
                only = {"reset_mask": np.arange(self.num_envs) == index}
                observations, _ = self.env.reset(options=options | only)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminations, truncations, info = self.env.step(self._actions)
        reported = [key for key in info if key.endswith("uncertainty") and key[0] != "_"]
        infos: list[dict[str, Any]] = [
            {key: float(info[key][i]) for key in reported} for i in range(self.num_envs)
        ]
        for i in np.flatnonzero(terminations | truncations):
            infos[i]["terminal_observation"] = info["final_obs"][i]
            infos[i]["TimeLimit.truncated"] = not terminations[i]
        return observations, rewards.astype(np.float32), terminations | truncations, infos

    def close(self) -> None:
        self.env.close()

    # The envs are one object, so whatever is got, set or called holds for all of them.

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self.env, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        setattr(self.env, attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        result = getattr(self.env, method_name)(*args, **kwargs)
        return [result for _ in self._get_indices(indices)]

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None
    ) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


class RefineCallback(BaseCallback):
    """A callback that runs a `Refiner` on the learner's policy, counting env steps.

    The training envs (`ModelVecEnv`, `ModelEnv`, or any under `LearnedReward`) start on the
    pretrained reward and switch once to the refined one. A replay buffer is relabelled then.

    Args:
        refiner: The refiner, whose `total_steps` are env steps.
    """

    def __init__(self, refiner: Refiner) -> None:
        super().__init__()
        self.refiner = refiner

    def _on_training_start(self) -> None:
        if not self.training_env.has_attr("set_reward"):
            raise LeaseError(
                "The training env does not have a learned reward. Train in a LEASE env, or wrap "
                "yours in lease_envs.LearnedReward."
            )
        if self.training_env.env_is_wrapped(LearnedReward)[0] and self.refiner.channels.memory:
            raise LeaseError(
                "This build's rollouts have a memory, which a real env's observations lack. Refine "
                "in a LEASE env, or build with --memory 0."
            )
        self._translator = _WrapperTranslator(
            self.training_env, self.refiner.settings.selection.horizon
        )
        self.training_env.env_method("set_reward", self.refiner.reward)

    def _act(self, observations: np.ndarray) -> np.ndarray:
        outputs = self.model.predict(self._translator.seen(observations), deterministic=False)[0]
        return self._translator.raw_actions(observations, outputs)

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        """Refine between rollouts, when every step with the old reward is already in the buffer."""
        old = self.refiner.reward
        if self.refiner.step(self.num_timesteps, self._act) is None:
            return
        self.training_env.env_method("set_reward", self.refiner.reward)
        if (buffer := getattr(self.model, "replay_buffer", None)) is not None:
            count = buffer.size() * buffer.n_envs

            def rows(stored: Any) -> Any:
                if isinstance(stored, dict):
                    return {key: rows(part) for key, part in stored.items()}
                return stored.reshape(-1, *stored.shape[2:])[:count]

            observations = self._translator.raw(rows(buffer.observations), count)
            actions = rows(buffer.actions)
            continuous = isinstance(self.model.action_space, Box)
            actions = self.model.policy.unscale_action(actions) if continuous else actions[:, 0]
            actions = self._translator.raw_actions(observations, actions)
            # Adding the difference keeps any penalty that the step had.
            change = self.refiner.reward(observations, actions) - old(observations, actions)
            buffer.rewards[: buffer.size()] += change.reshape(buffer.size(), -1)


class _WrapperTranslator:
    """Converts between the learner's observations and actions, and those that the reward takes."""

    def __init__(self, envs: VecEnv, horizon: int) -> None:
        def attribute(name: str, default: Any) -> Any:
            return envs.get_attr(name, 0)[0] if envs.has_attr(name) else default

        self.reward_observations, self.reward_actions = attribute("reward_spaces", None)
        self.order = attribute("reading_order", slice(None))
        self.guide = attribute("guide", None)
        self.is_standardised = hasattr(self.reward_observations, "standardised")
        self.wrappers: list[VecEnv] = []
        self.horizon = horizon
        self.calls = 0
        while isinstance(envs, VecEnvWrapper):
            self.wrappers.insert(0, envs)
            envs = envs.venv
        self.space = envs.observation_space
        self.actions = envs.action_space
        flattened = isinstance(self.reward_observations, Dict) and not isinstance(self.space, Dict)
        self.order = column_order(self.reward_observations) if flattened else self.order
        known = (self.reward_observations, flatten_space(self.reward_observations))
        rescaled = self.actions != self.reward_actions
        if self.space not in known or (rescaled and not envs.env_is_wrapped(RescaleAction)[0]):
            raise LeaseError(
                "A wrapper changes the observations or actions between the learner and the learned "
                "reward. RefineCallback can follow FlattenObservation, RescaleAction, VecNormalize "
                "and VecFrameStack; leave out the others, or use a Refiner by itself."
            )
        self.stacks: dict[int, StackedObservations] = {}

    def seen(self, observations: np.ndarray) -> Any:
        """Convert one step of a batch of rollouts of `horizon` steps to what the learner would
        see."""
        if self.is_standardised:
            observations = self.guide.guided_observations(observations)
        seen: Any = np.empty_like(observations)
        seen[:, self.order] = observations
        if isinstance(self.space, Dict):
            keys = sorted(self.space)
            parts = np.split(
                seen, np.cumsum([flatdim(self.space[key]) for key in keys])[:-1], axis=1
            )
            seen = {
                k: p.reshape(len(p), *self.space[k].shape or ())
                for k, p in zip(keys, parts, strict=True)
            }
        else:
            seen = seen.reshape(len(seen), *self.space.shape or ())
        begins = self.calls % self.horizon == 0
        count = len(observations)
        self.calls += 1
        for index, wrapper in enumerate(self.wrappers):
            if isinstance(wrapper, VecNormalize):
                seen = wrapper.normalize_obs(seen)
            elif isinstance(wrapper, VecFrameStack):
                if begins:  # A rollout has no past, so its first frame fills the stack.
                    space = wrapper.venv.observation_space
                    depth = wrapper.stacked_obs.n_stack
                    self.stacks[index] = StackedObservations(count, depth, space)  # type: ignore[arg-type]
                for _ in range(self.stacks[index].n_stack if begins else 1):
                    stacked = self.stacks[index].update(seen, np.zeros(count, bool), [{}] * count)[
                        0
                    ]
                seen = stacked
        return seen

    def raw(self, stored: Any, count: int) -> np.ndarray:
        """Convert a replay buffer's observations, which are stacked but not normalised, to [count,
        O]."""

        def newest(frames: np.ndarray, space: Any) -> np.ndarray:
            return frames[..., -space.shape[-1] :]

        if isinstance(stored, dict):
            assert isinstance(self.space, Dict)
            return flatten({k: newest(v, self.space[k]) for k, v in stored.items()}, (count,))
        seen = flatten(newest(stored, self.space), (count,))[:, self.order]
        if not self.is_standardised:
            return seen
        mean, std = self.guide.observation_mean, self.guide.observation_std
        features = Features.for_policy(self.guide.channels)
        return features.inverted(seen[:, : len(mean)] / self.guide.guided_scale * std + mean)

    def raw_actions(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        own = self.actions
        logged = self.reward_actions
        if isinstance(own, Box) and own != logged:
            actions = logged.low + (actions - own.low) / (own.high - own.low) * (
                logged.high - logged.low
            )
        actions = self.guide(observations, actions) if self.guide else actions
        return actions
