"""RLDS folders, as in Open X-Embodiment, without TensorFlow. One record is one episode."""

import json
import math
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from lease_envs.base.errors import LeaseError
from lease_envs.data.log import Column, Log, natural_order, optional_module, refuse_lfs_pointer
from lease_envs.data.video import by_part, encoded_frames

_HEAD, _TAIL = 12, 4
"""The bytes that frame a record."""


def _features(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    for name, child in sorted(node.get("featuresDict", {}).get("features", {}).items()):
        yield from (
            _features(child, f"{prefix}{name}/")
            if "featuresDict" in child
            else [(prefix + name, child)]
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
            refuse_lfs_pointer(shard)
            offset = _HEAD
            for record in optional_module("tfrecord.reader", "rlds").tfrecord_iterator(str(shard)):
                features = _parse(bytes(record))
                for key, arrays in parts.items():
                    flat = _tensor(features[f"steps/{self.stored[key]}"], self.tensors[key])
                    arrays.append(flat.reshape(-1, math.prod(self.columns[key].shape)))
                if len(counts := {len(arrays[-1]) for arrays in parts.values()}) != 1:
                    raise ValueError(f"episode {len(self.lengths)} has features of unequal length")
                self.lengths.append(counts.pop())
                self.places.append((shard, offset, len(record)))
                offset += len(record) + _TAIL + _HEAD
        found = {key: np.concatenate(arrays) for key, arrays in parts.items()}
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
            f"{folder} is no whole RLDS dataset: it needs `steps` in features.json, and TFRecord "
            "files beside it. Download them too."
        )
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
    observed, acted = (
        tuple(
            name for name, column in columns.items()
            if stored[name].partition("/")[0] == part
            and not column.is_image and "embedding" not in name
        )
        for part in ("observation", "action")
    )  # fmt: skip
    roles = {"rewards": "reward", "terminations": "is_terminal"}
    return Log(
        "RLDS", None, columns, records.read, observed, acted,
        roles={"episode": "record number"} | {r: key for r, key in roles.items() if key in columns},
        videos={
            name: by_part(records.lengths, partial(records.frames, name))
            for name, key in stored.items() if "image" in features[key]
        },
        keyed="observation" not in features, exact_ends=True,
        discrete=all(columns[key].dtype.kind in "iu" for key in acted),
    )  # fmt: skip
