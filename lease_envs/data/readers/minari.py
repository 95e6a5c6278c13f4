"""Reading Minari datasets, by id or by folder."""

import hashlib
import json
import math
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import minari
import numpy as np
from gymnasium import spaces
from minari.dataset._storages import get_minari_storage
from minari.dataset.minari_dataset import DATASET_ID_RE
from minari.dataset.minari_storage import MinariStorage
from minari.serialization import deserialize_space
from minari.storage import get_dataset_path

from lease_envs.base.errors import LeaseError
from lease_envs.data.channels import Channels, numbered
from lease_envs.data.memory import Memory
from lease_envs.data.observations import leaves
from lease_envs.data.readers.log import Column, Log
from lease_envs.data.readers.video import array_frames, by_part
from lease_envs.data.transitions import Transitions, one_hot

PROVENANCE_KEY = "lease"
_ACTIONS = "step actions"
_REMOTE = re.compile(r"^(hf|gcp)://[^/]+/")
_UNREADABLE = (OSError, ValueError, KeyError, AssertionError, ImportError, TypeError)


def is_minari_id(text: str) -> bool:
    match = DATASET_ID_RE.fullmatch(_REMOTE.sub("", text))
    return match is not None and match["version"] is not None


def folder_of(dataset_id: str) -> Path:
    return get_dataset_path(_REMOTE.sub("", dataset_id))


def open_id(dataset_id: str) -> minari.MinariDataset:
    """Open a dataset in Minari's store, fetching it through Minari if it is not there."""
    if not is_minari_id(dataset_id):
        raise LeaseError(
            f"{dataset_id!r} is not a Minari id. An id ends in a version, as in D4RL/door/human-v2."
        )
    folder = folder_of(dataset_id)
    if not folder.exists():
        if dataset_id.startswith("lease/"):
            raise LeaseError(
                f"There is no dataset {dataset_id}. `lease list` shows the builds, and "
                "`lease export NAME` writes the dataset of one."
            )
        _download(dataset_id, folder)
    return open_folder(folder)


def _download(dataset_id: str, folder: Path) -> None:
    try:
        minari.download_dataset(dataset_id)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)  # Minari would take half a download as whole.
        if not isinstance(error, Exception):
            raise
        raise LeaseError(
            f"{dataset_id} is not at {folder}, and Minari could not download it ({error}). Check "
            "the id and the connection, or set MINARI_DATASETS_PATH to a store that holds it."
        ) from error


def _stored_space(item: h5py.Group | h5py.Dataset) -> spaces.Space:
    if isinstance(item, h5py.Group):
        return spaces.Dict({key: _stored_space(part) for key, part in item.items()})
    return spaces.Box(-np.inf, np.inf, item.shape[1:], np.float64)


def _storage(folder: Path) -> MinariStorage:
    """Open the storage without running the dataset's code.

    If the metadata lacks a space, Minari would make the env. The spaces are read from the arrays
    instead.
    """
    metadata = MinariStorage.read_raw_metadata(folder)
    if {"observation_space", "action_space"} <= metadata.keys():
        return MinariStorage.read(folder)
    found = []
    with h5py.File(folder / "main_data.hdf5", "r") as file:
        for kind in ("observation", "action"):
            first = file[f"episode_0/{kind}s"]
            if f"{kind}_space" in metadata:
                found.append(deserialize_space(metadata[f"{kind}_space"]))
            elif kind == "action" and first.ndim == 1 and first.dtype.kind in "iu":
                found.append(
                    spaces.Discrete(1 + max(e["actions"][()].max() for e in file.values()))
                )
            else:
                found.append(_stored_space(first))
    return get_minari_storage("hdf5")(folder, found[0], found[1])


def open_folder(folder: Path) -> minari.MinariDataset:
    try:
        return minari.MinariDataset(
            _storage(folder / "data" if (folder / "data").is_dir() else folder)
        )
    except _UNREADABLE as error:
        raise LeaseError(
            f"{folder} is not a Minari dataset that can be read ({error}). Pass the folder that "
            "holds data/metadata.json; if this is it, copy or download it again."
        ) from error


def _simulator(metadata: Mapping[str, Any]) -> dict[str, str | float]:
    """Return the dataset's simulator spec and reference scores. A learned env does not count.

    The spec stays text, so nothing that it names is imported.
    """
    found: dict[str, str | float] = {}
    for key in ("env_spec", "eval_env_spec"):
        entry_point = json.loads(metadata.get(key) or "{}").get("entry_point")
        if entry_point and not re.match(r"lease_envs\b.*:Model", entry_point):
            found["eval_env_spec"] = metadata[key]
    for key in ("ref_min_score", "ref_max_score"):
        if isinstance(metadata.get(key), int | float) and math.isfinite(metadata[key]):
            found[key] = float(metadata[key])
    return found


def _observed(observations: Any) -> dict[str, Any]:
    """Return the parts of a space, or of its values, by key."""
    return leaves(
        observations if isinstance(observations, Mapping) else {"observations": observations}
    )


def _columns(dataset: minari.MinariDataset, known: Channels | None) -> dict[str, Column]:
    columns = {}
    for key, space in _observed(dataset.observation_space).items():
        if not isinstance(space, spaces.Box):
            raise LeaseError(
                f"The observations hold {space}, but only a Box or a Dict of them is supported. "
                "Encode them as numbers in a Box."
            )
        columns[key] = Column(space.shape, space.low.dtype)
    if (whole := columns.get("observations")) and not whole.is_image:
        names = Memory(known).names if known else numbered("observation", math.prod(whole.shape))
        columns["observations"] = Column(whole.shape, whole.dtype, tuple(names))
    space = dataset.action_space
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return columns | {_ACTIONS: Column((), np.dtype(np.int64), ("action",))}
    if not isinstance(space, spaces.Box) or len(space.shape) > 1:
        raise LeaseError(
            f"The actions are {space}, but only a Box of one dimension and a Discrete that starts "
            "at 0 are supported. Encode them as one of these."
        )
    names = known.action_names if known else numbered("action", space.low.size)
    return columns | {_ACTIONS: Column(space.shape, space.low.dtype, tuple(names))}


def _success(infos: Mapping[str, Any], steps: int) -> np.ndarray:
    """Return the success flags [steps] from the infos, with NaN where they do not say."""
    for key in ("success", "is_success"):
        if np.size(infos.get(key, ())) in (steps, steps + 1):
            return np.ravel(infos[key])[-steps:].astype(float)
    return np.full(steps, np.nan)


def _episode_values(episode: Any) -> dict[str, Any]:
    steps = len(episode.actions)
    observed = _observed(episode.observations)
    if odd := {len(values) for values in observed.values()} - {steps + 1}:
        raise ValueError(
            f"its {steps} actions need {steps + 1} observations, but it has {min(odd)}"
        )
    own = {role: getattr(episode, role) for role in ("rewards", "terminations", "truncations")}
    if steps == 0 or any(len(column) != steps for column in own.values()):
        raise ValueError("it is empty, or its rewards or flags have mismatched lengths")
    return {
        **{key: values[:-1] for key, values in observed.items()},
        **{f"next {key}": values[1:] for key, values in observed.items()},
        **{f"step {role}": values for role, values in own.items()},
        "step success": _success(episode.infos or {}, steps),
        "step episode": np.full(steps, episode.id),
        _ACTIONS: episode.actions,
    }


def _read(
    dataset: minari.MinariDataset,
    columns: Mapping[str, Column],
    lengths: list[int],
    keys: Collection[str],
) -> dict[str, np.ndarray]:
    total = int(dataset.total_steps)
    start = 0
    arrays: dict[str, np.ndarray] = {}
    try:
        for episode in dataset.iterate_episodes():
            values = _episode_values(episode)
            steps = len(episode.actions)
            for key in keys:
                column = columns.get(key.removeprefix("next "))
                part = np.asarray(values[key])
                width = math.prod(column.shape) if column else 1
                if key not in arrays:
                    # Observations keep their type until their precision has been checked.
                    narrow = key.startswith("next ") or key == "step rewards"
                    kind = np.result_type(part, column.dtype if column else part)
                    arrays[key] = np.empty((total, width), np.float32 if narrow else kind)
                if part.size != (target := arrays[key][start : start + steps]).size:
                    raise ValueError("its arrays do not match the dataset's spaces or step count")
                with np.errstate(over="ignore"):
                    target[:] = part.reshape(steps, width)
            start += steps
            lengths.append(steps)
        if start != total:
            raise ValueError(f"the episodes end after {start} of the {total} declared steps")
    except _UNREADABLE as error:
        raise LeaseError(
            f"Cannot read episode {len(lengths)} of {dataset.id}: {error}. Repair or remove the "
            "episode, or copy the dataset again if its file is truncated."
        ) from error
    if not np.nan_to_num(arrays["step rewards"]).any():
        arrays["step rewards"][:] = np.nan  # Minari requires rewards, so zeros stand for none.
    return arrays


def _frames(dataset: minari.MinariDataset, key: str, episode: int, rows: np.ndarray) -> np.ndarray:
    return array_frames(_observed(dataset[episode].observations)[key], rows)


def content_hash(folder: Path) -> str:
    with (folder / "main_data.hdf5").open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_damaged(folder: Path, metadata: Mapping[str, Any]) -> bool:
    """Return whether a build's export differs from what was written, though no step was added to
    it."""
    written = metadata.get(PROVENANCE_KEY, {}).get("content")
    if not written or written["steps"] != metadata.get("total_steps"):
        return False
    try:
        return content_hash(folder) != written["hash"]
    except OSError:
        return True


def _description(dataset: minari.MinariDataset) -> dict[str, Any]:
    """Return what a build's export says of its logs. It is empty for any other dataset."""
    return dataset.storage.metadata.get(PROVENANCE_KEY, {}).get("description", {})


def is_export(dataset: minari.MinariDataset) -> bool:
    """Return whether a build wrote this dataset."""
    return bool(_description(dataset))


def described_channels(description: Mapping[str, Any]) -> Channels:
    """Read the channels from a dataset's description, converting format 1, which had only names."""
    if "channels" in description:
        return Channels.from_record(description["channels"])
    return replace(
        Channels.named(description["observation_names"], description["action_names"]),
        keys={key: tuple(shape) for key, shape in description["observation_keys"].items()},
        discrete=description["discrete"],
    )


def _exported_channels(dataset: minari.MinariDataset) -> Channels | None:
    description = _description(dataset)
    return described_channels(description) if description else None


def as_exported(data: Transitions, dataset: minari.MinariDataset) -> Transitions:
    """Restore a build's own channels on its export, and remove the history that the export
    added."""
    channels = _exported_channels(dataset)
    if channels is None or data.observation_names != Memory(channels).names:
        return data
    if channels.discrete:
        actions = one_hot(data.actions[:, 0], len(channels.actions))
        limits = np.zeros(actions.shape[1]), np.ones(actions.shape[1])
    elif data.action_names == channels.action_names:
        actions = data.actions
        limits = data.action_low, data.action_high
    else:
        return data
    return replace(
        data, actions=actions, channels=channels.with_action_limits(*limits)
    ).without_past()


def read_dataset(dataset: minari.MinariDataset) -> Log:
    metadata = dataset.storage.metadata
    if is_damaged(dataset.storage.data_path, metadata):
        raise LeaseError(
            f"The file of {dataset.id} is truncated or damaged. Copy it again, or write it again "
            "with `lease export NAME`."
        )
    columns = _columns(dataset, _exported_channels(dataset))
    lengths: list[int] = []
    cameras = [key for key, column in columns.items() if column.is_image]
    observed = [key for key in columns if key != _ACTIONS and key not in cameras] or cameras
    space = dataset.action_space
    limits: tuple[Any, Any] = (0, spaces.flatdim(space) - 1)
    if isinstance(space, spaces.Box):
        limits = (space.low, space.high)
    parts = ("rewards", "terminations", "truncations", "episode", "success")
    return Log(
        format="Minari",
        steps=int(dataset.total_steps),
        columns=columns,
        read=partial(_read, dataset, columns, lengths),
        observations=tuple(observed),
        actions=(_ACTIONS,),
        successors={key: f"next {key}" for key in observed},
        parts={part: f"step {part}" for part in parts},
        videos={key: by_part(lengths, partial(_frames, dataset, key)) for key in cameras},
        keyed=isinstance(dataset.observation_space, spaces.Dict),
        skips_gaps=False,
        exact_successors=True,
        discrete=columns[_ACTIONS].dtype.kind != "f",
        limits=limits,
        rate=_description(dataset).get("rate"),
        simulator=_simulator(metadata),
    )
