"""Off-policy evaluation: whether a policy beats the logs, decided without a simulator."""
