"""A model of the controller that made the logs, for a plant that strays from the logged episode."""

import numpy as np

from lease_envs.base.arrays import ridge
from lease_envs.data.transitions import Act, Transitions, spread

ROWS = 20_000


def present_controller(data: Transitions, rows: np.ndarray) -> Act:
    """Make a controller for episodes that begin at `rows` [N]. Each call is one step.

    It takes the logged action, and corrects that by linear feedback on how far the observation is
    from the logged one. That is exact for a PID loop within its limits. It needs a step of history
    to have integral action, and keeps one itself if the logs have none.
    """
    states = data if data.has_past else data.with_past(1)
    memory = states.features.memory
    fitted = np.flatnonzero(states.ages >= min(memory.steps, states.ages.max()))
    fitted = fitted[spread(len(fitted), ROWS)]
    inputs = states.standardised(states.observations[fitted]).astype(float)
    gains = ridge(inputs - inputs.mean(axis=0), states.actions[fitted], 1e-7)
    limits = data.with_logged_limits()
    last_rows = data.episode_ends[data.episode_of_row[rows]] - 1
    seen = states.observations[rows]
    actions = None

    def act(observations: np.ndarray) -> np.ndarray:
        nonlocal rows, seen, actions
        if data.has_past:
            seen = observations
        elif actions is not None:
            seen = memory.advance(seen, actions, observations)
        gaps = states.standardised(seen) - states.standardised(states.observations[rows])
        actions = (data.actions[rows] + gaps @ gains).clip(limits.action_low, limits.action_high)
        rows = np.minimum(rows + 1, last_rows)
        return actions

    return act
