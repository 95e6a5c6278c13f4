"""The stored policy format, run with NumPy alone."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lease_envs.base.arrays import Array, namespace, relu, silu
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import require_known_format, write_atomically
from lease_envs.base.options import check_choice
from lease_envs.data.transitions import Transitions, flatten
from lease_envs.learning.coverage import Coverage

POLICY_FILE = "policy.safetensors"
POLICY_FORMAT = 2
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": relu, "tanh": np.tanh, "silu": silu,
}  # fmt: skip
_SCALERS = ("observation_mean", "observation_std", "action_low", "action_high")
_NAMES = ("observation_names", "action_names")

Layers = list[tuple[np.ndarray, np.ndarray]]
"""Each layer's weight [out, in] and bias [out]."""
Observations = ArrayLike | Mapping[str, ArrayLike]


def outputs(layers: Layers, activation: str, x: np.ndarray) -> np.ndarray:
    for depth, (weight, bias) in enumerate(layers):
        x = (ACTIVATIONS[activation](x) if depth else x) @ weight.T + bias
    return x


def _layers_of(network: Any, data: Transitions) -> tuple[Layers, str]:
    """A torch network's layers, and the activation with which they give its outputs."""
    import torch  # Running a policy needs no torch.

    network = deepcopy(network).cpu().eval().requires_grad_(False)
    pairs = [(m.weight, m.bias) for m in network.modules() if isinstance(m, torch.nn.Linear)]
    if hasattr(network, "weights"):
        pairs = [(w[0].T, b[0, 0]) for w, b in zip(network.weights, network.biases, strict=True)]
    layers = [(w.numpy(), np.zeros(len(w), "f") if b is None else b.numpy()) for w, b in pairs]
    (mean, std), size = data.observation_moments, len(data.action_low)
    x = (data.observations[data.spread_rows(64)] - mean) / std
    expected = network(torch.from_numpy(x)).numpy().reshape(len(x), -1)[:, :size]
    layers[-1:] = [(weight[:size], bias[:size]) for weight, bias in layers[-1:]]
    for activation in ACTIVATIONS:
        with suppress(ValueError):  # The layers do not form one chain.
            if abs(outputs(layers, activation, x) - expected).max() <= 1e-3 * abs(expected).max():
                return layers, activation
    raise LeaseError(
        "The policy format cannot hold this actor. It holds a chain of linear layers with one "
        f"activation between them: {', '.join(ACTIVATIONS)}. Leave out any other layer."
    )


@dataclass(frozen=True)
class Policy:
    """A deterministic network from raw observations to actions in the data's own units."""

    layers: Layers
    observation_mean: np.ndarray
    observation_std: np.ndarray
    action_low: np.ndarray
    action_high: np.ndarray
    squash: str = "tanh"
    """How outputs become actions. `tanh` and `clip` bring them into [-1, 1], which is then scaled
    to the bounds; `argmax` picks a discrete action."""
    activation: str = "relu"
    reach: np.ndarray | None = None
    """[A]: how far a correction of 1 moves the squashed output, or a discrete action's logit."""
    correction: Layers | None = None
    """A second network, whose outputs are clipped to [-1, 1] and applied as corrections."""
    coverage: Coverage | None = None
    observation_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("squash", self.squash, ("tanh", "clip", "argmax"))

    @classmethod
    def from_network(cls, network: Any, data: Transitions, squash: str = "tanh") -> Self:
        """The stored form of a torch actor, checked against the actor on logged observations.

        `network` takes observations standardised by `data.observation_moments`, and its first
        outputs are the actions before `squash`, or the logits of discrete ones. It is made of
        `torch.nn.Linear` layers, or is a stack of one in `weights` [1, in, out] and `biases`.
        """
        layers, activation = _layers_of(network, data)
        return cls.from_layers(layers, data, squash, activation)

    @classmethod
    def from_layers(
        cls, layers: Layers, data: Transitions, squash: str = "tanh", activation: str = "relu"
    ) -> Self:
        return cls(
            layers, *data.observation_moments, data.action_low, data.action_high,
            "argmax" if data.discrete else squash, activation, coverage=Coverage.of(data),
            observation_names=tuple(data.observation_names), action_names=tuple(data.action_names),
        )  # fmt: skip

    def with_correction(self, network: Any, data: Transitions) -> Self:
        """This policy under an agent from the guided env. `network` is as in `from_network`."""
        layers, activation = _layers_of(network, data)
        if self.reach is None or activation != self.activation:
            raise LeaseError(f"Correct a build's `guide`, with a {self.activation} network.")
        return replace(self, correction=layers)

    def __call__(
        self, observations: Observations, corrections: ArrayLike | None = None
    ) -> np.ndarray:
        """Raw observations [..., O], or dicts of them, to actions [..., A], or to indices [...].

        A build's `guide` also takes a guided agent's outputs [..., A] as `corrections`.
        """
        x = self._standardised(observations)
        expected = (*x.shape[:-1], len(self.action_low))
        if corrections is None and self.correction is not None:
            corrections = outputs(self.correction, self.activation, x)
        if corrections is not None:
            moves = np.asarray(corrections, np.float32)
            if self.reach is None or moves.shape != expected or not np.isfinite(moves).all():
                raise LeaseError(
                    f"Only a build's guide takes corrections, and they must be finite, of shape "
                    f"{expected}. These have shape {moves.shape}."
                )
            return self.act(x, moves)
        return self.act(x)

    def act(self, standardised: Array, corrections: Array | None = None) -> Array:
        """As calling the policy, without its checks, on arrays or on tensors."""
        y = outputs(self.layers, self.activation, standardised)
        y = namespace(y).tanh(y) if self.squash == "tanh" else y
        y = y if corrections is None else y + self.reach * corrections.clip(-1, 1)
        if self.squash == "argmax":
            return y.argmax(-1)
        actions = self.action_low + (y + 1) / 2 * (self.action_high - self.action_low)
        return actions.clip(self.action_low, self.action_high)

    def convert(self, convert: Callable[[Array], Array]) -> Self:
        """The same policy on other arrays, such as tensors on a GPU, for `act`."""
        scalers = {name: convert(getattr(self, name)) for name in (*_SCALERS, "reach")}
        return replace(self, layers=[(convert(w), convert(b)) for w, b in self.layers], **scalers)

    def familiarity(self, observations: Observations) -> np.ndarray:
        """[...]: from 1 on the logs' own observations towards 0. Below 0.5, the policy has left its
        data: only one logged step in a hundred is as unusual."""
        if self.coverage is None:
            raise LeaseError(
                "This policy was saved without a sample of its data. Run its agent with --resume "
                "and the run's folder, which saves it again."
            )
        x = self._standardised(observations)
        return self.coverage.familiarity(x.reshape(-1, x.shape[-1])).reshape(x.shape[:-1])

    def _standardised(self, observations: Any) -> np.ndarray:
        x = as_rows(observations, len(self.observation_mean))
        if not (finite := np.isfinite(x)).all():
            column = np.argwhere(~finite)[0, -1]
            name = (self.observation_names or {column: f"observation[{column}]"})[column]
            raise LeaseError(f"The policy got NaN or infinity in {name}. Check that sensor.")
        return (x - self.observation_mean) / self.observation_std

    def save(self, path: str | PathLike[str], **provenance: str) -> None:
        """Write to a file, or into a run's folder."""
        arrays = {name: getattr(self, name) for name in (*_SCALERS, "reach")}
        arrays |= vars(self.coverage) if self.coverage else {}
        for prefix, layers in (("", self.layers), ("correction_", self.correction or [])):
            for index, (weight, bias) in enumerate(layers):
                arrays |= {f"{prefix}weight_{index}": weight, f"{prefix}bias_{index}": bias}
        arrays = {
            k: np.ascontiguousarray(a, np.float32) for k, a in arrays.items() if a is not None
        }
        metadata = {"format": str(POLICY_FORMAT), "squash": self.squash, **provenance}
        metadata |= {name: json.dumps(getattr(self, name)) for name in _NAMES}
        write_atomically(_file(path), save(arrays, metadata | {"activation": self.activation}))


def as_rows(observations: Any, width: int) -> np.ndarray:
    """Observations of any form as [..., width]: arrays, dicts of them, or a list of dicts."""
    if (
        isinstance(observations, list | tuple)
        and observations
        and isinstance(observations[0], Mapping)
    ):
        return np.stack([as_rows(one, width) for one in observations])
    if isinstance(observations, Mapping):
        part = observations
        while isinstance(part, Mapping):
            part = next(iter(part.values()))
        shape = np.shape(part)
        for leading in (shape[:count] for count in range(len(shape), -1, -1)):
            with suppress(ValueError):
                if (x := flatten(observations, leading)).shape[-1] == width:
                    return x
        shape = flatten(observations).shape
    else:
        shape = (x := np.asarray(observations, np.float32)).shape
        for count in (1, 2):  # An observation is a vector or a small matrix.
            if math.prod(shape[-count:]) == width:
                return x.reshape(*shape[:-count], width)
    raise LeaseError(
        f"The policy takes observations of {width} values, but got shape {shape}. Pass them as "
        "the training data held them."
    )


def _file(path: str | PathLike[str]) -> Path:
    path = Path(path).expanduser()
    return path / POLICY_FILE if path.is_dir() else path


def load_policy(run_folder: str | PathLike[str]) -> Policy:
    """The policy that an agent saved in `run_folder`. The policy file's own path works too."""
    path = _file(run_folder)
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            require_known_format(int(metadata["format"]), POLICY_FORMAT, path)
            arrays = file.get_tensors()

        def layers(prefix: str) -> Layers:
            depth = sum(name.startswith(f"{prefix}weight_") for name in arrays)
            return [
                (arrays[f"{prefix}weight_{i}"], arrays[f"{prefix}bias_{i}"]) for i in range(depth)
            ]

        fields: dict[str, Any] = {name: arrays[name] for name in _SCALERS}
        fields |= {name: tuple(json.loads(metadata.get(name, "[]"))) for name in _NAMES}
        return Policy(
            layers(""),
            squash=metadata["squash"],
            activation=metadata.get("activation", "relu"),  # Format 1 had no other.
            reach=arrays.get("reach"),
            correction=layers("correction_") or None,
            coverage=Coverage(arrays["points"], arrays["radius"]) if "points" in arrays else None,
            **fields,
        )
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise LeaseError(
            f"Cannot read a policy from {path} ({error}). Pass the run folder that an agent "
            f"printed; it holds {POLICY_FILE}."
        ) from error
