"""How a build stores its logs: their values, their description, and the path to their video."""

import json
import warnings
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from lease_envs.base.arrays import Arrays
from lease_envs.base.errors import LeaseError, LeaseWarning
from lease_envs.builds.manifest import Description, Location, Notes
from lease_envs.data.channels import Channels, are_unnamed
from lease_envs.data.loading import load_dataset
from lease_envs.data.memory import Memory
from lease_envs.data.options import ReadOptions
from lease_envs.data.sources import DatasetLike, source_paths
from lease_envs.data.transitions import STORED_FIELDS, Numbering, Transitions

_REMEDY = "Repeat the `lease build` command with their present path to see their pictures."


def describe_data(data: Transitions) -> Description:
    return {
        "channels": data.channels.record(),
        "observation_names": list(Memory(data.channels).names),
        "action_names": list(data.action_names),
        "observation_keys": {key: list(shape) for key, shape in data.channels.keys.items()},
        "discrete": data.discrete,
        "rate": data.rate,
        "cameras": list(data.cameras),
        "format": data.format,
        "simulator": dict(data.simulator),
    }


def says_nothing(data: Transitions) -> bool:
    return are_unnamed(data.input_names) and not (data.rate or data.cameras or data.simulator)


def _stamp(file: Path) -> list[int]:
    return [file.stat().st_size, file.stat().st_mtime_ns]


def locate(dataset: DatasetLike | None, read: ReadOptions, data: Transitions) -> Location | None:
    """Record where the logs are and how they were read. Data in memory gives None."""
    file = data.file.resolve() if data.file and data.file.is_file() else None
    paths = [] if dataset is None else source_paths(dataset)
    if not (paths := paths or ([file] if file else [])):
        return None
    return {
        "paths": [str(path) for path in paths],
        "options": json.loads(json.dumps(read.given())),
        "file": str(file) if file else None,
        "stamp": _stamp(file) if file else [],
    }


def source_problem(location: Location | None) -> str | None:
    if location is None:
        return f"The build does not know where its logs are. {_REMEDY}"
    for path in location["paths"]:
        if not Path(path).exists():
            return f"The logs are no longer at {path}. {_REMEDY}"
    if location["file"] and _stamp(Path(location["file"])) != location["stamp"]:
        return f"The logs at {location['file']} have changed since the build. {_REMEDY}"
    return None


class _Source:
    """The logs, read again when a picture is first asked for."""

    def __init__(self, location: Location | None, observations: np.ndarray) -> None:
        self._location = location
        self._observations = observations

    @cached_property
    def _data(self) -> Transitions | str:
        if self._location is None or not all(map(Path.exists, map(Path, self._location["paths"]))):
            return str(source_problem(self._location))
        paths = self._location["paths"]
        options = ReadOptions().updated(**self._location["options"])
        try:
            with warnings.catch_warnings(action="ignore", category=LeaseWarning):
                data = load_dataset(paths[0] if len(paths) == 1 else paths, options)
        except LeaseError as error:
            return f"The logs can no longer be read. {error}"
        # Episodes that were recorded later leave the build's rows where they were.
        if not np.array_equal(data.observations[: len(self._observations)], self._observations):
            return f"The logs at {paths[0]} have changed since the build. {_REMEDY}"
        return data

    def frames(self, camera: str, rows: np.ndarray) -> np.ndarray:
        if isinstance(self._data, str):
            raise LeaseError(self._data)
        return self._data.frames(camera, rows)


def data_files(data: Transitions) -> dict[str, dict[str, np.ndarray]]:
    files = {"transitions": {field: getattr(data, field) for field in STORED_FIELDS}}
    if data.outcomes is not None:
        files["transitions"]["outcomes"] = data.outcomes
    if data.numbering:  # Episodes may have names, and safetensors holds no text.
        files["numbering"] = {
            key: np.frombuffer(json.dumps(values.tolist()).encode(), np.uint8)
            for key, values in vars(data.numbering).items()
            if values is not None
        }
    return files


def stored_channels(description: Description, arrays: Arrays) -> Channels:
    """Combine the described channels with the action limits in `arrays`."""
    channels = Channels.from_record(description["channels"])
    channels = channels.with_action_limits(arrays["action_low"], arrays["action_high"])
    return replace(channels, memory=channels.memory or 0)


def stored_data(notes: Notes, arrays: Arrays, numbering: Arrays) -> Transitions:
    description = notes["description"]
    location = notes.get("location")
    source = _Source(location, arrays["observations"])
    columns = {key: np.array(json.loads(text.tobytes())) for key, text in numbering.items()}
    file = location["file"] if location and not source_problem(location) else None
    return Transitions(
        observations=arrays["observations"],
        actions=arrays["actions"],
        next_observations=arrays["next_observations"],
        terminations=arrays["terminations"],
        truncations=arrays["truncations"],
        has_next=arrays["has_next"],
        outcomes=arrays.get("outcomes"),
        channels=stored_channels(description, arrays),
        file=Path(file) if file else None,
        rate=description["rate"],
        numbering=Numbering(**columns) if columns else None,
        videos={name: partial(source.frames, name) for name in description["cameras"]},
        format=description["format"],
        simulator=description["simulator"],
    )
