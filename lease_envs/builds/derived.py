"""Models that a build makes from its own contents on first use, and keeps in its folder."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lease_envs.base.files import fingerprint, locked, write_atomically

Arrays = dict[str, np.ndarray]


def _seal(build_fingerprint: str, arrays: Arrays) -> str:
    return fingerprint(build_fingerprint, *(arrays[name] for name in sorted(arrays)))


def derived(folder: Path, build_fingerprint: str, stem: str, make: Callable[[], Arrays]) -> Arrays:
    """The arrays in the file `stem`. Where it is missing, damaged or another build's, `make`'s."""
    path = folder / f"{stem}.safetensors"

    def read() -> Arrays | None:
        with contextlib.suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
            arrays = file.get_tensors()
            if (file.metadata() or {}).get("seal") == _seal(build_fingerprint, arrays):
                return arrays
        return None

    if (arrays := read()) is None:
        with locked(folder):  # Processes that ask at once get the same model.
            if (arrays := read()) is None:
                arrays = {name: np.ascontiguousarray(array) for name, array in make().items()}
                write_atomically(path, save(arrays, {"seal": _seal(build_fingerprint, arrays)}))
    return arrays
