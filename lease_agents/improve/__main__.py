"""The command `python -m lease_agents.improve`."""

from lease_agents import flags
from lease_agents.improve import AGENT, PRESETS, train
from lease_envs import plain_errors

with plain_errors():
    train(flags.parse(AGENT, PRESETS))
