"""A training set as tensors on the device. Each agent's own file draws the batches."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lease_envs import TrainingSet


class Batch(NamedTuple):
    """Observations are standardised features. Actions lie in [-1, 1], or are one-hot."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    continues: Tensor
    """0 where the episode terminated, and else 1. A truncated step is still bootstrapped."""


class TrainingData:
    def __init__(self, training_set: TrainingSet, device: torch.device) -> None:
        self.training_set = training_set
        self.device = device
        self.logs = logs = training_set.data
        self.observation_size = len(logs.features)
        self.action_size = logs.actions.shape[1]
        self._low = logs.action_low
        self._width = logs.action_high - logs.action_low
        self._mean, self._std = map(self.tensor, logs.feature_moments)
        scaled = (logs.actions - self._low) / self._width * 2 - 1
        self.steps = Batch(
            self.standardise(logs.observations),
            self.tensor(logs.actions if logs.discrete else scaled),
            self.tensor(training_set.rewards().copy()),
            self.standardise(logs.next_observations),
            self.tensor(~logs.terminations),
        )

    def tensor(self, array: np.ndarray | Tensor) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.device)

    def standardise(self, observations: np.ndarray | Tensor) -> Tensor:
        return (self.logs.features(self.tensor(observations)) - self._mean) / self._std

    def raw_actions(self, actions: Tensor) -> np.ndarray:
        """Convert actions from [-1, 1] to the data's own units, or from one-hot to indices."""
        if self.logs.discrete:
            return actions.argmax(-1).cpu().numpy()
        return self._low + (actions.cpu().numpy() + 1) / 2 * self._width
