"""The one order in which structured observations become a vector."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def flatten(observations: Any, leading: tuple[int, ...] = ()) -> np.ndarray:
    """An array or a dict of them to float32 [*leading, O]: keys sorted, each part row by row."""
    if isinstance(observations, Mapping):
        parts = [flatten(observations[key], leading) for key in sorted(observations)]
        return np.concatenate(parts, axis=-1)
    return np.asarray(observations, np.float32).reshape(*leading, -1)
