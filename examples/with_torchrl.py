"""Train TorchRL's IQL on a relabelled dataset, and judge it.

python examples/with_torchrl.py [BUILD] [STEPS]
"""

import sys

import numpy as np
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import IQLLoss, SoftUpdate

import lease_envs
from lease_envs.integrations.torchrl import to_torchrl

name = sys.argv[1] if len(sys.argv) > 1 else "hopper-medium-expert"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 10_000

training_set = lease_envs.load_training_set(f"LEASE-{name}")  # A task is built on first use.
data = training_set.data
weights = lease_envs.episode_weights(training_set.rewards(), data, transform=training_set.transform)
buffer = to_torchrl(f"lease/{name}-v0", batch_size=256, weights=weights)
mean, std = map(torch.from_numpy, data.observation_moments)
low, high = torch.from_numpy(data.action_low), torch.from_numpy(data.action_high)


def network(inputs: int, outputs: int) -> MLP:
    return MLP(inputs, outputs, num_cells=[256, 256], activation_class=torch.nn.ReLU)


gaussian = torch.nn.Sequential(network(len(mean), 2 * len(low)), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(gaussian, ["observation"], ["loc", "scale"]),
    ["loc", "scale"],
    distribution_class=IndependentNormal,
)
critic = ValueOperator(network(len(mean) + len(low), 1), ["observation", "action"])
loss = IQLLoss(actor, critic, ValueOperator(network(len(mean), 1)), temperature=3, expectile=0.7)
targets = SoftUpdate(loss, tau=0.005)
optimiser = torch.optim.Adam(loss.parameters(), 3e-4)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
for _ in range(steps):
    batch = buffer.sample()
    for key in ("observation", ("next", "observation")):
        batch[key] = (batch[key] - mean) / std
    batch["action"] = (batch["action"] - low) / (high - low) * 2 - 1
    losses = loss(batch)
    optimiser.zero_grad()
    (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_value"]).backward()
    optimiser.step()
    schedule.step()
    targets.step()


@torch.no_grad()
def act(observations: np.ndarray) -> np.ndarray:
    centre, _ = gaussian((torch.as_tensor(observations).float() - mean) / std)
    return (low + (centre.clamp(-1, 1) + 1) / 2 * (high - low)).numpy()


policy = lease_envs.Remembering(act, data.channels)

print(f"Trained on {len(buffer)} transitions.")
scorer = lease_envs.make_scorer(training_set, None, 10)
print(scorer(policy, 0) if scorer else lease_envs.evaluate(name, {"iql": policy}))
