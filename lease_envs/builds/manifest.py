"""The schema of manifest.json. It stays a plain dict, which pydantic validates against these
types."""

from collections.abc import Mapping
from typing import Any, NotRequired

import numpy as np
from typing_extensions import TypedDict

from lease_envs.base.files import fingerprint
from lease_envs.base.options import Value
from lease_envs.data.channels import Channels
from lease_envs.dynamics.ensemble import DynamicsRecord
from lease_envs.dynamics.termination import TerminationRecord
from lease_envs.rewards.cross_validation import RewardResults
from lease_envs.rewards.endings import Reason

BUILD_FORMAT = 3
LEARNED = ("dynamics", "termination", "reward_selected", "failure")
"""The files that a build's fingerprint covers, besides its inputs."""

Files = Mapping[str, Mapping[str, np.ndarray]]
"""Arrays by name, for each file's stem."""


class DataRecord(TypedDict):
    origin: str
    fingerprint: str
    steps: int
    episodes: int


class LabelRecord(TypedDict):
    origin: str
    fingerprint: str
    count: int
    ties: int
    held_out: int
    imagined: int
    """The number of answers from blind checks, which `count` leaves out."""


class Description(TypedDict):
    """What is known of the data besides its values. No fingerprint covers its names."""

    channels: dict[str, Any]
    """The result of `Channels.record()`."""
    observation_names: list[str]
    """The names of the env's observation, including its history."""
    action_names: list[str]
    observation_keys: dict[str, list[int]]
    discrete: bool
    rate: float | None
    cameras: list[str]
    format: str
    simulator: dict[str, str | float]


class Location(TypedDict):
    """Where the logs were, and how they were read."""

    paths: list[str]
    options: dict[str, Value | list[str] | list[float]]
    file: str | None
    stamp: list[int]
    """The size and modification time that `file` had."""


class Transform(TypedDict):
    scale: float
    offset: float
    keep_widths: list[float]


class StructureRecord(TypedDict):
    reward_features: list[list[str | int]]
    """The kind and the two columns of each of the reward's inputs."""
    piece_length: int | None
    ending: Reason
    ending_source: str


class Results(RewardResults):
    dynamics: DynamicsRecord
    termination: TerminationRecord


class Origin(TypedDict):
    """What a build was made from. Its dataset and its runs carry this too."""

    task: str | None
    source: str
    data: DataRecord
    labels: LabelRecord
    settings: dict[str, Value]


class Notes(TypedDict, total=False):
    """The entries that can change without changing the build."""

    description: Description
    location: Location
    read: dict[str, Value | list[str] | list[float]]
    """The options with which the logs were read."""
    label_files: list[str]
    checked_runs: list[str]
    """The absolute paths of the runs that have a blind check."""


class Contents(Origin, Notes):
    inputs_fingerprint: str
    overrides: list[str]
    """The settings of Table II that the user gave."""
    max_episode_steps: int
    structure: StructureRecord
    transforms: dict[str, Transform]
    results: Results


class Manifest(Contents):
    format: int
    fingerprint: str
    files: list[str]
    hashes: NotRequired[dict[str, str]]
    """The hash of each file's arrays, and under `manifest` that of the entries which affect the
    env."""
    versions: dict[str, str]


class Content(TypedDict):
    steps: int
    hash: str


class Provenance(Origin):
    """What an exported dataset's metadata holds under `lease`."""

    format: int
    build: str
    fingerprint: str
    transform: Transform
    description: NotRequired[Description]
    content: NotRequired[Content]
    doubt: str


def build_fingerprint(contents: Contents, files: Files) -> str:
    learned = [array for stem in LEARNED for _, array in sorted(files.get(stem, {}).items())]
    return fingerprint(contents["inputs_fingerprint"], *learned)


def manifest_hash(manifest: Manifest) -> str:
    """Hash the entries that decide how the env behaves."""
    description = manifest["description"]
    return fingerprint(
        manifest["task"],
        manifest["transforms"],
        manifest["max_episode_steps"],
        manifest["files"],
        description["discrete"],
        manifest["structure"],
        Channels.from_record(description["channels"]).behaviour(),
    )


def file_hash(arrays: Mapping[str, np.ndarray]) -> str:
    return fingerprint(*(part for item in sorted(arrays.items()) for part in item))
