"""Data in: every source becomes one checked `Transitions`."""
