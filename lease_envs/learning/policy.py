"""The stored policy format, run with NumPy alone."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lease_envs.base.arrays import relu, silu
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import require_known_format, write_atomically
from lease_envs.base.options import check_choice
from lease_envs.data.transitions import Transitions, flatten

POLICY_FILE = "policy.safetensors"
POLICY_FORMAT = 2
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": relu,
    "tanh": np.tanh,
    "silu": silu,
}
_SCALERS = ("observation_mean", "observation_std", "action_low", "action_high")


Layers = list[tuple[np.ndarray, np.ndarray]]


def outputs(layers: Layers, activation: str, x: np.ndarray) -> np.ndarray:
    for depth, (weight, bias) in enumerate(layers):
        x = (ACTIVATIONS[activation](x) if depth else x) @ weight.T + bias
    return x


@dataclass(frozen=True)
class Policy:
    """A deterministic network from raw observations to actions in the data's own units."""

    layers: Layers
    """Each layer's weight [out, in] and bias [out]."""
    observation_mean: np.ndarray
    observation_std: np.ndarray
    action_low: np.ndarray
    action_high: np.ndarray
    squash: str = "tanh"
    """How outputs are brought into [-1, 1] before they are scaled: `tanh` or `clip`."""
    activation: str = "relu"

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("squash", self.squash, ("tanh", "clip"))

    @classmethod
    def from_network(cls, network: Any, data: Transitions, squash: str = "tanh") -> Self:
        """The stored form of a torch actor, checked against the actor on logged observations.

        `network` takes observations standardised by `data.observation_moments`, and its first
        outputs are the actions before `squash`. It is made of `torch.nn.Linear` layers, or holds a
        stack of one network in `weights` [1, in, out] and `biases` [1, 1, out].
        """
        import torch  # Running a policy needs no torch.

        network = deepcopy(network).cpu().eval().requires_grad_(False)
        pairs = [(m.weight, m.bias) for m in network.modules() if isinstance(m, torch.nn.Linear)]
        if hasattr(network, "weights"):
            pairs = [
                (w[0].T, b[0, 0]) for w, b in zip(network.weights, network.biases, strict=True)
            ]
        layers = [(w.numpy(), np.zeros(len(w), "f") if b is None else b.numpy()) for w, b in pairs]
        (mean, std), size = data.observation_moments, len(data.action_low)
        x = (data.observations[data.spread_rows(64)] - mean) / std
        expected = network(torch.from_numpy(x)).numpy().reshape(len(x), -1)[:, :size]
        layers[-1:] = [(weight[:size], bias[:size]) for weight, bias in layers[-1:]]
        for activation in ACTIVATIONS:
            with suppress(ValueError):  # The layers do not form one chain.
                if (
                    abs(outputs(layers, activation, x) - expected).max()
                    <= 1e-3 * abs(expected).max()
                ):
                    return cls(
                        layers, mean, std, data.action_low, data.action_high, squash, activation
                    )
        raise LeaseError(
            "The policy format cannot hold this actor. It holds a chain of linear layers with one "
            f"activation between them: {', '.join(ACTIVATIONS)}. Leave out any other layer."
        )

    def __call__(self, observations: ArrayLike | Mapping[str, ArrayLike]) -> np.ndarray:
        """Raw observations [..., O], or one dict observation, to actions [..., A]."""
        is_dict = isinstance(observations, Mapping)
        x = flatten(observations) if is_dict else np.asarray(observations, np.float32)
        if x.shape[-1:] != self.observation_mean.shape:
            raise LeaseError(
                f"The policy takes observations of {len(self.observation_mean)} values, but got "
                f"shape {x.shape}. Pass them as the training data held them."
            )
        x = outputs(
            self.layers, self.activation, (x - self.observation_mean) / self.observation_std
        )
        x = np.tanh(x) if self.squash == "tanh" else x
        actions = self.action_low + (x + 1) / 2 * (self.action_high - self.action_low)
        return np.clip(actions, self.action_low, self.action_high)

    def save(self, path: str | PathLike[str], **provenance: str) -> None:
        """Write to a file, or into a run's folder."""
        path = Path(path)
        arrays = {name: getattr(self, name) for name in _SCALERS}
        for index, (weight, bias) in enumerate(self.layers):
            arrays |= {f"weight_{index}": weight, f"bias_{index}": bias}
        arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}
        metadata = {
            "format": str(POLICY_FORMAT),
            "squash": self.squash,
            "activation": self.activation,
            **provenance,
        }
        write_atomically(path / POLICY_FILE if path.is_dir() else path, save(arrays, metadata))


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
        activation = metadata.get("activation", "relu")  # Format 1 had no other.
        scalers = {name: arrays[name] for name in _SCALERS}
        return Policy(layers, squash=metadata["squash"], activation=activation, **scalers)
    except (OSError, SafetensorError, KeyError) as error:
        raise LeaseError(
            f"Cannot read a policy from {path} ({error}). Pass the run folder that an agent "
            f"printed; it holds {POLICY_FILE}."
        ) from error
