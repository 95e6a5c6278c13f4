"""A build as a Gymnasium env."""
