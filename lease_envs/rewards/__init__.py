"""Reward learning from preferences: the models, their fitting, and how far to trust them."""
