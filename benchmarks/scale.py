"""Time and peak memory to load, build and export ever more steps. Linux only.

    python -m benchmarks.scale

The data is halfcheetah's bundled episodes, repeated, in an HDF5 file. Training is cut short, since
its cost is set by its step count and not by the size of the data.

A second result file, `reading`, holds the time and memory to read a humanoid's logs (26 joints and
26 actions, random) as LeRobot and as Parquet, beside pyarrow reading the same files.
"""

import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tyro
from pyarrow import csv

import lease_envs
from benchmarks.records import RESULTS, Results
from lease_envs import load_task_data
from lease_envs.feedback.pools import Pool
from lease_envs.learning.rewards.active import ActiveSampler

JOINTS = 26
EPISODE_STEPS = 500
LAYOUTS = ("lerobot-v2.1", "lerobot-v3.0", "parquet", "csv")


def peak_gb() -> float:
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(peak) * 1024 / 1e9


def alone(work: Callable[..., dict[str, float]], *arguments: object) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def write_logs(folder: Path, layout: str, steps: int) -> None:
    """LeRobot holds lists, in a file an episode (v2.1) or of about 100 MB (v3.0). The Parquet
    table has a column for each channel. The CSV file is a historian's, with dates and ten tags."""
    rng = np.random.default_rng(0)
    rows = np.arange(steps)
    values = {
        key: rng.random((steps, JOINTS), np.float32) for key in ("observation.state", "action")
    }
    columns: dict[str, Any] = {
        "episode_index": rows // EPISODE_STEPS,
        "frame_index": rows % EPISODE_STEPS,
    }
    (folder / "data").mkdir()
    if layout == "csv":
        tags = {
            f"{key}.{i}": array[:, i].round(3) for key, array in values.items() for i in range(5)
        }
        stamps = np.datetime64("2026-01-01T00:00:00") + rows
        csv.write_csv(pa.table({"Timestamp": stamps, **tags}), folder / "data/logs.csv")
        return
    if layout == "parquet":
        columns |= {
            f"{key}.{i}": array[:, i] for key, array in values.items() for i in range(JOINTS)
        }
        pq.write_table(pa.table(columns), folder / "data/logs.parquet")
        return
    features = {key: {"dtype": "int64", "shape": [1]} for key in columns}
    for key, array in values.items():
        columns[key] = pa.FixedSizeListArray.from_arrays(array.ravel(), JOINTS)
        features[key] = {"dtype": "float32", "shape": [JOINTS]}
    table = pa.table(columns)
    size = EPISODE_STEPS * (1 if layout == "lerobot-v2.1" else 1000)
    for start in range(0, steps, size):
        pq.write_table(table[start : start + size], folder / f"data/{start // size:06d}.parquet")
    info = {"codebase_version": layout[-4:], "fps": 30, "data_path": "data/{index:06d}.parquet"}
    (folder / "meta").mkdir()
    (folder / "meta/info.json").write_text(json.dumps(info | {"features": features}))


def measure_reading(folder: Path, layout: str, reader: str) -> dict[str, float]:
    """The best of three readings, and the memory that they add to the imports'."""
    load_dataset = lease_envs.load_dataset

    def read() -> object:
        if reader == "pyarrow":
            is_text = layout == "csv"
            return (
                csv.read_csv(folder / "data/logs.csv")
                if is_text
                else pq.read_table(folder / "data")
            )
        if layout in ("parquet", "csv"):
            return load_dataset(folder / "data", observations="observation*", actions="action*")
        return load_dataset(folder)

    before = peak_gb()
    walls = []
    cpus = []
    for _ in range(3):
        wall = time.perf_counter()
        cpu = time.process_time()
        read()
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
    return {"seconds": min(walls), "cpu_seconds": min(cpus), "added_gb": peak_gb() - before}


def reading(steps: tuple[int, ...], output: Path) -> None:
    results = Results("reading", output)
    for layout in LAYOUTS:
        for count in steps:
            with tempfile.TemporaryDirectory() as folder:
                write_logs(Path(folder), layout, count)
                readers = ("lease", "pyarrow")
                found = {r: alone(measure_reading, Path(folder), layout, r) for r in readers}
            results.add(f"{layout} {count}", **found)


def measure(folder: str) -> dict[str, float]:
    """Runs in a process of its own, whose peak memory is therefore that of this work."""
    os.environ.update(LEASE_HOME=folder, MINARI_DATASETS_PATH=f"{folder}/minari")
    start = time.perf_counter()
    built = lease_envs.build("large", f"{folder}/logs.hdf5", dynamics_steps=100, cloning_steps=100)
    seconds = time.perf_counter() - start
    peak = peak_gb()
    rng = np.random.default_rng(0)
    sampler = ActiveSampler(built.data, Pool.of_clips(built.data, 50, rng), rng)
    start = time.perf_counter()
    learned = sampler.learn(built.preferences, rng)
    refitted = time.perf_counter()
    sampler.propose(learned, set(), rng)
    return {
        "seconds": seconds,
        "peak_gb": peak,
        "refit_seconds": refitted - start,
        "choice_seconds": time.perf_counter() - refitted,
    }


def main(
    steps: tuple[int, ...] = (200_000, 2_000_000, 6_000_000, 20_000_000),
    reading_steps: tuple[int, ...] = (100_000, 1_000_000),
    output: Path = RESULTS,
) -> None:
    reading(reading_steps, output)
    results = Results("scale", output)
    data = load_task_data("halfcheetah-medium-expert")
    keys = (
        "observations",
        "actions",
        "next_observations",
        "rewards",
        "terminations",
        "truncations",
    )
    for count in steps:
        with tempfile.TemporaryDirectory() as folder:
            with h5py.File(f"{folder}/logs.hdf5", "w") as file:
                for key in keys:
                    file[key] = np.resize(column := getattr(data, key), (count, *column.shape[1:]))
            results.add(str(count), **alone(measure, folder))


if __name__ == "__main__":
    tyro.cli(main)
