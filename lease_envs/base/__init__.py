"""Errors, atomic files, validation, arrays and optimisers. Nothing here is specific to RL."""
