"""Reading Diffusion Policy's replay buffer: a zarr folder, or a zip of one."""

import math
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lease_envs.base.errors import LeaseError, optional_module, warn
from lease_envs.data.readers.log import Column, Log, conventional
from lease_envs.data.readers.video import array_frames, by_part

_MARKS = (".zgroup", "zarr.json")


def _files(path: Path) -> set[str]:
    if path.is_dir():
        return {file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()}
    with zipfile.ZipFile(path) as archive:
        return {name for name in archive.namelist() if not name.endswith("/")}


def _root_in_zip(path: Path) -> str | None:
    marks = [name.rpartition("/") for name in _files(path)]
    return min((folder for folder, _, name in marks if name in _MARKS), key=len, default=None)


def is_zarr(path: Path) -> bool:
    if path.is_dir():
        return any((path / mark).is_file() for mark in _MARKS)
    return zipfile.is_zipfile(path) and _root_in_zip(path) is not None


@contextmanager
def open_with_guide(path: Path) -> Iterator[Any]:
    zarr = optional_module("zarr", "zarr")
    if path.is_dir():
        yield zarr.open_group(path, mode="r")
    else:
        with closing(zarr.storage.ZipStore(path, mode="r")) as store:
            yield zarr.open_group(store, path=_root_in_zip(path), mode="r")


def _whole(array: Any, path: Path) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise LeaseError(f"{array.path!r} is not an array of numbers. Leave it out.")
    # A sharded array stores a file for each shard, and not for each chunk.
    files = math.prod(
        -(-size // part)
        for size, part in zip(array.shape, array.shards or array.chunks, strict=True)
    )
    stored = [name for name in _files(path) if f"/{name}".startswith(f"/{array.path}/")]
    missing = files - sum(name[-1].isdigit() for name in stored)
    if missing > 0:
        raise LeaseError(
            f"{array.path} in {path} lacks {missing} of its {files} chunks, which would "
            "read as zeros. Copy it again; if they are zeros, save it with write_empty_chunks."
        )
    return array[:]


def _frames(path: Path, key: str, _: int, rows: np.ndarray) -> np.ndarray:
    with open_with_guide(path) as root:
        return array_frames(root["data"][key], rows)


def _arrays(root: Any, path: Path) -> dict[str, Any]:
    """Open the arrays in data/. One whose codec is not installed is left out, so that the others
    load."""
    group = root["data"]
    inside = (f"/{name}".partition(f"/{group.path}/") for name in _files(path))
    keys = {rest.partition("/")[0] for before, _, rest in inside if not before and "/" in rest}
    arrays = {}
    for key in sorted(keys):
        try:
            arrays[key] = group[key]
        except ValueError as error:
            warn(f"data/{key} in {path} is left out: its codec is missing ({error}). Install it.")
    return {key: array for key, array in arrays.items() if hasattr(array, "shape")}


def read_zarr(path: Path) -> Log:
    with open_with_guide(path) as root:
        if "meta/episode_ends" not in root or "data" not in root:
            raise LeaseError(
                f"{path} is a zarr store without data/ and meta/episode_ends. Save it as "
                "Diffusion Policy's replay buffer, or pass its arrays in a dict."
            )
        lengths = np.diff(_whole(root["meta/episode_ends"], path), prepend=0)
        arrays = _arrays(root, path)
        steps = int(lengths.sum())
        columns = {key: Column(array.shape[1:], array.dtype) for key, array in arrays.items()}
        if (lengths < 0).any() or any(array.shape[:1] != (steps,) for array in arrays.values()):
            raise LeaseError(
                f"meta/episode_ends in {path} does not rise to the length of every array in "
                "data/. Save the replay buffer again."
            )

    def read(keys: Collection[str]) -> dict[str, np.ndarray]:
        with open_with_guide(path) as root:
            found = {key: _whole(root["data"][key], path) for key in keys if key in columns}
        return found | {"episode number": np.repeat(np.arange(len(lengths)), lengths)}

    known = conventional(columns)
    parts = {part: key for part, key in known["parts"].items() if part in ("rewards", "success")}
    return Log(
        format="zarr",
        steps=steps,
        columns=columns,
        read=read,
        observations=known["observations"],
        actions=known["actions"],
        parts={"episode": "episode number", **parts},
        videos={
            key: by_part([steps], partial(_frames, path.resolve(), key))
            for key, column in columns.items()
            if column.is_image
        },
    )
