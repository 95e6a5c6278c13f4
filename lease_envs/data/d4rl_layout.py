"""Flat arrays under D4RL's keys: an HDF5 file, an NPZ file, or a mapping in memory."""

import math
import warnings
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lease_envs.base.arrays import chunks
from lease_envs.base.errors import LeaseError, LeaseWarning
from lease_envs.data.transitions import (
    Transitions,
    action_bounds,
    check_size,
    discrete_actions,
    observation_size,
)

STEP_KEYS = ("observations", "actions", "next_observations", "rewards", "terminals", "timeouts")
KEYS = (*STEP_KEYS, "action_low", "action_high")
GYMNASIUM_KEYS = {"terminations": "terminals", "truncations": "timeouts"}

Header = tuple[tuple[int, ...], np.dtype]
"""An array's shape and type, known before its values are read."""


def read_file(path: Path) -> Transitions:
    try:
        data = _read_npz(path) if path.suffix.lower() == ".npz" else _read_hdf5(path)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise LeaseError(
            f"Cannot read {path}: it is truncated, damaged, or not an HDF5 or NPZ file "
            f"({error}). Copy or save it again; an NPZ file's name must end in .npz."
        ) from error
    return replace(data, file=path)


def read_mapping(arrays: Mapping[str, Any]) -> Transitions:
    try:
        known = {key: np.array(arrays[key]) for key in _known(arrays) if arrays[key] is not None}
    except ValueError as error:
        raise LeaseError(
            f"The arrays have rows of mismatched lengths ({error}). Join the episodes into one "
            "array for each key, with one row a step."
        ) from error
    return _assemble({key: (a.shape, a.dtype) for key, a in known.items()}, known.__getitem__)


def _known(keys: Any) -> list[str]:
    return [key for key in (*KEYS, *GYMNASIUM_KEYS) if key in keys]


def _read_hdf5(path: Path) -> Transitions:
    with h5py.File(path, "r") as file:
        if "episode_0" in file:
            raise LeaseError(f"{path} is part of a Minari dataset. Pass its id or its folder.")
        arrays = {key: file[key] for key in _known(file) if isinstance(file[key], h5py.Dataset)}
        return _assemble({k: (a.shape, a.dtype) for k, a in arrays.items()}, lambda k: file[k][()])


def _read_npz(path: Path) -> Transitions:
    with zipfile.ZipFile(path) as archive:
        headers = {}
        for key in _known([name.removesuffix(".npy") for name in archive.namelist()]):
            with archive.open(f"{key}.npy") as member:
                np.lib.format.read_magic(member)
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                headers[key] = (shape, dtype)
    with np.load(path, allow_pickle=False) as file:
        return _assemble(headers, file.__getitem__)


def _check_headers(headers: dict[str, Header]) -> None:
    for key in ("observations", "actions"):
        if key not in headers:
            raise LeaseError(
                f"The dataset has no array named {key!r}. It needs 'observations', 'actions', "
                "and 'terminals' or 'timeouts', each with one row a step."
            )
    if not headers.keys() & {"terminals", "timeouts", "next_observations"}:
        raise LeaseError(
            "The dataset does not say where episodes end. Add 'timeouts' (or 'terminals'), "
            "true on each episode's last step."
        )
    for key, (shape, dtype) in headers.items():
        if dtype.kind not in "biuf" or (key in STEP_KEYS and not shape):
            raise LeaseError(f"{key!r} is not an array of numbers. Store it as one.")
    (shape, dtype), (action_shape, action_dtype) = headers["observations"], headers["actions"]
    action_size = math.prod(action_shape[1:])
    check_size(shape[0], observation_size(shape[1:], dtype), action_size)
    if action_dtype.kind != "f":
        raise discrete_actions(f"of type {action_dtype}")
    for key, (found, _) in headers.items():
        allowed: list[tuple[int, ...]] = {
            "observations": [shape],
            "next_observations": [shape],
            "actions": [(shape[0], action_size), shape[:1]],
            "action_low": [(action_size,), ()],
            "action_high": [(action_size,), ()],
        }.get(key, [shape[:1], (shape[0], 1)])
        if found not in allowed:
            raise LeaseError(
                f"Mismatched lengths: {key!r} has shape {found}, where {allowed[0]} belongs "
                f"beside observations of shape {shape}. Give every array one row a step."
            )


def _assemble(headers: dict[str, Header], read: Callable[[str], np.ndarray]) -> Transitions:
    stored_as = {GYMNASIUM_KEYS.get(key, key): key for key in reversed(headers)}
    _check_headers({key: headers[name] for key, name in stored_as.items()})
    steps = headers["observations"][0][0]

    def floats(key: str) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(read(stored_as[key]), np.float32)

    def flags(key: str) -> np.ndarray:
        values = floats(key).ravel() if key in stored_as else np.zeros(steps)
        if (wrong := np.flatnonzero((values != 0) & (values != 1))).size:
            raise LeaseError(f"{key!r} holds {values[wrong[0]]} in row {wrong[0]}. Use 0 or 1.")
        return values == 1

    observations, actions = (floats(key).reshape(steps, -1) for key in ("observations", "actions"))
    terminations, truncations = flags("terminals"), flags("timeouts")
    truncations[-1] |= ~terminations[-1]
    if "next_observations" in stored_as:
        successors = floats("next_observations").reshape(steps, -1)
        has_next = np.ones(steps, dtype=bool)
        unmarked = _jumps(observations, successors) & ~(terminations | truncations)
        if unmarked.any() and "timeouts" in stored_as:
            warnings.warn(
                f"In {unmarked.sum()} rows (first: {unmarked.argmax()}) the next observation is "
                "not the following row's, yet no flag is set. Episodes are cut there.",
                LeaseWarning,
                stacklevel=2,
            )
        truncations |= unmarked
    else:
        has_next = ~(terminations | truncations)
        successors = observations[np.arange(steps) + has_next]
    declared = {key[7:]: read(key) for key in ("action_low", "action_high") if key in stored_as}
    return Transitions(
        observations, actions, successors, terminations, truncations, has_next,
        *action_bounds(actions, **declared),
        rewards=floats("rewards").ravel() if "rewards" in stored_as else None,
    )  # fmt: skip


def _jumps(observations: np.ndarray, successors: np.ndarray) -> np.ndarray:
    """Rows whose stored successor is not the next row. NaN is left for the finiteness check."""
    jumps = np.zeros(len(observations), dtype=bool)
    with np.errstate(invalid="ignore"):
        for rows in chunks(len(observations) - 1):
            following = observations[1:][rows]
            gap = np.abs(successors[rows] - following)
            jumps[rows] = (gap > 1e-6 * np.abs(following) + 1e-30).any(axis=1)
    return jumps
