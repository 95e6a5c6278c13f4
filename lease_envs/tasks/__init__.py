"""The table of tasks, their data, and pictures of their robots."""
