"""How a policy fares on plants that differ from the logged one, beside the present controller."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from lease_envs.data.transitions import Act, Transitions
from lease_envs.dynamics.changed_plants import PlantChanges
from lease_envs.dynamics.present_controller import present_controller
from lease_envs.dynamics.step_responses import process_models
from lease_envs.dynamics.world_model import WorldModel
from lease_envs.evaluation.measures import Measure, measures, standard_error
from lease_envs.evaluation.rollouts import Episodes

EPISODES = 8
"""The number of rollouts on each changed plant, in each member of the judge's ensemble."""


class Change(NamedTuple):
    title: str
    gain: float = 1.0
    load: float = 0.0
    """In standard deviations of each logged action. Every second episode has the other sign."""
    dead_time: float = 0.0
    """The share by which the dead time grows. It grows by one step at least."""


CHANGES = (
    Change("gain 25% lower", gain=0.75),
    Change("gain 25% higher", gain=1.25),
    Change("a constant load", load=0.5),
    Change("half as much dead time again", dead_time=0.5),
)


class ChangedResult(NamedTuple):
    """A policy's estimate on one changed plant."""

    title: str
    errors: dict[str, Measure]
    """The mean distance from each set point."""
    present_errors: dict[str, Measure]
    """The same for the model of the present controller."""
    is_worse: bool
    """Whether the change is mild, and the policy then loses to that controller and to the logs."""


RollOut = Callable[[Act, np.ndarray, PlantChanges], Episodes]
"""It runs a policy from the starts of some logged episodes, on changed plants."""


@dataclass(frozen=True)
class Family:
    """The changed plants. The rollouts are ordered by member, then by change, then by episode."""

    data: Transitions
    episodes: np.ndarray
    kinds: np.ndarray
    changes: PlantChanges
    roll_out: RollOut
    present: Episodes

    @classmethod
    def of(
        cls, world: WorldModel, data: Transitions, order: np.ndarray, roll_out: RollOut
    ) -> Self | None:
        """Roll out the present controller from the episodes in `order`. A plant without set points
        or without a model of its disturbances has no family."""
        if not data.channels.loops or data.discrete or world.residuals is None:
            return None
        shape = world.dynamics.size, len(CHANGES), EPISODES
        episodes = np.broadcast_to(np.resize(order, (shape[0], 1, EPISODES)), shape).ravel()
        kinds = np.broadcast_to(np.arange(len(CHANGES))[:, None], shape).ravel()
        gains, loads, dead_times = np.array([c[1:] for c in CHANGES], np.float32)[kinds].T[
            ..., None
        ]
        loops = [column for column, _ in data.channels.loops]
        models = [model for model in process_models(world, data) if model.reading in loops]
        dead_time = max(models, key=lambda model: model.strength).dead_time
        signs = np.resize(np.array([1, -1], "f"), len(kinds))[:, None]
        changes = PlantChanges(
            gains=gains,
            loads=loads * signs * data.actions.std(axis=0),
            delays=np.ceil(dead_times * max(dead_time, 1)),
            pivot=PlantChanges.pivot_of(data),
        )
        controller = present_controller(data, data.episode_starts[episodes])
        return cls(
            data, episodes, kinds, changes, roll_out, roll_out(controller, episodes, changes)
        )

    def results(self, policy: Act, logged_returns: np.ndarray) -> list[ChangedResult]:
        """Evaluate a policy. `logged_returns` are those of the logs of `episodes`."""
        found = self.roll_out(policy, self.episodes, self.changes)
        results = []
        for kind, change in enumerate(CHANGES):
            own = self.kinds == kind
            losses = (
                other[own] - found.returns[own] for other in (self.present.returns, logged_returns)
            )
            loses = all(loss.mean() > 2 * standard_error(loss) for loss in losses)
            errors, present = (self._errors(each.only(own)) for each in (found, self.present))
            is_worse = loses and not change.dead_time
            results.append(ChangedResult(change.title, errors, present, is_worse))
        return results

    def _errors(self, episodes: Episodes) -> dict[str, Measure]:
        found = measures(self.data.channels, episodes)
        return {title: measure for title, measure in found.items() if measure.kind == "error"}
