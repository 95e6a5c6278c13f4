"""The tasks' simulators as D4RL had them.

Stored Minari datasets name these modules as their entry points, so they cannot move into `tasks`.
"""
