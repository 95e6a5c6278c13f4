"""A build as a relabelled Minari dataset."""
