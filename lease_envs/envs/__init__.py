"""A build as a Gymnasium env, and scoring in a real simulator."""
