"""Converting a caller's observations, such as dicts and data frames, to the logs' column order."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.text import listing
from lease_envs.data.channels import Channels, are_unnamed
from lease_envs.data.memory import Memory


def leaves(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts into one, with keys such as `observations/goal`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= leaves(value, f"{prefix}{key}/")
        elif value is not None:
            flat[f"{prefix}{key}"] = value
    return flat


def flatten(observations: Any, leading: tuple[int, ...] = ()) -> np.ndarray:
    """Convert an array, or a dict of arrays in sorted key order, to float32 [*leading, O]."""
    if isinstance(observations, Mapping):
        parts = [flatten(observations[key], leading) for key in sorted(observations)]
        return np.concatenate(parts, axis=-1)
    return np.asarray(observations, np.float32).reshape(*leading, -1)


def as_rows(observations: Any, channels: Channels) -> np.ndarray:
    """Convert an array, a dict, a data frame or a list of dicts to readings [..., O].

    An array may also hold whole observations, including their history.
    """
    if isinstance(observations, list | tuple) or getattr(observations, "dtype", None) == "O":
        entries = [*observations]
        if entries and isinstance(entries[0], Mapping):
            return np.stack([as_rows(entry, channels) for entry in entries])
    if hasattr(observations, "columns") and _holds_names(observations.columns):
        observations = {name: observations[name] for name in observations.columns}
    elif hasattr(observations, "keys") and _holds_names(observations.keys()):
        observations = dict(observations)  # A pandas Series too.
    if isinstance(observations, Mapping):
        return _by_name(leaves(observations), channels)
    values = np.asarray(observations, np.float32)
    width = len(channels.readings)
    if values.shape[-1:] == (Memory(channels).width,):
        return values
    for count in (1, 2):  # A reading is a vector or a small matrix.
        if math.prod(values.shape[-count:]) == width:
            return values.reshape(*values.shape[:-count], width)
    raise LeaseError(
        f"An observation holds {width} values, but these have shape {values.shape}. Pass them as "
        "the logs held them."
    )


def _holds_names(keys: Any) -> bool:
    return any(isinstance(key, str) for key in keys)


def _by_name(given: Mapping[str, Any], channels: Channels) -> np.ndarray:
    """Look values up by the channels' names, or else by the logs' dict keys. Others are ignored."""
    layouts = [dict.fromkeys(channels.reading_names, ()), channels.keys or _keys_in(channels)]
    shapes = min(filter(None, layouts), key=lambda keys: len(keys.keys() - given) / len(keys))
    if missing := [key for key in shapes if key not in given]:
        raise LeaseError(
            f"The observation lacks {listing(missing, 10)}; it has {listing(given, 10)}. "
            + (
                "The logs named no channels, so pass an array in their order."
                if are_unnamed(channels.reading_names) and not channels.keys
                else "Use the names that the logs have."
            )
        )
    parts = [_part(key, given[key], shape) for key, shape in shapes.items()]
    if len({part.size // part.shape[-1] for part in parts}) > 1:
        raise LeaseError(
            f"{listing(shapes, 10)} differ in their number of rows. Give all the same."
        )
    leading = max((part.shape[:-1] for part in parts), key=len)
    return np.concatenate([part.reshape(*leading, -1) for part in parts], axis=-1)


def _keys_in(channels: Channels) -> dict[str, tuple[int, ...]]:
    """Find the vectors behind names such as `goal[0]` and `goal[1]`, if no element is missing."""
    sizes: dict[str, int] = {}
    for name in channels.reading_names:
        key = name.rpartition("[")[0] or name
        if key != name and name != f"{key}[{sizes.get(key, 0)}]":
            return {}
        sizes[key] = sizes.get(key, 0) + 1
    return {key: () if key in channels.reading_names else (size,) for key, size in sizes.items()}


def _part(key: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Convert one entry of a dict to [..., size]."""
    try:
        values = np.asarray(value, np.float32)
    except (TypeError, ValueError):
        raise LeaseError(f"{key!r} holds {value!r}. Pass numbers.") from None
    size = math.prod(shape)
    for count in (len(shape), 1, 0):
        trailing = values.shape[values.ndim - count :]
        if count <= values.ndim and math.prod(trailing) == size:
            return values.reshape(*values.shape[: values.ndim - count], size)
    raise LeaseError(f"{key!r} has shape {values.shape}, where the logs have {shape} a step.")
