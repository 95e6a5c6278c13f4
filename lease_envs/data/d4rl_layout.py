"""Arrays by key, as D4RL stores them: an HDF5 file, an NPZ file, or a mapping in memory."""

import math
import zipfile
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.data.log import Column, Log, conventional
from lease_envs.data.transitions import numbered
from lease_envs.data.video import array_frames, by_part

Header = tuple[tuple[int, ...], np.dtype]
"""An array's shape and type, known before its values are read."""
_LIMITS = {"action_low": -np.inf, "action_high": np.inf}
_EPISODE, _PADDING, _NEXT = "\0episode", "\0padding", "\0next"


def hdf5_headers(group: h5py.Group) -> dict[str, Header]:
    headers: dict[str, Header] = {}

    def note(key: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            headers[key] = (item.shape or (), item.dtype)

    group.visititems(note)
    for key in group.keys() - headers.keys():  # Links are not visited.
        note(key, group.get(key))
    return headers


def hdf5_frames(path: Path, key: str, rows: np.ndarray) -> np.ndarray:
    with h5py.File(path, "r") as file:
        return array_frames(file[key], rows)


def read_hdf5(path: Path) -> Log:
    with h5py.File(path, "r") as file:
        if "episode_0" in file:
            raise LeaseError(f"{path} is part of a Minari dataset. Pass its id or its folder.")
        headers = hdf5_headers(file)

    def read(key: str) -> np.ndarray:
        with h5py.File(path, "r") as file:
            return file[key][()]

    return _log("HDF5", headers, read, partial(hdf5_frames, path))


def read_npz(path: Path) -> Log:
    headers = {}
    with zipfile.ZipFile(path) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(name) as member:
                np.lib.format.read_magic(member)
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                headers[name.removesuffix(".npy")] = (shape, dtype)

    def read(key: str) -> np.ndarray:
        if headers[key][1].hasobject:
            raise LeaseError(f"{key!r} is not an array of numbers. Store it as one.")
        with np.load(path, allow_pickle=False) as file:
            return file[key]

    return _log("NPZ", headers, read, lambda key, rows: array_frames(read(key), rows))


def read_mapping(arrays: Mapping[str, Any]) -> Log:
    found: dict[str, np.ndarray] = {}
    needed = conventional(map(str, arrays))
    for key, value in leaves(arrays).items():
        try:
            found[key] = np.asarray(value)
        except ValueError as error:
            if key in (*needed["observations"], *needed["actions"], *needed["roles"].values()):
                raise LeaseError(
                    f"{key!r} has rows of mismatched lengths ({error}). Join the episodes into "
                    "one array for each key, with one row a step."
                ) from error
    headers = {key: (array.shape, array.dtype) for key, array in found.items()}
    return _log(
        "arrays", headers, lambda k: found[k].copy(), lambda k, r: array_frames(found[k], r)
    )


def leaves(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one, with keys such as `observations/goal`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= leaves(value, f"{prefix}{key}/")
        elif value is not None:
            flat[f"{prefix}{key}"] = value
    return flat


def _leading(headers: Mapping[str, Header], known: Mapping[str, Any]) -> tuple[int, ...]:
    """(steps,), or (episodes, steps) for arrays that are stacked by episode."""
    shapes = [shape for key, (shape, _) in headers.items() if shape and key not in _LIMITS]
    observed, acted = (
        headers[known[role][0]][0] if known[role] else () for role in ("observations", "actions")
    )
    flags = [headers[key][0] for key in known["roles"].values()]
    if len(acted) >= 2 and len(observed) >= 2 and observed[1] - acted[1] in (0, 1):
        whole = acted[1] > 1 and len(observed) == 3 and headers[known["actions"][0]][1].kind != "f"
        flagged = acted[1] > 1 and any(shape[:2] == acted[:2] for shape in flags)
        if len(acted) == 3 or flagged or (whole and not flags):
            return acted[:2]
    rows = [shape[0] for shape in shapes]
    return observed[:1] or (max(rows, key=rows.count, default=0),)


def _log(
    format: str,
    headers: dict[str, Header],
    read: Callable[[str], np.ndarray],
    frames: Callable[[str, np.ndarray], np.ndarray],
) -> Log:
    known = conventional([*headers, *(key.partition("/")[0] for key in headers)])
    stored = {key: key for key in headers}
    group = known["observations"][0] if known["observations"] else None
    keyed = group is not None and group not in headers
    if keyed:  # Dict observations go by their own keys.
        parts = {key.partition("/")[2]: key for key in headers if key.startswith(f"{group}/")}
        parts = {key if part in headers else part: key for part, key in parts.items()}
        stored = {key: key for key in headers if key not in parts.values()} | parts
        after = known["successors"].get(group)
        known["successors"] = {p: f"{after}/{p}" for p in parts if f"{after}/{p}" in headers}
        known["observations"] = tuple(
            p
            for p, key in parts.items()
            if not Column(headers[key][0][1:], headers[key][1]).is_image
        )
        headers = {name: headers[key] for name, key in stored.items()}
    arrays = {key for key, (shape, _) in headers.items() if shape}  # A lone number is no flag.
    known["actions"] = tuple(key for key in known["actions"] if key in headers)
    known["roles"] = {role: key for role, key in known["roles"].items() if key in arrays}
    leading = _leading(headers, known)
    stacked, steps, depth = len(leading) == 2, math.prod(leading), len(leading)
    fits = [leading, (leading[0], leading[-1] + 1)] if stacked else [leading]
    columns = {
        key: Column(shape[depth:], dtype)
        for key, (shape, dtype) in headers.items()
        if shape[:depth] in fits and key not in _LIMITS
    }
    if stacked:  # One value for each episode says nothing that the stacking does not.
        known["roles"] = {r: k for r, k in known["roles"].items() if headers[k][0] != leading[:1]}
    _check_lengths(headers, columns, known, leading)
    for role in ("actions",) if keyed else ("observations", "actions"):
        for key in known[role]:
            if not (column := columns[key]).is_image:
                names = numbered(role[:-1], math.prod(column.shape))
                columns[key] = Column(column.shape, column.dtype, names)
    if stacked:
        known["roles"]["episode"] = _EPISODE
        known["roles"] |= {"padding": _PADDING} if known["observations"] else {}
        longer = [key for key in known["observations"] if headers[key][0][1] > leading[1]]
        known["successors"] |= {key: _NEXT + key for key in longer}

    def column_values(key: str) -> np.ndarray:
        if key == _EPISODE:
            return np.repeat(np.arange(leading[0]), leading[1])
        if key == _PADDING:
            both = (column_values(k) for k in (*known["observations"], *known["actions"]))
            blank = [~np.nan_to_num(x).reshape(*leading, -1).any(axis=2) for x in both]
            return np.minimum.accumulate(np.all(blank, axis=0)[:, ::-1], axis=1)[:, ::-1].ravel()
        values = read(stored[key.removeprefix(_NEXT)])
        if stacked:
            values = values[:, 1:] if key.startswith(_NEXT) else values[:, : leading[1]]
        return values.reshape(steps, *values.shape[depth:])

    def read_all(keys: Collection[str]) -> dict[str, np.ndarray]:
        return {key: column_values(key) for key in keys}

    cameras = [k for k, c in columns.items() if c.is_image and len(c.shape) < 4 and not stacked]
    low, high = (read(key) if key in headers else none for key, none in _LIMITS.items())
    return Log(
        format, steps, columns, read_all, **known, keyed=keyed, skips_gaps=False,
        limits=(low, high),
        discrete=any(columns[key].dtype.kind in "biu" for key in known["actions"]),
        videos={
            key: by_part([steps], partial(_whole, frames, stored[key]))
            for key in cameras if not key.startswith("next_")
        },
    )  # fmt: skip


def _whole(frames: Callable[..., np.ndarray], key: str, _: int, rows: np.ndarray) -> np.ndarray:
    return frames(key, rows)


def _check_lengths(
    headers: Mapping[str, Header],
    columns: Mapping[str, Column],
    known: Mapping[str, Any],
    leading: tuple[int, ...],
) -> None:
    wanted: dict[str, list[tuple[int, ...]] | None] = dict.fromkeys(
        (*known["observations"], *known["actions"])
    )
    wanted |= {key: [leading, (*leading, 1)] for key in known["roles"].values()}
    wanted |= {after: [headers[key][0]] for key, after in known["successors"].items()}
    for key in known["actions"]:
        size = math.prod(headers[key][0][len(leading) :])
        wanted |= {limit: [(size,), ()] for limit in _LIMITS if limit in headers}
    for key, shapes in wanted.items():
        shape, dtype = headers[key]
        if dtype.kind not in "biuf" and key != known["roles"].get("episode"):
            raise LeaseError(f"{key!r} is not an array of numbers. Store it as one.")
        if shape not in shapes if shapes else key not in columns:
            expected = shapes[0] if shapes else (*leading, *shape[len(leading) :])
            raise LeaseError(
                f"Mismatched lengths: {key!r} has shape {shape}, where "
                f"{expected} belongs. Give every array one row a step."
            )
