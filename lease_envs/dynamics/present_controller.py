"""A model of the controller that made the logs, for a plant that strays from the logged episode."""

import numpy as np

from lease_envs.data.transitions import Act, Transitions, spread
from lease_envs.identify.regression import PENALTY

ROWS = 20_000
PENALTIES = np.geomspace(PENALTY, 1e3, 41)


def _feedback_gains(inputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Fit each action by ridge regression, with the penalty of the highest marginal likelihood.

    The plant's own equation leaves some combinations of the inputs almost constant. Least squares
    would give them large gains that are mere noise, and a changed plant would set them in motion.
    """
    count = len(inputs)
    components, sizes, directions = np.linalg.svd(inputs - inputs.mean(axis=0), full_matrices=False)
    centred = actions - actions.mean(axis=0, dtype=float)
    projections = components.T @ centred
    unexplained = np.square(centred - components @ projections).sum(axis=0)
    penalties = count * PENALTIES[:, None]
    left = penalties / (sizes**2 + penalties)
    errors = unexplained + left @ projections**2 + 1e-30
    evidence = np.log(left).sum(axis=1, keepdims=True) - count * np.log(errors)
    slopes = projections.T * sizes / (sizes**2 + penalties[evidence.argmax(axis=0)])
    return (slopes @ directions).T.astype(np.float32)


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
    gains = _feedback_gains(inputs, states.actions[fitted])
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
