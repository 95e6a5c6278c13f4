"""Datasets for TorchRL, whose `MinariExperienceReplay` returns only zeros (0.11 to 0.15)."""

import numpy as np
import torch

from lease_envs.base.errors import missing_extra
from lease_envs.data.loading import load_with_rewards
from lease_envs.data.sources import DatasetLike

try:
    from tensordict import TensorDict
    from torchrl.data import TensorDictReplayBuffer, TensorStorage
except ImportError as error:
    raise missing_extra("torchrl", error) from error


def to_torchrl(dataset: DatasetLike, batch_size: int = 256) -> TensorDictReplayBuffer:
    """Load a dataset as a TorchRL replay buffer.

    Args:
        dataset: Anything that `load_dataset` takes, such as `lease/NAME-v0`.
        batch_size: The number of steps in a sample.

    Returns:
        A buffer with one entry for each step, in TorchRL's layout.

    Raises:
        LeaseError: If the dataset has no rewards.
    """
    data, rewards = load_with_rewards(dataset)
    columns = {
        "observation": data.observations,
        "action": data.actions,
        "episode": np.repeat(np.arange(len(data.episode_lengths)), data.episode_lengths),
        ("next", "observation"): data.next_observations,
        ("next", "reward"): rewards[:, None],
        ("next", "terminated"): data.terminations[:, None],
        ("next", "truncated"): data.truncations[:, None],
        ("next", "done"): (data.terminations | data.truncations)[:, None],
    }
    rows = data.complete
    tensors = {key: torch.from_numpy(column[rows]) for key, column in columns.items()}
    steps = TensorDict(tensors, batch_size=[int(rows.sum())])
    return TensorDictReplayBuffer(storage=TensorStorage(steps), batch_size=batch_size)
