"""Single-file offline RL agents, and the little that they share."""

import sys

from lease_envs import share_cores

if sys.argv[:1] == ["-m"]:  # An agent is being run as a command, and has not yet imported torch.
    share_cores()
