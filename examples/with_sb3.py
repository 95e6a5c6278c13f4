"""Train PPO inside a guided env. If the build has the paper's reward model, refine it meanwhile.

python examples/with_sb3.py [BUILD] [STEPS]
"""

import sys

from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecMonitor

import lease_envs
from lease_envs.integrations.sb3 import ModelVecEnv, RefineCallback

name = sys.argv[1] if len(sys.argv) > 1 else "hopper-medium-expert"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 500_000

envs = VecMonitor(ModelVecEnv(name, num_envs=64, guided=True))

learner = PPO("MlpPolicy", envs, n_steps=32, batch_size=512, n_epochs=4, seed=0, device="cpu")
if lease_envs.load_build(name).settings.reward.model == "paper":
    refiner = lease_envs.Refiner(name, total_steps=steps)
    learner.learn(steps, callback=RefineCallback(refiner))
    print("Refinement:", refiner.record)
else:
    learner.learn(steps)
policy = lease_envs.to_policy(name, learner)
print(lease_envs.evaluate(name, {"ppo": policy}))
