"""Train the policies that the `bundled` source records from, with stable-baselines3.

    python -m benchmarks.train_bundled_policies --robot hopper

One run gives both policies: the expert is its best snapshot, and the medium policy is the earlier
snapshot nearest a target score. Run the command again to go on from the last snapshot.
"""

import json
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Literal

import gymnasium
import numpy as np
import torch
import tyro
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from lease_envs import Policy, episode_returns, load_policy, make_simulator
from lease_envs.data.channels import Channels, numbered
from lease_envs.tasks.bundled import ACTION_NOISE, POLICIES
from lease_envs.tasks.simulation import with_noise
from lease_envs.tasks.table import get_task


@dataclass(frozen=True)
class Recipe:
    algorithm: Literal["ppo", "sac"]
    snapshots: int
    snapshot_every: int
    medium_score: float


RECIPES = {
    "hopper": Recipe("ppo", 24, 131_072, 50),
    "walker2d": Recipe("ppo", 40, 131_072, 45),
    "halfcheetah": Recipe("sac", 18, 40_000, 42),  # PPO settles into a gait that scores about 60.
}
LAST_LOG_STD = -2.3


class EndWhenFlipped(gymnasium.Wrapper):
    """Keeps the cheetah, which has no such rule, from learning to slide along on its back."""

    def step(self, action: np.ndarray) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or abs(observation[1]) > 1.5, truncated, info


def make_learner(task: str, recipe: Recipe, seed: int) -> PPO | SAC:
    def simulators(count: int) -> DummyVecEnv:
        return DummyVecEnv([lambda: Monitor(EndWhenFlipped(make_simulator(task)))] * count)

    if recipe.algorithm == "sac":
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # type: ignore[attr-defined]
        return SAC(
            "MlpPolicy",
            simulators(8),
            learning_rate=1e-3,
            buffer_size=400_000,
            tau=0.01,
            learning_starts=10_000,
            gamma=0.98,
            ent_coef="auto_0.2",
            seed=seed,
            device="cpu",
            policy_kwargs={"optimizer_kwargs": {"fused": True}},
        )
    return PPO(
        "MlpPolicy",
        VecNormalize(simulators(64), clip_obs=1e6, gamma=0.995),
        n_steps=64,
        batch_size=1024,
        n_epochs=4,
        gamma=0.995,
        seed=seed,
        device="cpu",
        policy_kwargs={
            "net_arch": [128, 128],
            "activation_fn": torch.nn.ReLU,
            "optimizer_kwargs": {"fused": True, "eps": 1e-5},
        },
    )


def anneal(learner: PPO, progress: float) -> None:
    """Lower the rate, and narrow exploration towards the noise that recording adds: a policy
    trained under wide noise alone overshoots and falls when it runs without."""
    learner.lr_schedule = lambda _: 1e-3 * (1 - progress)
    learner.policy.log_std.data.clamp_(max=progress * LAST_LOG_STD)


def scalers(learner: PPO | SAC) -> dict[str, dict[str, np.ndarray]]:
    """The live fields of the running statistics, where the learner keeps any."""
    env = learner.get_vec_normalize_env()
    return {name: vars(getattr(env, name)) for name in ("obs_rms", "ret_rms")} if env else {}


def snapshot(learner: PPO | SAC) -> Policy:
    if isinstance(learner, SAC):
        modules = [*learner.actor.latent_pi, learner.actor.mu]
        squash = "tanh"
        mean, std = np.zeros(learner.actor.features_dim), np.ones(learner.actor.features_dim)
    else:
        modules = [*learner.policy.mlp_extractor.policy_net, learner.policy.action_net]
        squash = "clip"
        scaler = scalers(learner)["obs_rms"]
        mean, std = scaler["mean"], np.sqrt(scaler["var"] + 1e-8)
    layers = [
        (layer.weight.detach().numpy(), layer.bias.detach().numpy())
        for layer in modules
        if isinstance(layer, torch.nn.Linear)
    ]
    bound = np.ones(len(layers[-1][1]))
    channels = Channels.named(numbered("observation", len(mean)), numbered("action", len(bound)))
    return Policy(
        channels=channels.with_action_limits(-bound, bound),
        layers=layers,
        observation_mean=mean,
        observation_std=std,
        action_low=-bound,
        action_high=bound,
        squash=squash,
    )


def score(policy: Policy, task: str, episodes: int, seed: int) -> float:
    """The normalised score under the action noise that recording adds."""
    act = with_noise(policy, ACTION_NOISE, np.random.default_rng(seed))
    returns = episode_returns(act, [make_simulator(task) for _ in range(episodes)], seed)
    return get_task(task).robot.score(float(returns.mean()))


def train(task: str, recipe: Recipe, seed: int, folder: Path) -> dict[str, float]:
    """Train, and return the score of each snapshot file, in order."""
    learner = make_learner(task, recipe, seed)
    scores = {}
    state_file = folder / "learner.pt"
    progress_file = folder / "progress.json"
    if progress_file.exists():  # The optimisers and the replay buffer start afresh.
        progress = json.loads(progress_file.read_text())
        scores = progress["scores"]
        learner.num_timesteps = progress["steps"]
        learner.policy.load_state_dict(torch.load(state_file, weights_only=True))
        for name, fields in scalers(learner).items():
            fields.update({key: np.array(value) for key, value in progress[name].items()})
    while len(scores) < recipe.snapshots:
        if isinstance(learner, PPO):
            anneal(learner, len(scores) / recipe.snapshots)
        learner.learn(recipe.snapshot_every, reset_num_timesteps=False)
        name = f"{learner.num_timesteps}.safetensors"
        policy = snapshot(learner)
        policy.save(folder / name)
        scores[name] = score(policy, task, episodes=5, seed=seed)
        torch.save(learner.policy.state_dict(), state_file)
        progress = {"scores": scores, "steps": learner.num_timesteps, **scalers(learner)}
        progress_file.write_text(json.dumps(progress, default=lambda array: array.tolist()))
        recent = np.mean([[end["r"], end["l"]] for end in learner.ep_info_buffer or ()], axis=0)
        print(f"{name}: {scores[name]:.1f}; return and length {recent.round()}", flush=True)
    return scores


def main(robot: Literal["hopper", "walker2d", "halfcheetah"], seed: int = 0) -> None:
    """Train one robot and write its two policies into the package."""
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    task = f"{robot}-medium"
    recipe = RECIPES[robot]
    folder = Path("runs") / f"bundled-{robot}-{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    scores = train(task, recipe, seed, folder)
    # A late snapshot with a middling score is an expert that stumbles, not a slower policy.
    early = list(takewhile(lambda name: scores[name] < 80, scores))
    for level, names, target in (("medium", early, recipe.medium_score), ("expert", scores, 1000)):
        # Five episodes are noisy, so the nearest snapshots are scored again on more.
        nearest = sorted(names, key=lambda name: abs(scores[name] - target))[:4]
        again = {name: score(load_policy(folder / name), task, 30, seed + 100) for name in nearest}
        best = min(again, key=lambda name: abs(again[name] - target))
        load_policy(folder / best).save(
            POLICIES / f"{robot}-{level}.safetensors",
            algorithm=recipe.algorithm,
            seed=str(seed),
            steps=Path(best).stem,
        )
        print(f"{robot}-{level}: {best} scores {again[best]:.1f}")


if __name__ == "__main__":
    tyro.cli(main)
