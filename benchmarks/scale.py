"""Time and peak memory to load, build and export ever more steps. Linux only.

    python -m benchmarks.scale

The data is halfcheetah's bundled episodes, repeated, in an HDF5 file. Training is cut short, since
its cost is set by its step count and not by the size of the data.
"""

import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import tyro

import lease_envs
from benchmarks.records import RESULTS, Results
from lease_envs import load_task_data
from lease_envs.feedback.pools import Pool
from lease_envs.rewards.active_queries import ActiveSampler


def peak_gb() -> float:
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(peak) * 1024 / 1e9


def alone(work: Callable[..., dict[str, float]], *arguments: object) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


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
    steps: tuple[int, ...] = (200_000, 2_000_000, 20_000_000),
    output: Path = RESULTS,
) -> None:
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
