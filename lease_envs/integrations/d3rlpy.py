"""Datasets for d3rlpy, whose `get_minari` shifts episode k's observations by k rows (2.8.0,
2.8.1)."""

import numpy as np

from lease_envs.base.errors import missing_extra
from lease_envs.data.loading import load_with_rewards
from lease_envs.data.sources import DatasetLike

try:
    from d3rlpy.constants import ActionSpace
    from d3rlpy.dataset import Episode, InfiniteBuffer, ReplayBuffer
except ImportError as error:
    raise missing_extra("d3rlpy", error) from error


def to_d3rlpy(dataset: DatasetLike) -> ReplayBuffer:
    """Load a dataset as a d3rlpy replay buffer.

    Args:
        dataset: Anything that `load_dataset` takes, such as `lease/NAME-v0`.

    Returns:
        A buffer with one transition for each step.

    Raises:
        LeaseError: If the dataset has no rewards.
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
    return ReplayBuffer(
        InfiniteBuffer(),
        episodes=episodes,
        action_space=ActionSpace.CONTINUOUS,
        action_size=data.actions.shape[1],
    )
