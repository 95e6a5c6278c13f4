"""Ways to run the same update faster: lower precision, compilation and CUDA graph capture."""

import ctypes
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from lease_envs import LeaseWarning

Update = Callable[[], dict[str, Tensor]]
"""One training step over fixed buffers. It returns its metrics."""

LONG_RUN = 50_000
"""From this many steps on, compiling pays for itself on a CPU."""
WARM_UP_STEPS = 3


@contextmanager
def matrix_products(precision: str, device: torch.device) -> Iterator[None]:
    """Choose how float32 matrices are multiplied: under `auto` on CUDA, in TF32.

    On a CPU with AVX-512 BF16, "bf16" moves products from MKL to oneDNN, which is faster on AMD.
    oneDNN rounds them only where it has AMX, so elsewhere they stay exact.
    """
    backend: Any = torch.backends.cuda.matmul
    if device.type != "cuda":
        backend = getattr(torch.backends.mkldnn, "matmul")  # noqa: B009
    # torch.get_float32_matmul_precision would raise if the caller has set any backend's own value.
    before = backend.fp32_precision
    if device.type == "cuda":
        # This sets `fp32_precision` too. Torch 2.9 and 2.10 cannot compile if the two disagree.
        backend.allow_tf32 = precision == "auto"
    else:
        exact = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
        backend.fp32_precision = "bf16" if exact else "ieee"
    try:
        yield
    finally:
        if device.type == "cuda":
            backend.allow_tf32 = before == "tf32"
        backend.fp32_precision = before


def compiled(losses: Callable[..., Any], mode: str, steps: int, device: torch.device) -> Any:
    """Compile `losses` and their gradients as one graph, if `mode` asks and a compiler works."""
    if mode == "off" or (mode == "auto" and device.type != "cuda" and steps < LONG_RUN):
        return losses
    # Torch counts compilations for each code object, and refuses the ninth. A copy starts afresh.
    fresh = FunctionType(losses.__code__.replace(), losses.__globals__, closure=losses.__closure__)
    function: Callable[..., Any] | None = None

    def call(*arguments: Any) -> Any:
        nonlocal function
        if function is not None:
            return function(*arguments)
        try:
            function = torch.compile(fresh, fullgraph=True, dynamic=False)
            return function(*arguments)
        except Exception as error:  # Each release of torch has its own kinds of failure.
            function = losses
            result = losses(*arguments)  # A fault of the losses themselves is raised here.
            cause = str(error).strip().partition("\n")[0]
            warnings.warn(
                f"torch.compile failed ({cause}), so training is slower. It needs a C++ "
                "compiler, and on CUDA also Triton and a recent GPU.",
                LeaseWarning,
                stacklevel=2,
            )
            return result

    return call


def captured(update: Update, device: torch.device) -> Update:
    """On CUDA, capture `update` as one graph launch. Every call still makes exactly one update.

    `update` must take its inputs from fixed tensors, and change its state in place.
    """
    if device.type != "cuda":
        return update
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream(device)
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


def stepper(optimiser: torch.optim.Adam, device: torch.device) -> Callable[[], None]:
    """Return a fused Adam's `step`, in a form that `captured` can record on CUDA."""

    def step() -> None:
        # A checkpoint restores this setting as it was on the device that wrote it.
        for group in optimiser.param_groups:
            group["capturable"] = device.type == "cuda"
        optimiser.step()

    return step


def draw(into: Tensor, bound: int, generator: torch.Generator) -> None:
    """Fill `into` with random whole numbers below `bound`, which is a power of two up to 2**54."""
    if into.device.type != "mps":
        into.random_(bound, generator=generator)
    else:
        into.copy_(in_digits(into, generator) % bound)


def in_digits(like: Tensor, generator: torch.Generator) -> Tensor:
    """Draw whole numbers below 2**54 in three parts. Apple's GPUs draw only what a float32 can
    hold."""
    digits = torch.randint(2**18, (3, *like.shape), generator=generator, device=like.device)
    return (digits[0] * 2**18 + digits[1]) * 2**18 + digits[2]


def keep_freed_memory() -> None:
    """Ask glibc to keep up to 512 MB of freed memory. Left alone, it hands every update's
    activations back to the kernel and faults them in again, which costs a third of the time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_threshold = -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**29)
        mallopt(mmap_threshold, 2**25)
