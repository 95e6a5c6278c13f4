"""One door for every kind of dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from minari import MinariDataset

from lease_envs.base.errors import LeaseError
from lease_envs.data import d4rl_layout, minari_reader
from lease_envs.data.options import ReadOptions
from lease_envs.data.transitions import Transitions, check_finite

DatasetLike: TypeAlias = (
    str | PathLike[str] | Mapping[str, Any] | MinariDataset | Transitions | Sequence["DatasetLike"]
)


def load_dataset(
    dataset: DatasetLike, options: ReadOptions | None = None, **changes: object
) -> Transitions:
    """Read and check logged episodes.

    `dataset` is a Minari id, folder or dataset, an HDF5 or NPZ file with D4RL's keys, or a mapping
    of arrays with those keys. Each field of `ReadOptions` is also a keyword.
    """
    options = (options or ReadOptions()).updated(**changes)
    data = _read(dataset)
    check_finite(data)
    return replace(
        data,
        observation_names=options.observation_names or data.observation_names,
        action_names=options.action_names or data.action_names,
        rate=options.rate or data.rate,
    )


def _read(dataset: DatasetLike) -> Transitions:
    if isinstance(dataset, Transitions):
        return dataset
    if isinstance(dataset, MinariDataset):
        return minari_reader.read_dataset(dataset)
    if isinstance(dataset, Mapping):
        return d4rl_layout.read_mapping(dataset)
    if not isinstance(dataset, str | PathLike):
        raise LeaseError(
            f"A {type(dataset).__name__} is not a dataset. Pass a Minari id, a path, or a dict "
            "of arrays with D4RL's keys."
        )
    path = Path(dataset).expanduser()
    if path.is_file():
        return d4rl_layout.read_file(path)
    if path.is_dir():
        return minari_reader.read_dataset(minari_reader.open_folder(path))
    if isinstance(dataset, str) and minari_reader.is_minari_id(dataset):
        return minari_reader.read_dataset(minari_reader.open_id(dataset))
    raise LeaseError(
        f"There is no file or folder {path}, and it is not a Minari id either (an id ends in a "
        "version, as in D4RL/door/human-v2). Check the spelling."
    )


def load_with_rewards(dataset: DatasetLike) -> tuple[Transitions, np.ndarray]:
    data = load_dataset(dataset)
    if data.rewards is None:
        raise LeaseError(
            "The dataset has no rewards. Run `lease build NAME` on it, then pass lease/NAME-v0."
        )
    return data, data.rewards
