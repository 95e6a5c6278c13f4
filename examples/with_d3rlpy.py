"""Train d3rlpy's IQL on a relabelled dataset.

python examples/with_d3rlpy.py [BUILD] [STEPS]
"""

import sys

import d3rlpy

from lease_envs.integrations.d3rlpy import to_d3rlpy

name = sys.argv[1] if len(sys.argv) > 1 else "hopper-medium-expert"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 10_000

buffer = to_d3rlpy(f"lease/{name}-v0")
iql = d3rlpy.algos.IQLConfig(
    observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
    action_scaler=d3rlpy.preprocessing.MinMaxActionScaler(),
).create()
history = iql.fit(buffer, steps, steps, logger_adapter=d3rlpy.logging.NoopAdapterFactory())
print(f"{buffer.transition_count} transitions; critic loss {history[-1][1]['critic_loss']:.4f}")
