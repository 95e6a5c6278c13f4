"""stable-baselines3: the batched model as a `VecEnv`, and reward refinement as a callback."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from lease_envs.base.errors import LeaseError
from lease_envs.builds.refiner import Refiner
from lease_envs.envs.vector_env import ModelVectorEnv

try:
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env.base_vec_env import (
        VecEnv,
        VecEnvIndices,
        VecEnvStepReturn,
    )
except ImportError as error:
    raise LeaseError("This needs stable-baselines3: pip install stable-baselines3") from error


class ModelVecEnv(VecEnv):
    """`num_envs` learned envs, stepped as one batch. `options` go to `ModelVectorEnv`."""

    def __init__(self, name: str, num_envs: int = 1, **options: Any) -> None:
        self.env = ModelVectorEnv(name, num_envs, autoreset_mode=AutoresetMode.SAME_STEP, **options)
        super().__init__(num_envs, self.env.single_observation_space, self.env.single_action_space)

    def reset(self) -> np.ndarray:
        observations, _ = self.env.reset(seed=self._seeds[0])
        self._reset_seeds()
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
    """Runs `refiner` on the learner's policy, counting env steps.

    The training envs (`ModelVecEnv`, `ModelEnv`, or any under `LearnedReward`) start on the
    pretrained reward and switch once to the refined one. A replay buffer is relabelled then.
    """

    def __init__(self, refiner: Refiner) -> None:
        super().__init__()
        self.refiner = refiner

    def _on_training_start(self) -> None:
        if not self.training_env.has_attr("set_reward"):
            raise LeaseError(
                "The training env does not pay a learned reward. Train in a LEASE env, or wrap "
                "yours in lease_envs.LearnedReward."
            )
        self.training_env.env_method("set_reward", self.refiner.reward)

    def _act(self, observations: np.ndarray) -> np.ndarray:
        scaler = self.model.get_vec_normalize_env()
        seen = scaler.normalize_obs(observations) if scaler else observations
        return self.model.predict(seen, deterministic=False)[0]

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        """Between rollouts, every step that was paid the old reward is already in the buffer."""
        old = self.refiner.reward
        if self.refiner.step(self.num_timesteps, self._act) is None:
            return
        self.training_env.env_method("set_reward", self.refiner.reward)
        if (buffer := getattr(self.model, "replay_buffer", None)) is not None:
            filled = slice(buffer.size())
            observations = buffer.observations[filled]
            actions = self.model.policy.unscale_action(buffer.actions[filled])
            # Adding the difference keeps any uncertainty penalty that the step paid.
            change = self.refiner.reward(observations, actions) - old(observations, actions)
            buffer.rewards[filled] += change
