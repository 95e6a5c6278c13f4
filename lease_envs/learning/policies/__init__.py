"""The stored policy, and the clones of the logs."""
