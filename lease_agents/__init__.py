"""Single-file offline RL agents, and the little that they share."""

import os
import sys
import threading

from lease_envs import share_cores

STOPS_WITH_PARENT = "LEASE_STOPS_WITH_PARENT"
"""Set for a candidate of `improve`, whose standard input is a pipe from it."""


def _stop_with_parent() -> None:
    """The pipe closes however the parent ends, even by SIGKILL."""
    os.read(0, 1)
    os._exit(1)


if sys.argv[:1] == ["-m"]:  # An agent is being run as a command, and has not yet imported torch.
    share_cores()
    if os.environ.pop(STOPS_WITH_PARENT, ""):
        threading.Thread(target=_stop_with_parent, daemon=True).start()
