"""Estimating what a policy would earn, without a simulator."""
