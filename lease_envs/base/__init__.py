"""Errors, atomic files, validation and array helpers. Nothing here knows of RL."""
