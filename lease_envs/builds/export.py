"""Exporting a build's learned rewards: as a Minari dataset, or as a table."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.namespace import NAMESPACE_METADATA_FILENAME
from minari.storage import get_dataset_path

from lease_envs.base.arrays import chunks
from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.files import (
    draft_folder,
    locked,
    remove_folder,
    require_room,
    write_atomically,
)
from lease_envs.base.tables import write_table
from lease_envs.builds.build import Build, find_build
from lease_envs.builds.manifest import Content, Provenance
from lease_envs.builds.names import dataset_id, model_spec
from lease_envs.data.readers.minari import PROVENANCE_KEY, content_hash, is_damaged
from lease_envs.policies.episode_weighting import episode_weights
from lease_envs.tasks.simulation import simulator_spec

DATASET_FORMAT = 2


def _folder(name: str) -> Path:
    return get_dataset_path(dataset_id(name))


def _metadata(name: str) -> dict[str, Any]:
    try:
        metadata = MinariStorage.read_raw_metadata(_folder(name) / "data")
    except (OSError, ValueError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


def upgraded_provenance(stored: Any) -> Provenance:
    """Convert what a dataset of format 1 says of its origin, with the help of its build."""
    if "doubt" in stored:
        return stored
    build = find_build(stored["build"])
    if build is None or build.fingerprint != stored["fingerprint"]:
        return stored | {"doubt": ""}
    return stored | {"doubt": build.reward_doubt}


def is_exported(build: Build) -> bool:
    """Return whether the dataset under the build's name came from this very build, and opens."""
    made = _metadata(build.name).get(PROVENANCE_KEY, {})
    try:
        h5py.File(_folder(build.name) / "data" / "main_data.hdf5", "r").close()
    except OSError:
        return False
    descriptions = build.manifest["description"], build.stored_manifest.get("description")
    return made.get("fingerprint") == build.fingerprint and made.get("description") in descriptions


def dataset_exists(name: str) -> bool:
    return _folder(name).exists()


def _is_foreign(name: str) -> bool:
    metadata = _metadata(name)
    return bool(metadata) and PROVENANCE_KEY not in metadata


def check_id_is_free(name: str) -> None:
    if _is_foreign(name):
        raise LeaseError(
            f"The Minari dataset {dataset_id(name)} exists and did not come from a build. Choose "
            f"another name, or delete it with `minari delete {dataset_id(name)}`."
        )


def _episodes(build: Build) -> Iterator[EpisodeBuffer]:
    data = build.states
    rewards = build.world.logged_rewards(data)
    complete = data.complete
    actions = data.actions.argmax(axis=1) if data.discrete else data.actions
    for start, end in zip(data.episode_starts, data.episode_ends, strict=True):
        end -= not complete[end - 1]
        if end > start:
            terminations = data.terminations[start:end]
            truncations = np.zeros(end - start, bool)
            truncations[-1] = not terminations[-1]
            columns: dict[str, Any] = {
                "observations": np.vstack(
                    [data.observations[start:end], data.next_observations[end - 1]]
                ),
                "actions": actions[start:end],
                "rewards": rewards[start:end],
                "terminations": terminations,
                "truncations": truncations,
            }
            yield EpisodeBuffer(**columns)


def _size(build: Build) -> int:
    """Return an upper estimate of the dataset's size in bytes."""
    data = build.states
    return len(data) * (6 * len(data.input_names) + 16) + 16_000 * (len(data.episode_lengths) + 1)


def _describe(build: Build, content: Content) -> dict[str, Any]:
    manifest = build.manifest
    provenance = Provenance(
        format=DATASET_FORMAT,
        build=build.name,
        fingerprint=build.fingerprint,
        transform=manifest["transforms"]["selected"],
        task=manifest["task"],
        source=manifest["source"],
        data=manifest["data"],
        labels=manifest["labels"],
        settings=manifest["settings"],
        description=manifest["description"],
        content=content,
        doubt=build.reward_doubt,
    )
    metadata = {
        "dataset_id": dataset_id(build.name),
        "minari_version": minari.__version__,
        "algorithm_name": "LEASE",
        "description": f"Source: {manifest['source']}. Rewards learned from preferences.",
        PROVENANCE_KEY: provenance,
    }
    metadata |= manifest["description"]["simulator"]
    if build.task is not None:
        robot = build.task.robot
        metadata["eval_env_spec"] = simulator_spec(robot).to_json()
        metadata |= {"ref_min_score": robot.random_return, "ref_max_score": robot.expert_return}
    return metadata


def export_dataset(build: Build, again: bool = False) -> Path:
    """Write the dataset atomically. An intact one is left alone, unless `again` is set."""
    folder = _folder(build.name)
    with locked(folder):
        if (
            not again
            and is_exported(build)
            and not is_damaged(folder / "data", _metadata(build.name))
        ):
            return folder
        check_id_is_free(build.name)
        namespace = folder.with_name(NAMESPACE_METADATA_FILENAME)
        if not namespace.exists():
            description = {"description": "Datasets relabelled by lease-rl"}
            write_atomically(namespace, json.dumps(description).encode())
        spec = model_spec(build.name, build.max_episode_steps, fingerprint=build.fingerprint)
        with draft_folder(folder) as draft:
            require_room(draft, _size(build))  # HDF5 can crash the process when a write fails.
            storage = MinariStorage.new(draft / "data", *build.spaces, spec, "hdf5")
            storage.update_episodes(_episodes(build))
            content = Content(steps=int(storage.total_steps), hash=content_hash(draft / "data"))
            storage.update_metadata(_describe(build, content))
    return folder


def remove_dataset(name: str) -> None:
    if dataset_exists(name) and not _is_foreign(name):
        with locked(_folder(name)):
            remove_folder(_folder(name))


def reward_columns(build: Build) -> dict[str, np.ndarray]:
    data = build.states
    rewards = build.world.logged_rewards(data)

    uncertainties = [
        build.reward.uncertainty(data.inputs(rows)) for rows in chunks(len(data), 1024)
    ]
    weights = episode_weights(rewards, data, transform=build.settings.reward.reward_transform)

    return {
        **data.source_columns(np.arange(len(data))),
        "reward": rewards,
        "uncertainty": np.concatenate(uncertainties).astype(np.float32),
        "episode_weight": np.repeat(weights, data.episode_lengths),
    }


def _is_ours(path: Path) -> bool:
    """Return whether a file is an earlier table of rewards. CSV names its columns first, and
    Parquet last."""
    with path.open("rb") as file:
        start = file.read(1000)
        file.seek(max(path.stat().st_size - 10_000, 0))
        return not start or b"episode_weight" in start + file.read()


def export_rewards(build: Build, path: Path) -> int:
    """Write Parquet or CSV, according to the file's suffix, and return the number of rows."""
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise LeaseError(f"Cannot tell the format of {path}. End its name in .parquet or .csv.")
    location = build.manifest.get("location")
    target = path.resolve()
    inputs = [*(location["paths"] if location else ()), *build.manifest.get("label_files", ())]
    if any(
        target == Path(own) or (Path(own) in target.parents and target.exists()) for own in inputs
    ):
        raise LeaseError(f"{path} is among the build's logs or labels. Choose another name.")
    if path.is_file() and not _is_ours(path):
        raise LeaseError(f"{path} exists and is not a table of rewards. Choose another name.")
    if build.reward_doubt:
        warn(build.reward_doubt)
    write_table(path, reward_columns(build))
    return len(build.data)
