"""The transition model's error over many steps, on episodes that it was not trained on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lease_envs.base.arrays import moments
from lease_envs.data.transitions import Act, Transitions
from lease_envs.dynamics.present_controller import present_controller
from lease_envs.dynamics.world_model import WorldModel
from lease_envs.identify.regression import MATERIAL

STARTS = 500
HORIZON = 100
TEST = "A plant test would give it more to learn from: see `lease plan-test`."


class HorizonErrors(NamedTuple):
    """The errors [steps ahead] of the model, and of guessing that nothing changes.

    Each is the median over rollouts of the root mean square error over the measured channels, in
    their standard deviations.
    """

    model: np.ndarray
    still: np.ndarray

    @property
    def reach(self) -> int:
        """For how many steps the model's error stays under half that of guessing no change.

        A gait returns to where it began, so the guess counts with its worst error so far. Sensor
        noise can hide the model's lead at first, so the count ends where a lead is first lost.
        """
        ahead = np.append(self.model < 0.5 * np.maximum.accumulate(self.still), False)
        lost = np.flatnonzero(ahead[:-1] & ~ahead[1:])
        return int(lost[0]) + 1 if len(lost) else 0

    def disqualify(self, world: WorldModel) -> bool:
        """Return whether no estimate can rest on the model. A robot's may lose a gait's phase."""
        return bool(self.problem) and (world.residuals is not None or not self.reach)

    @property
    def problem(self) -> str:
        """Why the model fails over many steps. Empty if it does not."""
        if (worse := (self.model > (1 + MATERIAL) * self.still).sum()) <= len(self.model) / 4:
            return ""
        return (
            "When held-out episodes are replayed, the model is worse than guessing that nothing "
            f"changes at {worse} of {len(self.model)} steps."
        )


def errors_by_horizon(
    world: WorldModel, data: Transitions, rows: np.ndarray, horizon: int = HORIZON
) -> HorizonErrors:
    """Replay the logged actions from some of `rows`, as far as half the rollouts reach.

    A plant gets neither its residuals nor noise. But its logged actions were answering those
    disturbances, so that a true model would drift under them. So it is also tried with the actions
    corrected by the logging controller's feedback, and the smaller errors count.
    """
    rng = np.random.default_rng(0)
    rows = rng.choice(rows, min(len(rows), STARTS), replace=False)
    ends = data.episode_ends[data.episode_of_row[rows]]
    room = ends - rows - ~data.has_next[ends - 1]
    horizon = min(horizon, int(np.median(room)))
    steps = rows[room >= horizon, None] + np.arange(horizon)
    starts = data.observations[steps[:, 0]]
    scale = moments(data.readings[data.spread_rows(200_000)])[1][data.channels.measured]
    logged = data.next_observations[steps.ravel()]
    limits = data.with_logged_limits()
    world = replace(world, action_low=limits.action_low, action_high=limits.action_high)

    def error(guesses: np.ndarray) -> np.ndarray:
        residuals = world.stepper.memory.changes(logged, guesses.reshape(logged.shape)) / scale
        return np.median(np.sqrt(np.mean(residuals**2, axis=1)).reshape(steps.shape), axis=0)

    def replayed(model: WorldModel, act: Act) -> np.ndarray:
        return error(model.rollout(starts, act, horizon, rng, steps[:, 0]).observations[:, 1:])

    actions = iter(data.actions[steps.T])
    controllers: list[Act] = [lambda _: next(actions)]
    if world.residuals is not None:
        world = replace(world, noise=0.0)
        controllers += [] if data.discrete else [present_controller(data, steps[:, 0])]
    least = min((replayed(world, act) for act in controllers), key=np.mean)
    return HorizonErrors(least, error(starts.repeat(horizon, axis=0)))
