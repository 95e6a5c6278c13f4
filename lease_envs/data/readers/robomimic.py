"""Reading HDF5 files with a group for each demonstration.

robomimic, robosuite, LIBERO, Isaac Lab and ManiSkill write them.
"""

import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.data.channels import numbered
from lease_envs.data.readers.arrays import hdf5_frames, hdf5_headers
from lease_envs.data.readers.log import Column, Log, natural_order
from lease_envs.data.readers.video import by_part

_AFTER = "\0after "
_DEMO = re.compile(r"data/demo_\d+|traj_\d+")

Moment = Literal["before", "after", "both"]
"""An array with `both` has one row more than the actions: the last observation."""


def _demos(file: h5py.File) -> list[str]:
    """List the paths of the demonstrations' groups."""
    group = file.get("data")
    paths = [f"data/{name}" for name in group] if isinstance(group, h5py.Group) else [*file]
    return sorted(filter(_DEMO.fullmatch, paths), key=natural_order)


def _writer(demo: str, notes: Any, headers: Collection[str]) -> str:
    if demo.startswith("traj_"):
        return "ManiSkill"
    if "bddl_file_name" in notes and "macros_image_convention" in notes:
        return "LIBERO"
    if any(key.startswith("initial_state/") for key in headers):
        return "Isaac Lab"
    return "robomimic" if any(key.partition("/")[0] == "obs" for key in headers) else "robosuite"


def _moment(writer: str, key: str) -> Moment:
    """Tell when a writer records the array at `key`, relative to the action of the same row."""
    group = key.partition("/")[0]
    if writer == "ManiSkill" and group in ("obs", "env_states"):
        return "both"
    if writer == "LIBERO" and group in ("obs", "robot_states"):
        return "after"
    return "after" if writer == "Isaac Lab" and group == "states" else "before"


def is_robomimic(path: Path) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path, "r") as file:
        return bool(_demos(file))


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
    writer: str
    upside_down: bool

    @property
    def late(self) -> int:
        """The number of first rows that are no step. LIBERO lacks the observation before them."""
        return int(self.writer == "LIBERO")

    def read(self, keys: Collection[str]) -> dict[str, np.ndarray]:
        with h5py.File(self.path, "r") as file:
            demos = zip(self.names, self.lengths, strict=True)
            found = [self._demo(file[name], keys, length) for name, length in demos]
        return {key: np.concatenate([demo[key] for demo in found]) for key in keys}

    def _demo(self, group: h5py.Group, keys: Collection[str], length: int) -> dict[str, np.ndarray]:
        steps = np.arange(self.late, length)
        found = {
            "demo number": np.full(len(steps), int(group.name.rpartition("_")[2])),
            "demo step": steps,
            "demo success": np.full(len(steps), float(group.attrs.get("success", np.nan))),
        }
        if self.writer == "ManiSkill" and length:  # Its flags stay true while the robot carries on.
            last = {key: group[key][-1] for key in ("success", "terminated") if key in group}
            found["demo success"][:] = last.get("success", np.nan)
            found["demo end"] = (steps == length - 1) & last.get("terminated", False)
        for key in set(keys) - found.keys():
            name = key.removeprefix(_AFTER)
            stored = self.stored[name]
            moment = _moment(self.writer, stored)
            shape = (length + (moment == "both"), *self.shapes[name])
            if (array := group.get(stored)) is None or array.shape != shape:
                raise LeaseError(
                    f"{group.name.rpartition('/')[2]} of {self.path} has no {stored} of shape "
                    f"{shape}. Repair or remove it, or leave {name!r} out."
                )
            values = array[()]
            if moment == "after":  # Only Isaac Lab keeps the state before the first step.
                first = group.get(stored.replace("states/", "initial_state/", 1))
                has_first = stored.startswith("states/") and first is not None
                first = first[:1] if has_first else np.full((1, *shape[1:]), np.nan, np.float32)
                values = np.concatenate([first, values])
            found[key] = values[self.late + (name != key) :][: len(steps)]
            if key == "states":
                found[key] = found[key][:, 1:]
        return found

    def frames(self, key: str, demo: int, rows: np.ndarray) -> np.ndarray:
        pictures = hdf5_frames(self.path, f"{self.names[demo]}/{self.stored[key]}", rows)
        return pictures[:, ::-1] if self.upside_down else pictures


def read_robomimic(path: Path) -> Log:
    with h5py.File(path, "r") as file:
        names = _demos(file)
        notes = dict(file[names[0]].parent.attrs)
        every = [hdf5_headers(file[name]) for name in names]
    for name, own in zip(names, every, strict=True):
        if "actions" not in own:
            raise LeaseError(
                f"{name.rpartition('/')[2]} of {path} has no actions. Repair or remove it."
            )
    headers = {key: header for own in every[::-1] for key, header in own.items()}
    writer = _writer(names[0], notes, headers)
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
        writer=writer,
        upside_down=notes.get("macros_image_convention") == "opengl",
    )
    if "states" in columns:  # MuJoCo's flattened state begins with the simulation's clock.
        size = math.prod(columns["states"].shape)
        titles = numbered("states", min(size, 10_000))[1:]
        columns["states"] = Column((size - 1,), columns["states"].dtype, titles)
    seen = [name for name, key in stored.items() if key.partition("/")[0] == "obs"]
    observed = [name for name in seen if not columns[name].is_image]
    observed = observed or [name for name in stored if name.startswith("env_states/")]
    successors = {
        name: f"next_{stored[name]}" for name in observed if f"next_{stored[name]}" in stored
    }
    later = (name for name, key in stored.items() if _moment(writer, key) != "before")
    successors |= {name: _AFTER + name for name in later}
    lengths = [max(length - demos.late, 0) for length in demos.lengths]
    # `dones` is true at every step of success while the robot carries on, so it ends nothing.
    parts = {"episode": "demo number", "step": "demo step", "success": "demo success"}
    parts |= {"terminations": "demo end"} if writer == "ManiSkill" else {}
    return Log(
        format=writer,
        steps=sum(lengths),
        columns={
            name: column for name, column in columns.items() if not name.startswith("next_obs/")
        },
        read=demos.read,
        observations=tuple(observed) or (("states",) if "states" in columns else ()),
        actions=("actions",),
        successors=successors,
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
