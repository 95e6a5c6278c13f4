"""Datasets for d3rlpy, whose `get_minari` shifts episode k's observations by k rows (2.8.0,
2.8.1)."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lease_envs.base.errors import missing_extra
from lease_envs.data.loading import load_with_rewards
from lease_envs.data.sources import DatasetLike
from lease_envs.policies.episode_weighting import cumulative_shares

try:
    from d3rlpy.constants import ActionSpace
    from d3rlpy.dataset import Episode, InfiniteBuffer, ReplayBuffer, Transition
except ImportError as error:
    raise missing_extra("d3rlpy", error) from error


class _WeightedBuffer(ReplayBuffer):
    shares: np.ndarray

    def sample_transition(self) -> Transition:
        # d3rlpy.seed seeds NumPy's global generator.
        index = self.shares.searchsorted(np.random.random(), side="right")
        return self.transition_picker(*self.buffer[int(index)])


def to_d3rlpy(dataset: DatasetLike, *, weights: ArrayLike | None = None) -> ReplayBuffer:
    """Load a dataset as a d3rlpy replay buffer.

    Args:
        dataset: Anything that `load_dataset` takes, such as `lease/NAME-v0`.
        weights: [E]: how often to draw each episode's steps, such as by `episode_weights`. By
            default all steps are drawn alike. Trajectories are drawn alike either way.

    Returns:
        A buffer with one transition for each step.

    Raises:
        LeaseError: If the dataset has no rewards, or the weights do not fit it.
    """
    data, rewards = load_with_rewards(dataset)
    episodes = []
    for start, end in zip(data.episode_starts, data.episode_ends, strict=True):
        columns = [data.observations[start:end], data.actions[start:end], rewards[start:end, None]]
        terminated = bool(data.terminations[end - 1])
        if not terminated and data.has_next[end - 1]:
            # d3rlpy takes a cut-off episode's last row only as the successor of the one before.
            last = [data.next_observations[end - 1], data.actions[end - 1], np.zeros(1, np.float32)]
            columns = [np.vstack(pair) for pair in zip(columns, last, strict=True)]
        episodes.append(Episode(columns[0], columns[1], columns[2], terminated))
    options: dict[str, Any] = {
        "episodes": episodes,
        "action_space": ActionSpace.CONTINUOUS,
        "action_size": data.actions.shape[1],
    }
    if weights is None:
        return ReplayBuffer(InfiniteBuffer(), **options)
    buffer = _WeightedBuffer(InfiniteBuffer(), **options)
    buffer.shares = cumulative_shares(weights, [e.transition_count for e in episodes])
    return buffer
