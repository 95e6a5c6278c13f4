"""Train PPO only inside LEASE-hopper-medium-expert, and score it in the real simulator.

python -m benchmarks.model_based
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

import lease_envs
from benchmarks.records import RESULTS, Results
from benchmarks.train_bundled_policies import snapshot
from lease_envs import TASKS, episode_returns
from lease_envs.data.transitions import Act
from lease_envs.integrations.sb3 import ModelVecEnv

TASK = "hopper-medium-expert"


def score(act: Act, seed: int) -> float:
    returns = episode_returns(act, [lease_envs.make_simulator(TASK) for _ in range(10)], seed)
    return TASKS[TASK].robot.score(float(returns.mean()))


def random_policy(seed: int) -> Act:
    rng = np.random.default_rng(seed)
    return lambda observations: rng.uniform(-1, 1, (len(observations), 3))


def train(penalty: float, seed: int, steps: int) -> dict[str, Any]:
    envs = VecNormalize(ModelVecEnv(TASK, 128, uncertainty_penalty=penalty), clip_obs=1e6)
    learner = PPO(
        "MlpPolicy", envs, learning_rate=1e-3, n_steps=32, batch_size=1024, n_epochs=4, seed=seed,
        policy_kwargs={"activation_fn": torch.nn.ReLU}, device="cpu",
    )  # fmt: skip
    return {"score": score(snapshot(learner.learn(steps)), seed), "steps": steps}


def main(steps: int = 500_000, output: Path = RESULTS) -> None:
    results = Results("model-based", output)
    build = lease_envs.build(TASK)
    model, still = build.world.errors_by_horizon(build.data, build.held_out_rows)
    ahead = {str(t): [model[t - 1], still[t - 1]] for t in (1, 10, 25, 50, 100)}
    results.add("errors", **ahead, held_out=build.manifest["results"]["dynamics"]["held_out_error"])
    for seed in range(3):
        results.add(f"random/{seed}", score=score(random_policy(seed), seed))
        for penalty in (0.0, 0.5):
            if (key := f"penalty {penalty:g}/{seed}") not in results:
                results.add(key, **train(penalty, seed, steps))


if __name__ == "__main__":
    tyro.cli(main)
