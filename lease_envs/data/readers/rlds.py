"""Reading RLDS folders, as in Open X-Embodiment, without TensorFlow. One record is one episode."""

import json
import math
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from lease_envs.base.errors import LeaseError, optional_module, warn
from lease_envs.data.readers.log import Column, Log, natural_order, refuse_lfs_pointer
from lease_envs.data.readers.video import by_part, encoded_frames

_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4


def _features(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    for name, child in sorted(node.get("featuresDict", {}).get("features", {}).items()):
        yield from (
            _features(child, f"{prefix}{name}/")
            if "featuresDict" in child
            else [(prefix + name, child)]
        )


def _records(shard: Path) -> Iterator[tuple[int, bytes]]:
    """Yield each record with its offset, verifying the checksums that the tfrecord package
    skips."""
    refuse_lfs_pointer(shard)
    checksum = optional_module("tfrecord.writer", "rlds").TFRecordWriter.masked_crc
    with shard.open("rb") as file:

        def checked(size: int) -> bytes:
            content = file.read(size)
            if checksum(content) != file.read(_CHECKSUM_BYTES):
                raise ValueError(f"a checksum in {shard.name} does not match")
            return content

        while file.peek(1):
            size = int.from_bytes(checked(_LENGTH_BYTES), "little")
            yield file.tell(), checked(size)


def _warn_of_missing_shards(folder: Path, shards: list[Path]) -> None:
    named = [re.fullmatch(r"(.*)-\d+-of-(\d+)", shard.name) for shard in shards]
    total = sum(int(count) for _, count in {match.groups() for match in named if match})
    if len(shards) < total:
        warn(
            f"{folder} is partly downloaded: it holds {len(shards)} of {total} shards. Those that "
            "are here are used."
        )


def _parse(record: bytes) -> Any:
    example = optional_module("tfrecord.example_pb2", "rlds").Example()
    try:
        example.ParseFromString(record)
    except DecodeError as error:
        raise ValueError(str(error)) from error
    return example.features.feature


def _tensor(feature: Any, tensor: dict[str, Any]) -> np.ndarray:
    values = getattr(feature, feature.WhichOneof("kind") or "float_list").value
    if (encoding := tensor.get("encoding", "none")) == "none":
        return np.array(values, tensor["dtype"])
    raw = map(zlib.decompress, values) if encoding == "zlib" else values
    return np.frombuffer(b"".join(raw), tensor["dtype"])


@dataclass
class _Records:
    shards: list[Path]
    stored: dict[str, str]
    tensors: dict[str, dict[str, Any]]
    columns: dict[str, Column]
    lengths: list[int] = field(default_factory=list)
    places: list[tuple[Path, int, int]] = field(default_factory=list)

    def read(self, keys: Collection[str]) -> dict[str, np.ndarray]:
        parts: dict[str, list[np.ndarray]] = {key: [] for key in keys if key in self.columns}
        for shard in self.shards:
            for offset, record in _records(shard):
                features = _parse(record)
                for key, arrays in parts.items():
                    flat = _tensor(features[f"steps/{self.stored[key]}"], self.tensors[key])
                    arrays.append(flat.reshape(-1, math.prod(self.columns[key].shape)))
                if len(counts := {len(arrays[-1]) for arrays in parts.values()}) != 1:
                    raise ValueError(f"episode {len(self.lengths)} has features of unequal length")
                self.lengths.append(counts.pop())
                self.places.append((shard, offset, len(record)))
        found = {key: np.concatenate(arrays) for key, arrays in parts.items()}
        if "is_last" in found:
            found["is_last"] = found["is_last"].astype(bool)
        return found | {"record number": np.repeat(np.arange(len(self.lengths)), self.lengths)}

    def frames(self, key: str, episode: int, rows: np.ndarray) -> np.ndarray:
        shard, offset, size = self.places[episode]
        with shard.open("rb") as file:
            file.seek(offset)
            images = _parse(file.read(size))[f"steps/{self.stored[key]}"].bytes_list.value
        return encoded_frames(images[row] for row in rows)


def read_rlds(folder: Path) -> Log:
    top = dict(_features(json.loads((folder / "features.json").read_bytes())))
    shards = sorted(folder.resolve().glob("*.tfrecord*"), key=natural_order)
    if "steps" not in top or not shards:
        raise LeaseError(
            f"{folder} is not a complete RLDS dataset: it needs `steps` in features.json, and "
            "TFRecord files beside it. Download them too."
        )
    _warn_of_missing_shards(folder, shards)
    features = dict(_features(top["steps"]["sequence"]["feature"]))
    stored = {key.removeprefix("observation/"): key for key in features}
    if len(stored) < len(features):
        stored = {key: key for key in features}
    tensors = {
        name: features[key]["tensor"] for name, key in stored.items() if "tensor" in features[key]
    }
    shapes = {
        k: tuple(map(int, t.get("shape", {}).get("dimensions", ()))) for k, t in tensors.items()
    }
    columns = {
        name: Column(shapes[name], np.dtype(tensor["dtype"]))
        for name, tensor in tensors.items()
        if tensor["dtype"] != "string" and -1 not in shapes[name]
    }
    records = _Records(shards, stored, tensors, columns)

    def under(group: str) -> tuple[str, ...]:
        vectors = (key for key, column in columns.items() if not column.is_image)
        own = (key for key in vectors if stored[key].partition("/")[0] == group)
        return tuple(key for key in own if "embedding" not in key)

    # The spec: a last step holds the final observation, and its action and reward mean nothing.
    parts = {"rewards": "reward", "terminations": "is_terminal", "finals": "is_last"}
    return Log(
        format="RLDS",
        steps=None,
        columns=columns,
        read=records.read,
        observations=under("observation"),
        actions=under("action"),
        parts={"episode": "record number"} | {p: key for p, key in parts.items() if key in columns},
        videos={
            name: by_part(records.lengths, partial(records.frames, name))
            for name, key in stored.items()
            if "image" in features[key]
        },
        keyed="observation" not in features,
        discrete=all(columns[key].dtype.kind in "iu" for key in under("action")),
    )
