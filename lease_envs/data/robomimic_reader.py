"""robomimic's and robosuite's HDF5 files, with one group for each demonstration."""

import json
from collections.abc import Collection
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.data.d4rl_layout import hdf5_frames, hdf5_headers
from lease_envs.data.log import Column, Log, natural_order
from lease_envs.data.video import by_part


def _demos(file: h5py.File) -> list[str]:
    group = file.get("data")
    names = list(group) if isinstance(group, h5py.Group) else []
    return sorted((n for n in names if n[:5] == "demo_" and n[5:].isdigit()), key=natural_order)


def is_robomimic(path: Path) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path, "r") as file:
        return bool(_demos(file))


def _frames(path: Path, demos: list[str], key: str, demo: int, rows: np.ndarray) -> np.ndarray:
    return hdf5_frames(path, f"data/{demos[demo]}/{key}", rows)


def read_robomimic(path: Path) -> Log:
    with h5py.File(path, "r") as file:
        demos, notes = _demos(file), file["data"].attrs
        headers = hdf5_headers(file["data"][demos[0]])
        lengths = [len(file["data"][demo]["actions"]) for demo in demos]
        env = json.loads(notes.get("env_args") or notes.get("env_info") or "{}")
    # An observation goes by its own key, as in the dicts that the robot's env returns.
    stored = {key: key for key in headers if not key.startswith("obs/")}
    stored |= {key if key[4:] in stored else key[4:]: key for key in headers if key[:4] == "obs/"}
    every = {name: Column(headers[key][0][1:], headers[key][1]) for name, key in stored.items()}
    seen = [name for name, key in stored.items() if key.startswith("obs/")]
    observed = [name for name in seen if not every[name].is_image]

    def read(keys: Collection[str]) -> dict[str, np.ndarray]:
        found = {"demo number": np.repeat([int(demo[5:]) for demo in demos], lengths)}
        with h5py.File(path, "r") as file:
            groups = [file["data"][demo] for demo in demos]
            for key in set(keys) - found.keys():
                parts = [group.get(stored[key]) for group in groups]
                for demo, part, length in zip(demos, parts, lengths, strict=True):
                    if part is None or part.shape != (length, *every[key].shape):
                        raise LeaseError(
                            f"{demo} of {path} has no {stored[key]} of shape "
                            f"{(length, *every[key].shape)}. Repair or remove it."
                        )
                found[key] = np.concatenate([part[()] for part in parts])
        return found

    rate = env.get("env_kwargs", env).get("control_freq")
    # `dones` is true at every step of success while the robot carries on, so it ends nothing.
    return Log(
        "robomimic" if seen else "robosuite", sum(lengths),
        {name: column for name, column in every.items() if not name.startswith("next_obs/")}, read,
        tuple(observed) or (("states",) if "states" in every else ()), ("actions",),
        {name: f"next_{stored[name]}" for name in observed if f"next_{stored[name]}" in every},
        {"episode": "demo number"} | ({"rewards": "rewards"} if "rewards" in every else {}),
        {
            name: by_part(lengths, partial(_frames, path.resolve(), demos, stored[name]))
            for name in seen if every[name].is_image
        },
        keyed=bool(observed), exact_ends=True, facts={"rate": float(rate)} if rate else {},
    )  # fmt: skip
