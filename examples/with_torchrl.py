"""Fit the logged behaviour's value with TorchRL's replay buffer and TD(0) estimator.

python examples/with_torchrl.py [BUILD] [STEPS]
"""

import sys

import torch
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives.value import TD0Estimator

from lease_envs.integrations.torchrl import to_torchrl

name = sys.argv[1] if len(sys.argv) > 1 else "hopper-medium-expert"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 2000

buffer = to_torchrl(f"lease/{name}-v0", batch_size=256)
value = ValueOperator(MLP(buffer[0]["observation"].shape[-1], 1, num_cells=[64, 64]))
estimator = TD0Estimator(gamma=0.99, value_network=value)
optimiser = torch.optim.Adam(value.parameters(), 1e-3)
for _ in range(steps):
    batch = estimator(buffer.sample())
    loss = (value(batch)["state_value"] - batch["value_target"]).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"{len(buffer)} transitions; value loss {loss.item():.4f}")
