"""Where training runs, and in which number type."""

import torch

from lease_envs.base.errors import LeaseError
from lease_envs.base.options import check_choice

CPU = torch.device("cpu")


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, once it has proved to exist. By default CUDA where present."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).split(". ")[0].splitlines()[0]
        raise LeaseError(f"Cannot use --device {name} ({cause}). Try cpu or cuda.") from error


def has_bfloat16() -> bool:
    """Torch has no public way to ask."""
    return torch.cpu._is_avx512_bf16_supported()


def hidden_type(precision: str, device: torch.device) -> torch.dtype:
    """The type for products between hidden layers. Inputs and outputs stay in float32."""
    check_choice("precision", precision, ("auto", "float32", "bfloat16"))
    if precision == "auto":  # On a CPU that lacks it, bfloat16 is slower than float32.
        native = device.type == "cpu" and has_bfloat16()
        precision = "bfloat16" if native else "float32"
    return getattr(torch, precision)
