"""The tasks' simulators as D4RL had them. Stored datasets name these modules, so they stay put."""
