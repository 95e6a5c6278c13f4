"""Reading LeRobot's folders, v2 and v3, whole or partly downloaded."""

import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.dataset
import pyarrow.parquet as pq

from lease_envs.base.errors import LeaseError, warn
from lease_envs.data.readers.log import (
    Cells,
    Column,
    Log,
    conventional,
    is_lfs_pointer,
    natural_order,
    refuse_lfs_pointer,
)
from lease_envs.data.readers.tables import HEAD_ROWS, cells, describe
from lease_envs.data.readers.video import by_part, encoded_frames, movie_frames

_PICTURES = ("video", "image")
_VALUES = re.compile(r"(u?int|float)\d*|bool|string")
_BEYOND = "\0beyond"


def _flat(names: Any) -> list[str]:
    if isinstance(names, dict):
        numbered = all(isinstance(place, int) for place in names.values())
        names = sorted(names, key=names.__getitem__) if numbered else list(names.values())
    return [n for part in names for n in _flat(part)] if isinstance(names, list) else [str(names)]


def _column(key: str, feature: dict[str, Any], is_list: bool) -> Column:
    shape = tuple(feature["shape"]) if is_list else ()
    prefix = key.removeprefix("observation.")
    names = [f"{prefix}.{name}" for name in _flat(feature.get("names") or [])]
    kind = np.dtype(object if feature["dtype"] == "string" else feature["dtype"])
    return Column(shape, kind, tuple(names) if len(set(names)) == math.prod(shape) else ())


def _episode_records(folder: Path) -> dict[int, dict[str, Any]]:
    """Read each episode's length and, in v3, where it starts within a shared video file."""
    listed = folder / "meta" / "episodes.jsonl"
    records = []
    if listed.is_file() and not is_lfs_pointer(listed):
        records = [json.loads(line) for line in listed.read_bytes().splitlines() if line.strip()]
    for path in folder.glob("meta/episodes/*/*.parquet"):
        if not is_lfs_pointer(path):
            keys = [key for key in pq.read_schema(path).names if not key.startswith("stats/")]
            records += pq.read_table(path, columns=keys).to_pylist()
    return {record["episode_index"]: record for record in records}


def _beyond_length(folder: Path, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Mark the rows [N] past their episode's stated length, which LeRobot's own loader never
    serves."""
    records = _episode_records(folder)
    numbers, places = np.unique(episodes, return_inverse=True)
    lengths = np.array(
        [records.get(number, {}).get("length", np.inf) for number in numbers.tolist()]
    )
    return steps.ravel() >= lengths[places.ravel()]


@dataclass
class _Cameras:
    folder: Path
    info: dict[str, Any]
    files: list[Path] = field(default_factory=list)

    @cached_property
    def _episodes(self) -> dict[int, dict[str, Any]]:
        return _episode_records(self.folder)

    def _movie(self, key: str, episode: int) -> tuple[Path, int]:
        """Return the video file, and the number of the episode's first frame in it."""
        if self.info["codebase_version"].startswith("v2"):
            place = {"episode_index": episode, "episode_chunk": episode // self.info["chunks_size"]}
            start = 0.0
        elif episode in self._episodes:
            own = self._episodes[episode]
            place = {name: own[f"videos/{key}/{name}"] for name in ("chunk_index", "file_index")}
            start = own[f"videos/{key}/from_timestamp"]
        else:
            raise LeaseError(
                f"meta/episodes does not list episode {episode}. Download all of meta."
            )
        path = self.folder / self.info["video_path"].format(video_key=key, **place)
        return path, round(start * self.info["fps"])

    def frames(self, key: str, file: int, rows: np.ndarray) -> np.ndarray:
        stored = self.info["features"][key]["dtype"] == "image"
        keys = [key] if stored else ["episode_index", "frame_index"]
        table = pq.read_table(self.files[file], columns=keys).take(rows)
        if stored:
            return encoded_frames(cell["bytes"] for cell in table[key].to_pylist())
        episodes, steps = (table[name].to_numpy() for name in keys)
        clips = []
        for episode in dict.fromkeys(episodes.tolist()):
            path, first = self._movie(key, episode)
            clips.append(movie_frames(path, first + steps[episodes == episode], self.info["fps"]))
        return np.concatenate(clips)


def _info(folder: Path) -> dict[str, Any]:
    refuse_lfs_pointer(path := folder / "meta" / "info.json")
    try:
        info = json.loads(path.read_bytes())
        version, *_ = (info[key] for key in ("codebase_version", "features", "data_path", "fps"))
    except (ValueError, KeyError, TypeError) as error:
        raise LeaseError(f"{path} is empty or incomplete ({error}). Download it again.") from error
    if not re.match(r"v[23]\.", str(version)):
        raise LeaseError(f"{folder} is LeRobot {version}. Convert it to v2.1 or v3.0 with LeRobot.")
    return info


def _data_files(folder: Path, info: dict[str, Any]) -> tuple[list[Path], int]:
    """List the data files that are downloaded, and count the Git LFS pointers beside them."""
    pattern = re.sub(r"\{.*?\}", "*", info["data_path"])
    found = sorted(folder.glob(pattern), key=natural_order)
    if not (files := [path for path in found if not is_lfs_pointer(path)]):
        for path in found:
            refuse_lfs_pointer(path)
        raise LeaseError(f"{folder} holds no steps. Download its files {pattern} too.")
    return files, len(found) - len(files)


def served_frames(folder: Path) -> dict[str, np.ndarray]:
    """Return the indices by which LeRobot's own loader knows each downloaded frame."""
    files, _ = _data_files(folder, _info(folder))
    source = pyarrow.dataset.dataset(list(map(str, files)), format="parquet")
    table = source.to_table(columns=["index", "episode_index", "frame_index"])
    columns = {key: cells(key, table[key], ()).ravel() for key in table.column_names}
    served = ~_beyond_length(folder, columns["episode_index"], columns["frame_index"])
    return {key: values[served] for key, values in columns.items()}


def read_lerobot(folder: Path) -> Log:
    info = _info(folder)
    files, missing = _data_files(folder, info)
    source = pyarrow.dataset.dataset(list(map(str, files)), format="parquet")
    lengths = [fragment.metadata.num_rows for fragment in source.get_fragments()]
    if (steps := sum(lengths)) < info.get("total_frames", 0):
        pointers = f"; {missing} files are Git LFS pointers" * bool(missing)
        warn(
            f"{folder} is partly downloaded: it holds {steps:,} of {info['total_frames']:,} "
            f"steps{pointers}. Those that are here are used."
        )
    features = info["features"]
    kinds = {part.name: getattr(part.type, "storage_type", part.type) for part in source.schema}
    columns = {
        key: _column(key, feature, kinds[key].num_fields > 0)
        for key, feature in features.items()
        if key in kinds and _VALUES.fullmatch(feature["dtype"]) and None not in feature["shape"]
    }
    for key in ("episode_index", "frame_index"):
        if key not in columns:
            raise LeaseError(
                f"{folder} has no {key!r} in its data files or in meta/info.json, and LeRobot "
                "writes it to both. Add it, or pass the Parquet files themselves with "
                "--observations, --actions and --episode."
            )
    known = conventional(columns)
    cameras = _Cameras(folder.resolve(), info, [file.resolve() for file in files])
    observed = [k for k, c in columns.items() if k.startswith("observation.") and not c.is_image]
    # `next.done` is true at the end of every episode, however it went, so it marks no termination.
    parts = {part: key for part, key in known["parts"].items() if part in ("rewards", "success")}

    def read(keys: Collection[str]) -> dict[str, Cells]:
        table = source.to_table(columns=[key for key in keys if key != _BEYOND])
        for key in table.column_names:
            stored = describe(key, table[key][:HEAD_ROWS]).shape
            if stored != columns[key].shape:
                raise LeaseError(
                    f"meta/info.json of {folder} gives {key!r} the shape {[*columns[key].shape]}, "
                    f"but its rows have the shape {[*stored]}. Correct the shape there."
                )
        values = {key: cells(key, table[key], columns[key].shape) for key in table.column_names}
        beyond = _beyond_length(folder, values["episode_index"], values["frame_index"])
        return values | {_BEYOND: beyond}

    return Log(
        format=f"LeRobot {info['codebase_version']}",
        steps=steps,
        columns=columns,
        read=read,
        observations=tuple(observed) or known["observations"],
        actions=known["actions"],
        parts={"episode": "episode_index", "step": "frame_index", "padding": _BEYOND, **parts},
        videos={
            key: by_part(lengths, partial(cameras.frames, key))
            for key, feature in features.items()
            if feature["dtype"] in _PICTURES
        },
        keyed=True,
        rate=float(info["fps"]),
        discrete=any(columns[key].dtype.kind in "iu" for key in known["actions"]),
    )
