"""Single-file offline RL agents, and the little that they share."""
