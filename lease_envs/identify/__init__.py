"""System identification: the channels' roles and the memory length, inferred from the logs."""
