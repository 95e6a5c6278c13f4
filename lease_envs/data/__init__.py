"""Logged data: every source is read into one validated `Transitions`."""
