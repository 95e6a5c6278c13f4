"""A model of the controller that made the logs, for a plant that strays from the logged episode."""

import numpy as np

from lease_envs.data.transitions import Act, Transitions, spread
from lease_envs.identify.regression import SIGNIFICANT

ROWS = 20_000


def _significant_gains(inputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Regress the actions on the principal components of centred inputs that pass a t-test.

    The plant's own equation leaves some combination of the inputs almost constant. Its fitted gain
    is large and mere noise, and a changed plant would set it in motion.
    """
    components, sizes, directions = np.linalg.svd(inputs, full_matrices=False)
    centred = actions - actions.mean(axis=0, dtype=float)
    projections = components.T @ centred
    noise = (centred - components @ projections).std(axis=0)
    kept = projections * (abs(projections) > SIGNIFICANT * noise)
    slopes = kept * (sizes / (sizes**2 + 1e-7 * len(inputs)))[:, None]
    return (directions.T @ slopes).astype(np.float32)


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
    gains = _significant_gains(inputs - inputs.mean(axis=0), states.actions[fitted])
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
