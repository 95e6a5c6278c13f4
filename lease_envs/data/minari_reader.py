"""Minari datasets, by id or by folder."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium import spaces
from minari.dataset.minari_dataset import DATASET_ID_RE
from minari.storage import get_dataset_path

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import (
    Transitions,
    action_bounds,
    check_size,
    discrete_actions,
    flatten,
    observation_size,
)

_UNREADABLE = (OSError, ValueError, KeyError, AssertionError, ImportError)


def is_minari_id(text: str) -> bool:
    match = DATASET_ID_RE.fullmatch(text)
    return match is not None and match["version"] is not None


def open_id(dataset_id: str) -> minari.MinariDataset:
    """Open a dataset in Minari's store, fetching it through Minari if it is not there."""
    if not is_minari_id(dataset_id):
        raise LeaseError(
            f"{dataset_id!r} is not a Minari id. An id ends in a version, as in D4RL/door/human-v2."
        )
    folder = get_dataset_path(dataset_id)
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


def open_folder(folder: Path) -> minari.MinariDataset:
    try:
        return minari.MinariDataset(folder / "data" if (folder / "data").is_dir() else folder)
    except _UNREADABLE as error:
        raise LeaseError(
            f"{folder} is not a Minari dataset that can be read ({error}). Pass the folder that "
            "holds data/metadata.json; if this is it, copy or download it again."
        ) from error


def _width(space: spaces.Space) -> int:
    if isinstance(space, spaces.Dict):
        return sum(_width(part) for part in space.values())
    if not isinstance(space, spaces.Box):
        raise LeaseError(
            f"The observations hold {space}, but only a Box or a Dict of them is supported. "
            "Encode them as numbers in a Box."
        )
    return observation_size(space.shape, space.dtype)


def _lengths(values: Any) -> set[int]:
    if isinstance(values, Mapping):
        return set().union(*map(_lengths, values.values()))
    return {len(values)}


def read_dataset(dataset: minari.MinariDataset) -> Transitions:
    space = dataset.action_space
    if not isinstance(space, spaces.Box) or space.low.dtype.kind != "f" or len(space.shape) > 1:
        raise discrete_actions(space)
    total, width = int(dataset.total_steps), _width(dataset.observation_space)
    check_size(total, width, space.low.size)
    observations, successors = (np.empty((total, width), np.float32) for _ in range(2))
    actions, rewards = np.empty((total, space.low.size), np.float32), np.empty(total, np.float32)
    terminations, truncations = np.zeros(total, bool), np.zeros(total, bool)
    start = done = 0
    try:
        for episode in dataset.iterate_episodes():
            steps = len(episode.actions)
            if _lengths(episode.observations) != {steps + 1}:
                raise ValueError(
                    f"its {steps} actions need {steps + 1} observations, but it has "
                    f"{min(_lengths(episode.observations) - {steps + 1})}"
                )
            columns = (episode.rewards, episode.terminations, episode.truncations)
            if steps == 0 or any(len(column) != steps for column in columns):
                raise ValueError("it is empty, or its rewards or flags have mismatched lengths")
            rows, last = slice(start, start + steps), start + steps - 1
            with np.errstate(over="ignore"):
                flat = flatten(episode.observations, (steps + 1,))
                if flat.shape[1] != width or np.size(episode.actions) != actions[rows].size:
                    raise ValueError("its arrays do not match the dataset's spaces or step count")
                observations[rows], successors[rows] = flat[:-1], flat[1:]
                actions[rows] = np.reshape(episode.actions, (steps, -1))
                rewards[rows] = np.ravel(episode.rewards)
            terminations[last] = np.ravel(episode.terminations)[-1]
            truncations[last] = np.ravel(episode.truncations)[-1] or not terminations[last]
            start, done = start + steps, done + 1
        if start != total:
            raise ValueError(f"the episodes end after {start} of the {total} declared steps")
    except _UNREADABLE as error:
        raise LeaseError(
            f"Cannot read episode {done} of {dataset.id}: {error}. Repair or remove the episode, "
            "or copy the dataset again if its file is truncated."
        ) from error
    return Transitions(
        observations, actions, successors, terminations, truncations, np.ones(total, bool),
        *action_bounds(actions, space.low.ravel(), space.high.ravel()),
        # Minari requires rewards, so a log without any holds zeros or NaN throughout.
        rewards=rewards if np.nan_to_num(rewards).any() else None,
    )  # fmt: skip
