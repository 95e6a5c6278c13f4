"""Models that are trained from a build's own contents and cached in its folder: the guide and the
judge."""

import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lease_envs.base.arrays import Arrays
from lease_envs.base.files import fingerprint, locked, write_atomically

Recipe = Mapping[str, object]


@dataclass(frozen=True)
class Derived:
    """One such model's file. A seal ties it to its build, and a recipe records how it was
    trained."""

    path: Path
    build_fingerprint: str

    def _seal(self, arrays: Arrays) -> str:
        return fingerprint(self.build_fingerprint, *(arrays[name] for name in sorted(arrays)))

    def stored(self) -> tuple[Arrays, Recipe] | None:
        """Return the arrays and their recipe, or None if the file is missing, damaged or another
        build's."""
        with contextlib.suppress(OSError, SafetensorError), safe_open(self.path, "numpy") as file:
            arrays = file.get_tensors()
            metadata = file.metadata() or {}
            if metadata.get("seal") == self._seal(arrays):
                return arrays, json.loads(metadata.get("recipe", "{}"))
        return None

    def read(self, recipe: Recipe | None = None) -> Arrays | None:
        """Return the arrays, or None if there are none or they were not made by `recipe`."""
        stored = self.stored()
        return stored[0] if stored and recipe in (None, stored[1]) else None

    def write(self, arrays: Arrays, recipe: Recipe) -> None:
        metadata = {"seal": self._seal(arrays), "recipe": json.dumps(recipe)}
        write_atomically(self.path, save(arrays, metadata))

    def make(self, train: Callable[[], Arrays], recipe: Recipe) -> Arrays:
        """Train and store the model, under a lock, so that concurrent processes get the same
        one."""
        with locked(self.path.parent):
            if (arrays := self.read(recipe)) is None:
                arrays = {name: np.ascontiguousarray(array) for name, array in train().items()}
                self.write(arrays, recipe)
        return arrays
