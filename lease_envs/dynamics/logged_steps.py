"""The logs as the transition model sees them: its inputs, its targets and its residuals."""

from dataclasses import dataclass

import numpy as np

from lease_envs.base.arrays import chunks, moments
from lease_envs.data.features import Feature
from lease_envs.data.stepping import Stepper
from lease_envs.data.transitions import Act, Transitions, spread
from lease_envs.dynamics.ensemble import Dynamics
from lease_envs.dynamics.present_controller import present_controller
from lease_envs.identify.regression import ROWS_A_REGRESSOR

CELLS = 6_000_000
MAX_DISTURBANCE_LAGS = 256
ROLLOUTS = 500
ROBOT_HORIZON = 10
PLANT_HORIZON = 100
"""A robot's rollouts soon lose the phase of its gait, so they are compared over fewer steps."""


@dataclass(frozen=True)
class LoggedSteps:
    """The transition model's inputs and targets, for rows of the logs."""

    data: Transitions
    stepper: Stepper
    feedforward: np.ndarray | None = None
    """[lags, P]: the effect of `disturbance_lags`, which the model leaves to its residuals."""
    least_penalty: float = 0.0
    """The linear model's ridge penalty is at least this."""

    def inputs(self, rows: np.ndarray) -> np.ndarray:
        return self.stepper.features(self.data.inputs(rows))

    def changes(self, rows: np.ndarray) -> np.ndarray:
        flat = rows.ravel()
        before, after = self.data.observations[flat], self.data.next_observations[flat]
        return self.stepper.memory.changes(before, after).reshape(*rows.shape, -1)

    def targets(self, rows: np.ndarray, model: Dynamics) -> np.ndarray:
        """Return the standardised changes that the model is to predict."""
        targets = (self.changes(rows) - model.change_mean) / model.change_std
        if self.feedforward is None:
            return targets
        return targets - self.disturbance_lags(rows) @ self.feedforward

    @property
    def disturbances(self) -> list[int]:
        channels = self.data.channels
        return sorted({*channels.exogenous} - {*channels.setpoints.values(), *channels.turns})

    def disturbance_lags(self, rows: np.ndarray) -> np.ndarray:
        """Return how far each disturbance has moved over each of the last steps."""
        count = min(self.stepper.memory.steps, MAX_DISTURBANCE_LAGS // len(self.disturbances))
        lags = np.minimum(np.arange(1, count + 1), self.data.ages[rows][..., None])
        now, earlier = (
            self.data.readings[some[..., None], self.disturbances]
            for some in (rows[..., None], rows[..., None] - lags)
        )
        return (now - earlier).reshape(*rows.shape, -1)

    def errors(self, model: Dynamics, rows: np.ndarray) -> tuple[float, float]:
        """Return the model's mean squared error, and that of guessing that nothing changes."""
        residuals = model.gaussian(self.inputs(rows))[0] - self.targets(rows, model)
        errors = residuals * model.change_std, self.changes(rows)
        model_error, no_change = (np.square(x, dtype=float).sum(-1).mean() for x in errors)
        return float(model_error), float(no_change)

    def rollout_errors(self, model: Dynamics, rows: np.ndarray) -> tuple[float, float]:
        """Return what `errors` does for rollouts under the logged actions, without noise.

        Each is the median over rollouts, in units of the channels' variances. A true model of a
        plant drifts without the disturbances that the actions were answering. So a plant is also
        tried with the logging controller's feedback, and the smaller error counts.
        """
        data = self.data
        memory = self.stepper.memory
        room = data.episode_ends[data.episode_of_row[rows]] - rows - 1
        horizon = PLANT_HORIZON if data.channels.is_plant else ROBOT_HORIZON
        count = min(horizon, int(np.median(room)))
        rows = rows[room >= count]
        rows = rows[spread(len(rows), ROLLOUTS)]
        scale = moments(data.readings[data.spread_rows(200_000)])[1][data.channels.measured]

        def rolled_out(act: Act) -> np.ndarray:
            state = data.observations[rows]
            for step in range(count):
                actions = act(state)
                means, _ = model.outputs(self.stepper.features(np.hstack([state, actions])))
                change = model.raw(means.mean(axis=0))
                state = self.stepper.advance(state, actions, change, rows + step)
            return state

        def error(guesses: np.ndarray) -> float:
            left = memory.changes(data.observations[rows + count], guesses) / scale
            return float(np.median(np.square(left).mean(axis=1)))

        logged = (data.actions[rows + step] for step in range(count))
        controllers: list[Act] = [lambda _: next(logged)]
        if data.channels.is_plant and not data.discrete:
            controllers.append(present_controller(data, rows))
        return min(error(rolled_out(act)) for act in controllers), error(data.observations[rows])

    def diverges(self, model: Dynamics, rows: np.ndarray) -> bool:
        """Return whether the model's rollouts are worse than guessing that nothing changes."""
        error, no_change = self.rollout_errors(model, rows)
        return error > no_change

    def with_whole_history(self, rows: np.ndarray) -> np.ndarray:
        """Sample the rows whose history is all real, unless there are too few of them.

        The actions before an episode began are made up, and would dilute the action's effect.
        """
        width = len(self.stepper.features)
        whole = rows[self.data.ages[rows] >= self.stepper.memory.steps]
        rows = whole if len(whole) >= min(ROWS_A_REGRESSOR * width, len(rows) / 2) else rows
        return rows[spread(len(rows), CELLS // width)]

    def lags_of(self, action: int) -> list[int]:
        """List the inputs that hold an action, from the present one to the oldest."""
        memory = self.stepper.memory
        count = self.data.actions.shape[1]
        past = (memory.first_action + lag * count + action for lag in range(memory.steps))
        features = [Feature("action", action), *(Feature("value", column) for column in past)]
        return [*map(self.stepper.features.listed.index, features)]


def residuals(data: Transitions, stepper: Stepper, model: Dynamics) -> np.ndarray:
    """Return [N, M, P]: each logged step's standardised change, minus each member's prediction."""
    steps = LoggedSteps(data, stepper)
    found = np.zeros((len(data), model.size, len(model.low)), np.float32)
    for part in chunks(len(data), 2048):
        rows = np.arange(part.start, part.stop)
        left = steps.targets(rows, model) - model.outputs(steps.inputs(rows))[0]
        found[part] = left.swapaxes(0, 1) * data.has_next[part, None, None]
    return found
