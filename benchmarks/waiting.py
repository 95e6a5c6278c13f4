"""How long a user waits, command by command, with every default. Use an idle machine.

    python -m benchmarks.waiting
    python -m benchmarks.waiting --jobs heaters:judge --commit dfae1c3

A field set goes from its logs to an ONNX file. `demo` is what `make demo` runs after the install.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tyro

import lease_envs
from benchmarks.field import job
from benchmarks.field.table import SETS
from benchmarks.records import RESULTS, ROOT, Results, Row, read_entries

Commands = dict[str, list[str]]
DEMO = "halfcheetah-medium"
DEMO_MINUTES = "1.5"
THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def improving(name: str, seed: int) -> list[str]:
    flags = ["--env-id", f"LEASE-{name}", "--seed", str(seed), "--run-folder", "run"]
    return ["-m", "lease_agents.improve", *flags]


def demo_commands(seed: int) -> Commands:
    return {
        "build": ["-m", "lease_envs", "build", DEMO],
        "improve": [*improving(DEMO, seed), "--minutes", DEMO_MINUTES],
    }


def field_commands(name: str, seed: int, folder: Path) -> Commands:
    """Writes the files that a user would bring."""
    logs = SETS[name].logs()
    job.write_labels(folder / "labels.csv", SETS[name], logs, np.random.default_rng(seed))
    unrewarded: dict[str, Any] = {key: logs[key] for key in logs if key != "rewards"}
    np.savez(folder / "logs.npz", **unrewarded)
    inputs = ["--dataset", "logs.npz", "--labels", "labels.csv", "--seed", str(seed)]
    return {
        "build": ["-m", "lease_envs", "build", "plant", *inputs],
        "judge": ["-c", "import lease_envs; lease_envs.evaluate('plant', {})"],
        "improve": improving("plant", seed),
        "deploy": ["-m", "lease_envs", "deploy", "run", "policy.onnx"],
    }


def checked_out(commit: str, folder: Path) -> Path:
    archive = folder / "source.tar"
    subprocess.run(["git", "archive", "--output", archive, commit], cwd=ROOT, check=True)
    with tarfile.open(archive) as files:
        files.extractall(folder / "source", filter="data")
    return folder / "source"


def seconds_of(commands: Commands, source: Path, folder: Path) -> dict[str, float]:
    environment = {key: value for key, value in os.environ.items() if key not in THREAD_LIMITS}
    environment["PYTHONPATH"] = str(source)
    environment["LEASE_HOME"] = str(folder / "lease")
    environment["MINARI_DATASETS_PATH"] = str(folder / "minari")
    seconds = {}
    for title, words in commands.items():
        started = time.monotonic()
        subprocess.run([sys.executable, *words], cwd=folder, env=environment, check=True)
        seconds[title] = time.monotonic() - started
    return seconds


def measure(name: str, seed: int, commit: str | None, until: str, folder: Path) -> dict[str, Any]:
    commands = demo_commands(seed) if name == "demo" else field_commands(name, seed, folder)
    if until == "judge":
        commands = {title: commands[title] for title in ("build", "judge")}
    else:
        commands.pop("judge", None)  # `improve` trains it.
    source = checked_out(commit, folder) if commit else ROOT
    found: dict[str, Any] = {"seconds": seconds_of(commands, source, folder)}
    if name == "demo":
        result = json.loads((folder / "run/result.json").read_bytes())
        found |= {"score": result["score"], "clone": result["evaluations"][0]["score"]}
    elif "improve" in commands:
        policy = lease_envs.load_policy(folder / "run")
        found["score"] = SETS[name].real_score(policy, job.scoring_seed(seed))
    return found


def waiting() -> Iterator[Row]:
    yield "Job", "Code", "Seconds, by command", "In all", "Real score"
    for key, found in read_entries("waiting").items():
        name, _, commit = key.split("/")
        each = ", ".join(f"{title} {seconds:.0f}" for title, seconds in found["seconds"].items())
        score = f"{found['score']:.1f}" if "score" in found else ""
        score += f" (its clone: {found['clone']:.1f})" if "clone" in found else ""
        yield name, commit, each, f"{sum(found['seconds'].values()):.0f}", score


def main(
    jobs: tuple[str, ...] = ("heaters:judge", "dmsd", "demo"),
    seed: int = 31,
    commit: str | None = None,
    output: Path = RESULTS,
) -> None:
    """A job that ends in `:judge` stops once the judge is trained. `commit` times older code."""
    results = Results("waiting", output)
    for text in jobs:
        name, _, until = text.partition(":")
        with tempfile.TemporaryDirectory() as folder:
            found = measure(name, seed, commit, until, Path(folder))
        results.add(f"{name}/{seed}/{commit or 'today'}", **found)


if __name__ == "__main__":
    tyro.cli(main)
