"""A world model with another gain, load or dead time than the plant that was logged."""

from typing import Any, NamedTuple

import numpy as np

from lease_envs.base.arrays import Array, namespace, take
from lease_envs.data.features import completed
from lease_envs.data.transitions import Transitions
from lease_envs.dynamics.world_model import Step, Transition, WorldModel


class PlantChanges(NamedTuple):
    """How each of N episodes' plants differs from the model's, as arrays or as tensors.

    Attributes:
        gains: [N, 1] or [N, A]: multiplies each action's deviation from `pivot`.
        loads: [N, A]: is added to each action on its way to the plant.
        delays: [N, 1]: further steps of dead time.
        pivot: [A]: the actions at which another gain makes no difference.
        shifts: [N, X]: is added to the exogenous readings that the controller sees, or None.
    """

    gains: Array
    loads: Array
    delays: Array
    pivot: Array
    shifts: Array | None = None

    @staticmethod
    def pivot_of(data: Transitions) -> np.ndarray:
        """Choose the `pivot`.

        Args:
            data: The logs.

        Returns:
            [A]: 0, as for a valve whose exchanger fouls. For an action that is always far from 0,
            as a temperature in kelvin is, its mean.
        """
        mean = data.actions.mean(axis=0)
        return np.where(abs(mean) <= 3 * np.ptp(data.actions, axis=0), 0, mean).astype(np.float32)


class ChangedPlants:
    """N episodes, each in its own variant of a world model. It has the model's `transition`.

    The plant gets other actions than the controller gave, so each keeps its own history.

    Args:
        world: The model.
        starts: [N, O]: the episodes' first observations.
        changes: How their plants differ.

    Examples:
        >>> built = lease_envs.load_build("tank")
        >>> starts, valves = built.start_states[:2], np.float32([[60], [60]])
        >>> loads = np.float32([[0], [-10]])
        >>> changes = PlantChanges(np.ones((2, 1), "f"), loads, np.zeros((2, 1)), valves[0])
        >>> plants = ChangedPlants(built.world, starts, changes)
        >>> plants.transition(starts, valves, np.random.default_rng(0)).observations.shape
        (2, 2)
    """

    def __init__(self, world: WorldModel, starts: Array, changes: PlantChanges) -> None:
        self.world = world
        self.changes = changes
        self._own = starts
        self._longest = int(changes.delays.max())
        self._pending: list[Array] = []

    def _delayed(self, actions: Array) -> Array:
        self._pending = [actions, *self._pending[: self._longest]]
        for delay, earlier in enumerate(self._pending[1:], 1):
            actions = namespace(actions).where(self.changes.delays >= delay, earlier, actions)
        return actions

    def transition(
        self, observations: Array, actions: Array, rng: Any, *, rows: Array | None = None
    ) -> Transition:
        """Take one step.

        Args:
            observations: [N, O]: what the controller saw, which the last step returned.
            actions: [N, A]. They are clipped to their limits.
            rng: NumPy's generator for arrays, and torch's for tensors.
            rows: [N]: the rows of the logs to replay.

        Returns:
            The controller's next `observations`, its `actions` as applied, and the next `rows`.
        """
        world = self.world
        changes = self.changes
        channels = world.stepper.channels
        actions = world.allowed(observations, actions)
        deviations = self._delayed(actions) - changes.pivot
        effective = changes.pivot + changes.gains * deviations + changes.loads
        moved = world.respond(self._own, effective, rng, rows=rows)
        self._own = moved.observations
        readings = self._own[:, : len(channels.readings)]
        if changes.shifts is not None:
            exogenous = take(readings, channels.exogenous) + changes.shifts
            readings = completed(channels, take(readings, channels.measured), exogenous)
        seen = world.stepper.memory.advance(observations, actions, readings)
        return Transition(seen, actions, moved.rows, None)

    def step(self, observations: Array, actions: Array, rng: Any, **options: Any) -> Step:
        return self.world.scored(
            observations, self.transition(observations, actions, rng, **options)
        )
