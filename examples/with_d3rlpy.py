"""Train d3rlpy's IQL on a relabelled dataset, and judge it.

python examples/with_d3rlpy.py [BUILD] [STEPS]
"""

import sys

import d3rlpy

import lease_envs
from lease_envs.integrations.d3rlpy import to_d3rlpy

name = sys.argv[1] if len(sys.argv) > 1 else "hopper-medium-expert"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 10_000

training_set = lease_envs.load_training_set(f"LEASE-{name}")  # A task is built on first use.
data = training_set.data
weights = lease_envs.episode_weights(training_set.rewards(), data, transform=training_set.transform)
buffer = to_d3rlpy(f"lease/{name}-v0", weights=weights)
iql = d3rlpy.algos.IQLConfig(
    observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
    action_scaler=d3rlpy.preprocessing.MinMaxActionScaler(),
).create()
iql.fit(buffer, steps, steps, logger_adapter=d3rlpy.logging.NoopAdapterFactory())
policy = lease_envs.Remembering(iql.predict, data.channels)

print(f"Trained on {buffer.transition_count} transitions.")
scorer = lease_envs.make_scorer(training_set, None, 10)
print(scorer(policy, 0) if scorer else lease_envs.evaluate(name, {"iql": policy}))
