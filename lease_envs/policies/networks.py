"""The one kind of network that a stored policy holds: an MLP with a single activation function."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np

from lease_envs.base.arrays import Array, namespace, relu, silu
from lease_envs.base.errors import LeaseError

Layers = list[tuple[np.ndarray, np.ndarray]]
"""Each layer's weight [out, in] and bias [out]."""

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": relu,
    "tanh": lambda x: namespace(x).tanh(x),
    "silu": silu,
}


def outputs(layers: Layers, activation: str, x: Array) -> Array:
    for depth, (weight, bias) in enumerate(layers):
        x = (ACTIVATIONS[activation](x) if depth else x) @ weight.T + bias
    return x


def layers_of(network: Any, inputs: np.ndarray, size: int) -> tuple[Layers, str]:
    """Extract a torch network's layers, and find the activation that reproduces its outputs.

    Only its first `size` outputs on `inputs` are compared and kept.
    """
    import torch  # Running a policy needs no torch.

    network = deepcopy(network).cpu().eval().requires_grad_(False)
    pairs = [(m.weight, m.bias) for m in network.modules() if isinstance(m, torch.nn.Linear)]
    if hasattr(network, "weights"):
        pairs = [(w[0].T, b[0, 0]) for w, b in zip(network.weights, network.biases, strict=True)]
    layers = [(w.numpy(), np.zeros(len(w), "f") if b is None else b.numpy()) for w, b in pairs]
    if not all(np.isfinite(array).all() for layer in layers for array in layer):
        raise LeaseError("The actor's weights hold NaN or infinity. Lower its learning rate.")
    expected = network(torch.from_numpy(inputs)).numpy().reshape(len(inputs), -1)[:, :size]
    layers[-1:] = [(weight[:size], bias[:size]) for weight, bias in layers[-1:]]
    for activation in ACTIVATIONS:
        with suppress(ValueError):  # The layers do not form one chain.
            error = abs(outputs(layers, activation, inputs) - expected).max()
            if error <= 1e-3 * abs(expected).max():
                return layers, activation
    raise LeaseError(
        "The policy format cannot hold this actor. It holds a chain of linear layers with one "
        f"activation between them: {', '.join(ACTIVATIONS)}. Leave out any other layer."
    )
