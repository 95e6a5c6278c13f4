"""Reading arrays by key, as D4RL stores them: an HDF5 file, an NPZ file, or a mapping in memory."""

import math
import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.data.channels import numbered
from lease_envs.data.observations import leaves
from lease_envs.data.readers.log import FLAGS, Column, Log, conventional
from lease_envs.data.readers.video import array_frames, by_part
from lease_envs.data.transitions import MAX_OBSERVATION_SIZE

Header = tuple[tuple[int, ...], np.dtype]
"""An array's shape and type, known before its values are read."""
_LIMITS = {"action_low": -np.inf, "action_high": np.inf}
_EPISODE = "\0episode"
_INDEX = "\0index"
_PADDING = "\0padding"
_NEXT = "\0next"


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


def _own_episode(path: Path, headers: Mapping[str, Header]) -> int | None:
    """Return the episode's number if the file holds one episode, as ALOHA's and `episode_3` do."""
    if match := re.fullmatch(
        r"(?i)(episode|ep|demo|traj|trajectory|rollout)[-_ ]?(\d+)", path.stem
    ):
        return int(match[2])
    return 0 if {"observations/qpos", "action"} <= headers.keys() else None


def read_hdf5(path: Path) -> Log:
    with h5py.File(path, "r") as file:
        if "episode_0" in file:
            raise LeaseError(f"{path} is part of a Minari dataset. Pass its id or its folder.")
        if "observations_0" in file and "num_episodes" in file:
            raise LeaseError(
                f"{path} is a replay buffer of d3rlpy 2. Load it with d3rlpy, join its episodes' "
                "arrays into a dict with D4RL's keys, and pass that."
            )
        headers = hdf5_headers(file)

    def read(key: str) -> np.ndarray:
        with h5py.File(path, "r") as file:
            return file[key][()]

    return _log("HDF5", headers, read, partial(hdf5_frames, path), _own_episode(path, headers))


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

    return _log(
        "NPZ",
        headers,
        read,
        lambda key, rows: array_frames(read(key), rows),
        _own_episode(path, headers),
    )


def read_mapping(arrays: Mapping[str, Any]) -> Log:
    found: dict[str, np.ndarray] = {}
    needed = conventional(map(str, arrays))
    for key, value in leaves(arrays).items():
        try:
            found[key] = np.asarray(value)
        except ValueError as error:
            if key in (*needed["observations"], *needed["actions"], *needed["parts"].values()):
                raise LeaseError(
                    f"{key!r} has rows of mismatched lengths ({error}). Join the episodes into "
                    "one array for each key, with one row a step."
                ) from error
    headers = {key: (array.shape, array.dtype) for key, array in found.items()}
    return _log(
        "arrays", headers, lambda k: found[k].copy(), lambda k, r: array_frames(found[k], r)
    )


def _leading(headers: Mapping[str, Header], known: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the leading shape: (steps,), or (episodes, steps) for arrays that are stacked by
    episode."""
    observed = headers[known["observations"][0]][0] if known["observations"] else ()
    acted = headers[known["actions"][0]][0] if known["actions"] else ()
    flags = [headers[key][0] for key in known["parts"].values()]
    if len(acted) >= 2 and len(observed) >= 2 and observed[1] - acted[1] in (0, 1):
        whole = acted[1] > 1 and len(observed) == 3 and headers[known["actions"][0]][1].kind != "f"
        flagged = acted[1] > 1 and any(shape[:2] == acted[:2] for shape in flags)
        one_env = acted[1] == observed[1] == 1
        if (len(acted) == 3 and not one_env) or flagged or (whole and not flags):
            return acted[:2]
    rows = [shape[0] for key, (shape, _) in headers.items() if shape and key not in _LIMITS]
    return observed[:1] or (max(rows, key=rows.count, default=0),)


def _refuse_steps_first(key: str, values: np.ndarray) -> None:
    """Refuse a replay buffer's [steps, envs, values], which shows by being smooth along its first
    axis."""
    sample = np.nan_to_num(values[:200, :200].astype(float))
    if len(values) > values.shape[1] > 1 and sample.size:
        across, along = (np.median(abs(np.diff(sample, axis=axis)).sum(-1)) for axis in (0, 1))
        if across < 0.5 * along:
            raise LeaseError(
                f"{key!r} has shape {values.shape}, and its axes seem to be [steps, envs, values]. "
                "Lay the envs end to end, with `x.swapaxes(0, 1).reshape(-1, *x.shape[2:])` for "
                "each array x."
            )


def _by_own_keys(headers: dict[str, Header], known: dict[str, Any]) -> dict[str, str]:
    """Map each column's name to its key in the file.

    The parts of a dict observation are named by their own keys, and `known` is changed to match.
    """
    group = known["observations"][0]
    parts = {key.partition("/")[2]: key for key in headers if key.startswith(f"{group}/")}
    parts = {key if part in headers else part: key for part, key in parts.items()}
    after = known["successors"].get(group)
    known["successors"] = {
        part: f"{after}/{part}" for part in parts if f"{after}/{part}" in headers
    }
    columns = {part: Column(headers[key][0][1:], headers[key][1]) for part, key in parts.items()}
    # ALOHA can store each of its `images` as one row of JPEG bytes.
    pictures = [part for part in parts if columns[part].is_image or part.startswith("images/")]
    known["observations"] = tuple(part for part in parts if part not in pictures)
    return {key: key for key in headers if key not in parts.values()} | parts


def _log(
    format: str,
    headers: dict[str, Header],
    read: Callable[[str], np.ndarray],
    frames: Callable[[str, np.ndarray], np.ndarray],
    episode: int | None = None,
) -> Log:
    known = conventional([*headers, *(key.partition("/")[0] for key in headers)])
    keyed = bool(known["observations"]) and known["observations"][0] not in headers
    stored = _by_own_keys(headers, known) if keyed else {key: key for key in headers}
    headers = {name: headers[key] for name, key in stored.items()}
    arrays = {key for key, (shape, _) in headers.items() if shape}  # A scalar is not a flag.
    known["actions"] = tuple(key for key in known["actions"] if key in headers)
    known["parts"] = {part: key for part, key in known["parts"].items() if key in arrays}
    leading = _leading(headers, known)
    stacked = len(leading) == 2
    steps = math.prod(leading)
    depth = len(leading)
    fits = [leading, (leading[0], leading[-1] + 1)] if stacked else [leading]
    columns = {
        key: Column(shape[depth:], dtype)
        for key, (shape, dtype) in headers.items()
        if shape[:depth] in fits and key not in _LIMITS
    }
    success = known["parts"].pop("success", None)  # It may hold one value for each episode.
    if stacked:  # One value for each episode says nothing that the stacking does not.
        known["parts"] = {p: k for p, k in known["parts"].items() if headers[k][0] != leading[:1]}
    _check_lengths(headers, columns, known, leading)
    for part in ("actions",) if keyed else ("observations", "actions"):
        for key in known[part]:
            size = math.prod(columns[key].shape)
            if not columns[key].is_image and size <= MAX_OBSERVATION_SIZE:
                columns[key] = replace(columns[key], names=numbered(part[:-1], size))
    if success:
        known["parts"]["success"] = success
    if stacked:
        known["parts"]["episode"] = _EPISODE
        known["parts"] |= {"padding": _PADDING} if known["observations"] else {}
        longer = [key for key in known["observations"] if headers[key][0][1] > leading[1]]
        known["successors"] |= {key: _NEXT + key for key in longer}
    elif "index" in headers.keys() - columns.keys() and len(headers["index"][0]) == 1:
        known["parts"].setdefault("starts", _INDEX)  # NeoRL lists the rows between episodes.
    elif episode is not None and not known["successors"] and not known["parts"].keys() & {*FLAGS}:
        known["parts"].setdefault("episode", _EPISODE)

    def column_values(key: str) -> np.ndarray:
        if key == _EPISODE:
            return (
                np.repeat(np.arange(leading[0]), leading[1]) if stacked else np.full(steps, episode)
            )
        if key == _INDEX:
            return np.isin(np.arange(steps), read("index"))
        if key == _PADDING:
            both = (column_values(k) for k in (*known["observations"], *known["actions"]))
            blank = [~np.nan_to_num(x).reshape(*leading, -1).any(axis=2) for x in both]
            return np.minimum.accumulate(np.all(blank, axis=0)[:, ::-1], axis=1)[:, ::-1].ravel()
        values = read(stored[key.removeprefix(_NEXT)])
        if key == success and key not in columns:
            return values
        if stacked and key in known["observations"]:
            _refuse_steps_first(key, values.reshape(*values.shape[:2], -1))
        if stacked:
            values = values[:, 1:] if key.startswith(_NEXT) else values[:, : leading[1]]
        return values.reshape(steps, *values.shape[depth:])

    cameras = [k for k, c in columns.items() if c.is_image and len(c.shape) < 4 and not stacked]
    low, high = (read(key) if key in headers else none for key, none in _LIMITS.items())
    return Log(
        format=format,
        steps=steps,
        columns=columns,
        read=lambda keys: {key: column_values(key) for key in keys},
        **known,
        keyed=keyed,
        skips_gaps=False,
        limits=(low, high),
        discrete=any(columns[key].dtype.kind in "biu" for key in known["actions"]),
        videos={
            key: by_part([steps], partial(_whole, frames, stored[key]))
            for key in cameras
            if not key.startswith("next_")
        },
    )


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
    wanted |= {key: [leading, (*leading, 1)] for key in known["parts"].values()}
    wanted |= {after: [headers[key][0]] for key, after in known["successors"].items()}
    for key in known["actions"]:
        size = math.prod(headers[key][0][len(leading) :])
        wanted |= {limit: [(size,), ()] for limit in _LIMITS if limit in headers}
    for key, shapes in wanted.items():
        shape, dtype = headers[key]
        if dtype.kind not in "biuf" and key != known["parts"].get("episode"):
            raise LeaseError(f"{key!r} is not an array of numbers. Store it as one.")
        if shape not in shapes if shapes else key not in columns:
            expected = shapes[0] if shapes else (*leading, *shape[len(leading) :])
            raise LeaseError(
                f"Mismatched lengths: {key!r} has shape {shape}, where "
                f"{expected} belongs. Give every array one row a step."
            )
