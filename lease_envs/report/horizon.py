"""How the transition model's error grows with the length of a rollout."""

import numpy as np

from lease_envs.models.dynamics_training import split_rows
from lease_envs.store.build import Build


def errors_by_horizon(build: Build, horizon: int = 100) -> tuple[np.ndarray, np.ndarray]:
    """Replay the actions of held-out episodes in the model, and compare with the log.

    Returns two errors for each step ahead, up to `horizon` or as far as half the rollouts reach:
    the model's, and that of guessing that nothing changes. Each is the median over rollouts of
    the root mean square over dimensions, in standard deviations of the data.
    """
    world, data = build.world(), build.data
    seed = build.manifest["results"]["dynamics"]["seed"]
    rng = build.settings.updated(seed=seed).stream("dynamics")
    _, rows = split_rows(data, rng)  # The stream's first use in training too, so the same split.
    rows = rng.choice(rows, min(len(rows), 500), replace=False)
    ends = data.episode_ends[np.searchsorted(data.episode_ends, rows, side="right")]
    room = ends - rows - ~data.has_next[ends - 1]
    horizon = min(horizon, int(np.median(room)))
    rows, scale = rows[room >= horizon], world.dynamics.input_std[: data.observations.shape[1]]
    states = starts = data.observations[rows]
    errors = np.empty((2, horizon))
    for step in range(horizon):
        inputs = world.inputs(states, data.actions[rows + step])
        states = world.bound(world.imagine(inputs, rng))
        misses = (np.stack([states, starts]) - data.next_observations[rows + step]) / scale
        errors[:, step] = np.median(np.sqrt(np.mean(misses**2, axis=-1)), axis=-1)
    return errors[0], errors[1]
