"""From inputs to a stored build."""
