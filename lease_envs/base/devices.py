"""Where training runs, in which floating-point type, and how models get there and back."""

from dataclasses import replace

import torch

from lease_envs.base.arrays import Model, map_arrays
from lease_envs.base.errors import LeaseError
from lease_envs.base.options import check_choice

CPU = torch.device("cpu")


def choose_device(name: str | torch.device | None) -> torch.device:
    """Choose the torch device to train on.

    Args:
        name: A device such as `cpu` or `cuda:1`, or None for CUDA where present and else the CPU.

    Returns:
        The device, on which a tensor has been allocated to prove that it exists.

    Raises:
        LeaseError: If the device cannot be used.
    """
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).split(". ")[0].splitlines()[0]
        raise LeaseError(f"Cannot use --device {name} ({cause}). Try cpu or cuda.") from error


def has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions. Torch has no public way to ask."""
    return torch.cpu._is_avx512_bf16_supported()


def hidden_type(precision: str, device: torch.device) -> torch.dtype:
    """Choose the floating-point type of a network's hidden layers.

    Inputs and outputs stay in float32.

    Args:
        precision: `float32`, `bfloat16`, or `auto` for bfloat16 on a CPU that supports it.
        device: The device that the network runs on.

    Returns:
        The torch dtype.

    Raises:
        LeaseError: If `precision` is none of those.
    """
    check_choice("precision", precision, ("auto", "float32", "bfloat16"))
    if precision == "auto":  # On a CPU that lacks it, bfloat16 is slower than float32.
        native = device.type == "cpu" and has_bfloat16()
        precision = "bfloat16" if native else "float32"
    return getattr(torch, precision)


def to_tensors(model: Model, device: str | torch.device = "cpu") -> Model:
    return map_arrays(model, lambda array: torch.tensor(array, device=device))


def with_hidden_type(network: Model, dtype: torch.dtype) -> Model:
    """Return the network with its hidden-to-hidden layers cast to `dtype`. It stays
    differentiable."""

    def cast(layers: list[torch.Tensor]) -> list[torch.Tensor]:
        return [layers[0], *(layer.to(dtype) for layer in layers[1:-1]), layers[-1]]

    return replace(network, weights=cast(network.weights), biases=cast(network.biases))


def to_numpy(model: Model) -> Model:
    return map_arrays(model, lambda tensor: tensor.detach().cpu().numpy().copy())
