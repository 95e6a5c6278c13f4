"""What the converters start from."""

import numpy as np

from lease_envs.data.loading import DatasetLike, load_dataset
from lease_envs.data.transitions import Transitions
from lease_envs.errors import LeaseError


def load_with_rewards(dataset: DatasetLike) -> tuple[Transitions, np.ndarray]:
    data = load_dataset(dataset)
    if data.rewards is None:
        raise LeaseError(
            "The dataset has no rewards. Run `lease build NAME` on it, then pass lease/NAME-v0."
        )
    return data, data.rewards
