"""Reading HDF5 files with a group for each demonstration: robomimic, robosuite, LIBERO, Isaac
Lab."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.data.channels import numbered
from lease_envs.data.readers.arrays import hdf5_frames, hdf5_headers
from lease_envs.data.readers.log import Column, Log, natural_order
from lease_envs.data.readers.video import by_part

_AFTER = "\0after "


def _demos(file: h5py.File) -> list[str]:
    group = file.get("data")
    names = list(group) if isinstance(group, h5py.Group) else []
    return sorted((n for n in names if n[:5] == "demo_" and n[5:].isdigit()), key=natural_order)


def is_robomimic(path: Path) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path, "r") as file:
        return bool(_demos(file))


def _writer(notes: Any, headers: Collection[str]) -> str:
    if "bddl_file_name" in notes and "macros_image_convention" in notes:
        return "LIBERO"
    if any(key.startswith("initial_state/") for key in headers):
        return "Isaac Lab"
    return "robomimic" if any(key.partition("/")[0] == "obs" for key in headers) else "robosuite"


def _rate(notes: Any) -> float | None:
    env = json.loads(notes.get("env_args") or notes.get("env_info") or "{}")
    if simulation := env.get("sim_args"):
        return 1 / (simulation["dt"] * simulation["decimation"])
    return env.get("env_kwargs", env).get("control_freq")


@dataclass(frozen=True)
class _Demos:
    path: Path
    names: list[str]
    lengths: list[int]
    """The lengths of the stored arrays."""
    stored: dict[str, str]
    """Each column's key in a demo's group."""
    shapes: dict[str, tuple[int, ...]]
    """The shape of one stored row of each column."""
    late: int
    """1 where a row's observation was taken after its action, as LIBERO's is. A step then pairs
    a row's action with the observation of the row before."""
    upside_down: bool

    def read(self, keys: Collection[str]) -> dict[str, np.ndarray]:
        with h5py.File(self.path, "r") as file:
            demos = zip(self.names, self.lengths, strict=True)
            found = [self._demo(file["data"][name], keys, length) for name, length in demos]
        return {key: np.concatenate([demo[key] for demo in found]) for key in keys}

    def _demo(self, group: h5py.Group, keys: Collection[str], length: int) -> dict[str, np.ndarray]:
        steps = np.arange(self.late, length)
        found = {
            "demo number": np.full(len(steps), int(group.name.rpartition("_")[2])),
            "demo step": steps,
            "demo success": np.full(len(steps), float(group.attrs.get("success", np.nan))),
        }
        for key in set(keys) - found.keys():
            name = key.removeprefix(_AFTER)
            array = group.get(self.stored[name])
            if array is None or array.shape != (length, *self.shapes[name]):
                raise LeaseError(
                    f"{group.name[6:]} of {self.path} has no {self.stored[name]} of shape "
                    f"{(length, *self.shapes[name])}. Repair or remove it, or leave {name!r} out."
                )
            before = self.stored[name].startswith("obs/") and name == key
            found[key] = array[: length - self.late] if before else array[self.late :]
            if key == "states":
                found[key] = found[key][:, 1:]
        return found

    def frames(self, key: str, demo: int, rows: np.ndarray) -> np.ndarray:
        pictures = hdf5_frames(self.path, f"data/{self.names[demo]}/{self.stored[key]}", rows)
        return pictures[:, ::-1] if self.upside_down else pictures


def read_robomimic(path: Path) -> Log:
    with h5py.File(path, "r") as file:
        names = _demos(file)
        notes = dict(file["data"].attrs)
        every = [hdf5_headers(file["data"][name]) for name in names]
    for name, own in zip(names, every, strict=True):
        if "actions" not in own:
            raise LeaseError(f"{name} of {path} has no actions. Repair or remove it.")
    headers = {key: header for own in every[::-1] for key, header in own.items()}
    writer = _writer(notes, headers)
    # An observation goes by its own key, as in the dicts that the robot's env returns.
    stored = {key: key for key in headers if not key.startswith("obs/")}
    stored |= {key if key[4:] in stored else key[4:]: key for key in headers if key[:4] == "obs/"}
    columns = {name: Column(headers[key][0][1:], headers[key][1]) for name, key in stored.items()}
    demos = _Demos(
        path=path.resolve(),
        names=names,
        lengths=[own["actions"][0][0] for own in every],
        stored=stored,
        shapes={name: column.shape for name, column in columns.items()},
        late=int(writer == "LIBERO"),
        upside_down=notes.get("macros_image_convention") == "opengl",
    )
    if "states" in columns:  # MuJoCo's flattened state begins with the simulation's clock.
        size = math.prod(columns["states"].shape)
        titles = numbered("states", min(size, 10_000))[1:]
        columns["states"] = Column((size - 1,), columns["states"].dtype, titles)
    seen = [name for name, key in stored.items() if key.partition("/")[0] == "obs"]
    observed = [name for name in seen if not columns[name].is_image]
    successors = {
        name: f"next_{stored[name]}" for name in observed if f"next_{stored[name]}" in stored
    }
    lengths = [max(length - demos.late, 0) for length in demos.lengths]
    # `dones` is true at every step of success while the robot carries on, so it ends nothing.
    parts = {"episode": "demo number", "step": "demo step", "success": "demo success"}
    return Log(
        format=writer,
        steps=sum(lengths),
        columns={
            name: column for name, column in columns.items() if not name.startswith("next_obs/")
        },
        read=demos.read,
        observations=tuple(observed) or (("states",) if "states" in columns else ()),
        actions=("actions",),
        successors={name: _AFTER + name for name in observed} if demos.late else successors,
        parts=parts | ({"rewards": "rewards"} if "rewards" in columns else {}),
        videos={
            name: by_part(lengths, partial(demos.frames, name))
            for name in seen
            if columns[name].is_image
        },
        keyed=bool(observed) and observed != ["obs"],
        exact_successors=True,
        rate=_rate(notes),
    )
