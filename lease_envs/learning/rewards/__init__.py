"""Rewards learned from preferences, and how far to trust them."""
