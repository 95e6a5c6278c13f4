"""Whole experiments: many runs over tasks, agents, variants and seeds."""
