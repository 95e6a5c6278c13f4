"""Where training runs, in which floating-point type, and how models get there and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from lease_envs.base.arrays import Model, map_arrays
from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.options import check_choice

CPU = torch.device("cpu")


def choose_device(name: str | torch.device | None) -> torch.device:
    """Choose the torch device to train on.

    Args:
        name: A device such as `cpu` or `cuda:1`, or None for CUDA where present and else the CPU.

    Returns:
        The device, on which a kernel has run to prove that it works. If the default GPU fails that
        test, as one that is too old for this torch does, it is the CPU, with a warning.

    Raises:
        LeaseError: If the named device cannot be used.
    """
    chosen = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        ones = torch.ones(1, device=chosen).add_(1)
        if ones.is_cuda:  # A kernel's failure is reported only when the host waits for it.
            torch.cuda.synchronize(ones.device)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).split(". ")[0].splitlines()[0]
        if name:
            raise LeaseError(f"Cannot use --device {name} ({cause}). Try cpu or cuda.") from error
        warn(
            f"The GPU cannot be used ({cause}), so training runs on the CPU. Install a build of "
            "torch that supports this GPU and its driver."
        )
        return CPU
    return ones.device


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's global random streams, and restore them afterwards.

    CUDA's streams are included only if CUDA is in use, because reading one would start it.
    """
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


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
