"""From the arguments of `lease label` to a server that is ready to run."""

import logging
import shlex
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lease_envs.apps.labelling.collector import LabelCollector
from lease_envs.apps.labelling.server import create_app
from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import find_build
from lease_envs.builds.inputs import choose_task_and_source, load_data
from lease_envs.builds.names import build_folder
from lease_envs.feedback.label_file import LabelFile
from lease_envs.feedback.teacher import random_starts
from lease_envs.learning.settings import Settings
from lease_envs.tasks.clips import Draw, channels, draw_image, robot_frames
from lease_envs.tasks.table import TASKS

MAX_SEGMENT_LENGTH = 400


@dataclass(frozen=True)
class Page:
    app: Any
    labels: Path
    build_command: str

    def listen(self, host: str, port: int) -> Any:
        """A bound server; `serve_forever` runs it."""
        from werkzeug.serving import make_server  # Importing .server has checked for the extra.

        logging.getLogger("werkzeug").setLevel(logging.WARNING)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            with socket.create_server((host, port), family=family) as bound:
                return make_server(host, port, self.app, threaded=True, fd=bound.fileno())
        except (OSError, OverflowError) as error:
            raise LeaseError(
                f"Cannot listen on {host}, port {port} ({error}). Pass another --port, or 0 for "
                "any free one."
            ) from error


def prepare(
    name: str,
    *,
    task: str | None = None,
    source: str | None = None,
    dataset: str | None = None,
    labels: Path | None = None,
    segment_length: int = 50,
    chosen_channels: Sequence[str] = (),
    draw: Draw | None = None,
    host: str = "127.0.0.1",
    seed: int | None = None,
) -> Page:
    """`name` alone stands for the data of that build or task."""
    taken = name in TASKS or build_folder(name).exists()
    if not 1 <= segment_length <= MAX_SEGMENT_LENGTH or (seed or 0) < 0:
        raise LeaseError(
            f"Pass a --segment-length from 1 to {MAX_SEGMENT_LENGTH}, and a --seed of 0 or more."
        )
    built = None if task or source or dataset or name in TASKS else find_build(name)
    steps = Settings().bundled_steps
    if built is None:
        found, source = choose_task_and_source(name, task, source, dataset is not None)
        data, _ = load_data(found, source, dataset, steps)
    else:
        found, source, data = built.task, built.manifest["source"], built.data
        dataset, steps = built.manifest["data"]["origin"], built.settings.bundled_steps

    rng, listed = np.random.default_rng(seed), channels(data, chosen_channels)
    random_starts(data, 1, segment_length, rng)  # Every refusal comes before the file is made.
    if draw is not None:
        draw_image(draw, data.observations[0])
    frames = robot_frames(data, found) if draw is None else None
    path = labels or Path(f"{name}-labels.csv")
    collector = LabelCollector(data, LabelFile(path, data), segment_length, rng)

    words = ["lease", "build", f"my-{name}" if name in TASKS else name]
    words += ["--task", found.name] if found else []
    words += ["--dataset", str(dataset)] if source == "own" else ["--source", str(source)]
    words += ["--bundled-steps", str(steps)] * (steps != Settings().bundled_steps)
    words += ["--labels", str(path)] + ["--replace"] * (taken and name not in TASKS)
    app = create_app(name, data, collector, listed, frames, draw, host)
    return Page(app, path, shlex.join(words))
