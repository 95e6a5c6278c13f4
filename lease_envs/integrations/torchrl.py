"""Datasets for TorchRL, whose `MinariExperienceReplay` returns only zeros (0.11 to 0.15)."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from lease_envs.base.errors import missing_extra
from lease_envs.data.loading import load_with_rewards
from lease_envs.data.sources import DatasetLike
from lease_envs.policies.episode_weighting import cumulative_shares

try:
    from tensordict import TensorDict
    from torchrl.data import RandomSampler, TensorDictReplayBuffer, TensorStorage
except ImportError as error:
    raise missing_extra("torchrl", error) from error


class _WeightedSampler(RandomSampler):
    def __init__(self, shares: np.ndarray) -> None:
        super().__init__()
        self.shares = torch.from_numpy(shares)

    def sample(self, storage: Any, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        draws = torch.rand(batch_size, dtype=self.shares.dtype)
        return torch.searchsorted(self.shares, draws, right=True), {}


def to_torchrl(
    dataset: DatasetLike, batch_size: int = 256, *, weights: ArrayLike | None = None
) -> TensorDictReplayBuffer:
    """Load a dataset as a TorchRL replay buffer.

    Args:
        dataset: Anything that `load_dataset` takes, such as `lease/NAME-v0`.
        batch_size: The number of steps in a sample.
        weights: [E]: how often to draw each episode's steps, such as by `episode_weights`. By
            default all steps are drawn alike.

    Returns:
        A buffer with one entry for each step, in TorchRL's layout.

    Raises:
        LeaseError: If the dataset has no rewards, or the weights do not fit it.
    """
    data, rewards = load_with_rewards(dataset)
    columns = {
        "observation": data.observations,
        "action": data.actions,
        "episode": data.episode_of_row,
        ("next", "observation"): data.next_observations,
        ("next", "reward"): rewards[:, None],
        ("next", "terminated"): data.terminations[:, None],
        ("next", "truncated"): data.truncations[:, None],
        ("next", "done"): (data.terminations | data.truncations)[:, None],
    }
    rows = data.complete
    tensors = {key: torch.from_numpy(column[rows]) for key, column in columns.items()}
    steps = TensorDict(tensors, batch_size=[int(rows.sum())])
    sampler = RandomSampler()
    if weights is not None:
        lengths = np.add.reduceat(rows.astype(int), data.episode_starts)
        sampler = _WeightedSampler(cumulative_shares(weights, lengths))
    return TensorDictReplayBuffer(
        storage=TensorStorage(steps), sampler=sampler, batch_size=batch_size
    )
