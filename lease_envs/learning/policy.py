"""The stored policy format, run with NumPy alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import require_known_format, write_atomically
from lease_envs.data.transitions import flatten

POLICY_FILE = "policy.safetensors"
POLICY_FORMAT = 1
_SCALERS = ("observation_mean", "observation_std", "action_low", "action_high")


@dataclass(frozen=True)
class Policy:
    """A deterministic ReLU network from raw observations to actions in the data's own units."""

    layers: list[tuple[np.ndarray, np.ndarray]]
    """Each layer's weight [out, in] and bias [out]."""
    observation_mean: np.ndarray
    observation_std: np.ndarray
    action_low: np.ndarray
    action_high: np.ndarray
    squash: str = "tanh"
    """How outputs are brought into [-1, 1] before they are scaled: `tanh` or `clip`."""

    def __call__(self, observations: ArrayLike | Mapping[str, ArrayLike]) -> np.ndarray:
        """Raw observations [..., O], or one dict observation, to actions [..., A]."""
        is_dict = isinstance(observations, Mapping)
        x = flatten(observations) if is_dict else np.asarray(observations, np.float32)
        if x.shape[-1:] != self.observation_mean.shape:
            raise LeaseError(
                f"The policy takes observations of {len(self.observation_mean)} values, but got "
                f"shape {x.shape}. Pass them as the training data held them."
            )
        x = (x - self.observation_mean) / self.observation_std
        for weight, bias in self.layers[:-1]:
            x = np.maximum(x @ weight.T + bias, 0)
        weight, bias = self.layers[-1]
        x = x @ weight.T + bias
        x = np.tanh(x) if self.squash == "tanh" else x
        actions = self.action_low + (x + 1) / 2 * (self.action_high - self.action_low)
        return np.clip(actions, self.action_low, self.action_high)

    def save(self, path: Path, **provenance: str) -> None:
        arrays = {name: getattr(self, name) for name in _SCALERS}
        for index, (weight, bias) in enumerate(self.layers):
            arrays |= {f"weight_{index}": weight, f"bias_{index}": bias}
        arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}
        metadata = {"format": str(POLICY_FORMAT), "squash": self.squash, **provenance}
        write_atomically(path, save(arrays, metadata))


def load_policy(run_folder: str | PathLike[str]) -> Policy:
    """The policy that an agent saved in `run_folder`. The policy file's own path works too."""
    path = Path(run_folder).expanduser()
    path = path / POLICY_FILE if path.is_dir() else path
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            require_known_format(int(metadata["format"]), POLICY_FORMAT, path)
            arrays = file.get_tensors()
        depth = sum(name.startswith("weight_") for name in arrays)
        layers = [(arrays[f"weight_{i}"], arrays[f"bias_{i}"]) for i in range(depth)]
        return Policy(layers, squash=metadata["squash"], **{n: arrays[n] for n in _SCALERS})
    except (OSError, SafetensorError, KeyError) as error:
        raise LeaseError(
            f"Cannot read a policy from {path} ({error}). Pass the run folder that an agent "
            f"printed; it holds {POLICY_FILE}."
        ) from error
