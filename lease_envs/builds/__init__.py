"""From inputs to a stored build and its Minari dataset."""
