"""How long a user waits, command by command, with every default. Use an idle machine.

    python -m benchmarks.waiting
    python -m benchmarks.waiting --jobs first-use

A field set goes from its logs to an ONNX file. `demo` is what `make demo` runs after the install.
`first-use` makes a task's env on a fresh machine, and then trains CQL and IQL on it.
"""

import json
import os
import subprocess
import sys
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
FIRST_TASK = "hopper-medium-expert"
AGENTS = ("cql", "iql")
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


def first_use_commands(seed: int) -> Commands:
    """The README's first two uses. The env is made first, so the agents find the build."""
    make = f"import gymnasium; gymnasium.make('lease_envs:LEASE-{FIRST_TASK}-v0')"
    flags = ["--env-id", f"LEASE-{FIRST_TASK}", "--seed", str(seed), "--run-folder"]
    agents = {name: ["-m", f"lease_agents.{name}", *flags, name] for name in AGENTS}
    return {"make": ["-c", make], **agents}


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


def seconds_of(commands: Commands, folder: Path) -> dict[str, float]:
    environment = {key: value for key, value in os.environ.items() if key not in THREAD_LIMITS}
    environment["PYTHONPATH"] = str(ROOT)
    environment["LEASE_HOME"] = str(folder / "lease")
    environment["MINARI_DATASETS_PATH"] = str(folder / "minari")
    seconds = {}
    for title, words in commands.items():
        started = time.monotonic()
        subprocess.run([sys.executable, *words], cwd=folder, env=environment, check=True)
        seconds[title] = time.monotonic() - started
    return seconds


def measure(name: str, seed: int, until: str, folder: Path) -> dict[str, Any]:
    fixed = {"demo": demo_commands, "first-use": first_use_commands}
    commands = fixed[name](seed) if name in fixed else field_commands(name, seed, folder)
    if until == "judge":
        commands = {title: commands[title] for title in ("build", "judge")}
    else:
        commands.pop("judge", None)  # `improve` trains it.
    found: dict[str, Any] = {"seconds": seconds_of(commands, folder)}
    if name == "demo":
        result = json.loads((folder / "run/result.json").read_bytes())
        found |= {"score": result["score"], "clone": result["evaluations"][0]["score"]}
    elif name == "first-use":
        results = {run: json.loads((folder / run / "result.json").read_bytes()) for run in AGENTS}
        found["scores"] = {agent: result["score"] for agent, result in results.items()}
    elif "improve" in commands:
        policy = lease_envs.load_policy(folder / "run")
        found["score"] = SETS[name].real_score(policy, job.scoring_seed(seed))
    return found


def waiting() -> Iterator[Row]:
    yield "Job", "Seconds, by command", "In all", "Real score"
    for key, found in read_entries("waiting").items():
        name, *_ = key.split("/")
        each = ", ".join(f"{title} {seconds:.0f}" for title, seconds in found["seconds"].items())
        score = f"{found['score']:.1f}" if "score" in found else ""
        score += f" (its clone: {found['clone']:.1f})" if "clone" in found else ""
        score += ", ".join(f"{agent} {own:.1f}" for agent, own in found.get("scores", {}).items())
        yield name, each, f"{sum(found['seconds'].values()):.0f}", score


def main(
    jobs: tuple[str, ...] = ("first-use", "heaters:judge", "dmsd", "demo"),
    seed: int = 51,
    output: Path = RESULTS,
) -> None:
    """A job that ends in `:judge` stops once the judge is trained."""
    results = Results("waiting", output)
    for text in jobs:
        name, _, until = text.partition(":")
        with tempfile.TemporaryDirectory() as folder:
            found = measure(name, seed, until, Path(folder))
        results.add(f"{name}/{seed}", **found)


if __name__ == "__main__":
    tyro.cli(main)
