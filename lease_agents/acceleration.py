"""Ways to run the same update faster: coarser products, compiling, and graph capture."""

import ctypes
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import BackendCompilerFailed

from lease_envs import LeaseError, LeaseWarning

Update = Callable[[], dict[str, Tensor]]
"""One training step over fixed buffers. It returns its metrics."""

LONG_RUN = 50_000
"""From this many steps on, compiling pays for itself on a CPU."""
WARM_UP_STEPS = 3


def choose_device(name: str | None) -> torch.device:
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise LeaseError(f"Cannot use --device {name} ({error}). Try cpu or cuda.") from error


@contextmanager
def matrix_products(precision: str, device: torch.device) -> Iterator[None]:
    """Choose how float32 matrices are multiplied: under `auto` on CUDA, in TF32.

    On a CPU with AVX-512 BF16, "medium" moves products from MKL to oneDNN, which is faster on AMD.
    oneDNN rounds them only where it has AMX, so elsewhere they stay exact.
    """
    if device.type == "cuda":
        level = "high" if precision == "auto" else "highest"
    else:
        cpu = torch.cpu.get_capabilities()
        level = "medium" if cpu.get("avx512_bf16") and not cpu.get("amx_tile") else "highest"
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(level)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def compiled(losses: Callable[..., Any], mode: str, steps: int, device: torch.device) -> Any:
    """`losses` and their gradients as one compiled graph, if `mode` asks and a compiler works."""
    if mode == "off" or (mode == "auto" and device.type != "cuda" and steps < LONG_RUN):
        return losses
    function = torch.compile(losses, fullgraph=True, dynamic=False)

    def call(*arguments: Any) -> Any:
        nonlocal function
        try:
            return function(*arguments)
        except (BackendCompilerFailed, torch._inductor.exc.InductorError) as error:
            cause = str(error).strip().splitlines()[0]
            warnings.warn(
                f"torch.compile failed ({cause}), so training is slower. It needs a C++ compiler.",
                LeaseWarning,
                stacklevel=2,
            )
            function = losses
            return losses(*arguments)

    return call


def captured(update: Update, device: torch.device) -> Update:
    """On CUDA, `update` as one graph launch. Every call still makes exactly one update.

    `update` must take its inputs from fixed tensors, and change its state in place.
    """
    if device.type != "cuda":
        return update
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    metrics: dict[str, Tensor] = {}
    calls = 0

    def call() -> dict[str, Tensor]:
        nonlocal calls, metrics
        calls += 1
        if calls <= WARM_UP_STEPS:  # Compiling and the optimiser's first step cannot be captured.
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                metrics = update()
            torch.cuda.current_stream(device).wait_stream(stream)
            return metrics
        if calls == WARM_UP_STEPS + 1:
            with torch.cuda.graph(graph, stream=stream):
                metrics = update()
        graph.replay()
        return metrics

    return call


def keep_freed_memory() -> None:
    """Ask glibc to keep up to 512 MB of freed memory. Left alone, it hands every update's
    activations back to the kernel and faults them in again, which costs a third of the time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**29)
        mallopt(mmap_threshold, 2**25)
