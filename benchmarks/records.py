"""Result files: figures, with what is needed to trace them."""

import hashlib
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from lease_agents import bc, bptt, cql, iql, pid, ppo, rebrac
from lease_agents.improve import candidates
from lease_envs import PRESETS, locked, write_atomically
from lease_envs.settings import ROBOT_SIZES, SMALL_PLANT_SIZES, WIDTHS

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
SHARED = ROOT.parent / "shared" / "data"
SEEDS = (31, 32, 33)
"""The seeds of published figures. Settings are chosen on seeds of 100 and above."""


Row = tuple[str, ...]
"""A row of a table in the docs."""


def markdown(table: Iterable[Row]) -> str:
    header, *rows = table
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def read_entries(name: str) -> dict[str, dict[str, Any]]:
    return json.loads((RESULTS / f"{name}.json").read_bytes())["entries"]


def digest(*settings: object) -> str:
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:8]


def command() -> str:
    spec = sys.modules["__main__"].__spec__
    module = spec.name.removesuffix(".__main__") if spec else "?"
    return shlex.join(["python", "-m", module, *sys.argv[1:]])


def context() -> dict[str, Any]:
    """The code that is running, and what it runs on."""
    commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return {
        "commit": commit.stdout.strip(),
        "defaults": digest(
            PRESETS,
            ROBOT_SIZES,
            SMALL_PLANT_SIZES,
            WIDTHS,
            *(agent.PRESETS for agent in (iql, cql, ppo, rebrac, bptt, bc, pid)),
            candidates.WITH_ENDS,
            candidates.WITHOUT_ENDS,
        ),
        "hardware": {
            "processor": names[0] if names else platform.processor(),
            "bfloat16": torch.cpu._is_avx512_bf16_supported(),
            "cores": os.cpu_count(),
            "threads": torch.get_num_threads(),
            "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        },
        "versions": {
            "python": platform.python_version(),
            **{name: version(name) for name in ("torch", "numpy", "gymnasium", "mujoco")},
        },
    }


class Results:
    """A JSON file of named entries. Each is saved as it arrives, so a rerun can skip it, and under
    a lock, so that parts of one benchmark can run side by side."""

    def __init__(self, name: str, folder: Path = RESULTS) -> None:
        self.path = folder / f"{name}.json"
        self._context = {"command": command(), **context()}

    def _read(self) -> tuple[list[dict[str, Any]], dict[str, dict[str, Any]]]:
        stored = json.loads(self.path.read_bytes()) if self.path.exists() else {}
        return stored.get("contexts", []), stored.get("entries", {})

    def __contains__(self, key: str) -> bool:
        """Whether `key` was measured under the present default settings."""
        contexts, entries = self._read()
        made = contexts[entries[key]["context"]] if key in entries else {}
        return made.get("defaults") == self._context["defaults"]

    def entry(self, key: str) -> dict[str, Any] | None:
        """Return what is stored under `key`, whatever the library's defaults were then."""
        return self._read()[1].get(key)

    def add(self, key: str, **figures: Any) -> None:
        exact = json.dumps(figures, default=float)
        figures = json.loads(exact, parse_float=lambda text: float(f"{float(text):.5g}"))
        with locked(self.path):
            contexts, entries = self._read()
            contexts += [self._context] * (self._context not in contexts)
            entries[key] = figures | {"context": contexts.index(self._context)}
            rows = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())
            text = f'{{"contexts": {json.dumps(contexts, indent=1)},\n"entries": {{\n{rows}\n}}}}\n'
            write_atomically(self.path, text.encode())
        print(key, figures, flush=True)
