"""The stored policy, and the policies that are cloned from the logs."""
