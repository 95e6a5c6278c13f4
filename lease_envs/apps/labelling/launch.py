"""From the arguments of `lease label` to a server that is ready to run."""

import logging
import shlex
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lease_envs.apps.labelling.collector import LabelCollector
from lease_envs.apps.labelling.episodes import episodes_named, episodes_with_video, only
from lease_envs.apps.labelling.questions import MODES
from lease_envs.apps.labelling.server import create_app
from lease_envs.apps.player.channels import main_inputs
from lease_envs.apps.player.viewer import Viewer
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint
from lease_envs.base.options import check_choice, flag
from lease_envs.builds.build import Build, find_build
from lease_envs.builds.inputs import choose_task_and_source, load_data
from lease_envs.builds.names import build_folder
from lease_envs.data.loading import DatasetLike
from lease_envs.data.options import ReadOptions
from lease_envs.data.roles.finding import find_roles
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pairs import SEGMENT_LENGTH
from lease_envs.learning.rewards.active import ActiveSampler
from lease_envs.learning.settings import Settings
from lease_envs.tasks.clips import Draw
from lease_envs.tasks.table import TASKS, Task

MAX_SEGMENT_LENGTH = 400


@dataclass(frozen=True)
class Page:
    app: Any
    labels: Path
    build_command: str
    notes: tuple[str, ...] = ()
    """What to tell the user before they start."""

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


@dataclass(frozen=True)
class _Logs:
    data: Transitions
    task: Task | None
    built: Build | None
    """The build that the answers add to."""
    command: list[str]
    """What makes a build from the answers, without --labels."""


def _read_flags(read: ReadOptions) -> list[str]:
    words = []
    for name, value in read.given().items():
        values = [*map(str, value if isinstance(value, tuple) else [value])]
        words += [flag(name), *values]
    return words


def _open(
    name: str, task: str | None, source: str | None, dataset: DatasetLike | None, read: ReadOptions
) -> _Logs:
    target = f"my-{name}" if name in TASKS else name
    taken = build_folder(target).exists()
    words = ["lease", "build", target]
    update = [*words, "--update"]
    if name not in TASKS and task is source is dataset is None and (built := find_build(name)):
        if read != ReadOptions():
            raise LeaseError(
                f"The build {name} has read its logs already. Leave out {_read_flags(read)[0]}, "
                "or name the logs with --dataset."
            )
        return _Logs(built.data, built.task, built, update)
    found, source = choose_task_and_source(name, task, source, dataset is not None)
    data, _ = load_data(found, source, dataset, Settings().bundled_steps, read)
    if taken and (built := find_build(target)) and built.task == found:
        same = built.manifest["data"]["fingerprint"] == data.fingerprint
        if same and built.data.input_names == data.input_names:
            return _Logs(replace(data, channels=built.channels), found, built, update)
    words += ["--task", found.name] if found else []
    paths = dataset if isinstance(dataset, list | tuple) else [dataset]
    words += ["--dataset", *map(str, paths)] if source == "own" else ["--source", source]
    return _Logs(
        data, found, None, words + _read_flags(read) + ["--replace"] * (taken and target == name)
    )


def prepare(
    name: str,
    *,
    task: str | None = None,
    source: str | None = None,
    dataset: DatasetLike | None = None,
    read: ReadOptions | None = None,
    labels: Path | None = None,
    mode: str = "pairs",
    segment_length: int = SEGMENT_LENGTH,
    episodes: Sequence[str] = (),
    chosen_channels: Sequence[str] = (),
    camera: str | None = None,
    draw: Draw | None = None,
    host: str = "127.0.0.1",
    seed: int | None = None,
) -> Page:
    """`name` alone stands for the data of that build or task."""
    check_choice("mode", mode, MODES)
    if not 1 <= segment_length <= MAX_SEGMENT_LENGTH or (seed or 0) < 0:
        raise LeaseError(
            f"Pass a --segment-length from 1 to {MAX_SEGMENT_LENGTH}, and a --seed of 0 or more."
        )
    logs = _open(name, task, source, dataset, read or ReadOptions())
    data = logs.data if logs.built or logs.task else find_roles(logs.data)
    built = logs.built
    notes: list[str] = []
    main = main_inputs(built) if built else []
    viewer = Viewer(data, logs.task, chosen_channels, main=main, camera=camera, draw=draw)
    notes += [viewer.note] if viewer.note else []
    if "--replace" in logs.command:
        notes.append(f"The build {name} is of other data. The command below replaces it whole.")

    asked = episodes_named(data, episodes) if episodes else None
    if asked is None and viewer.camera and segment_length > 1:
        asked = episodes_with_video(data, viewer.camera, segment_length)
        if asked is not None:
            notes.append(
                f"Only {asked.sum():,} of the {len(asked):,} episodes can be shown on video, so "
                "the clips come from there. --episodes chooses others."
            )
    rng = np.random.default_rng(seed)
    sampler = ActiveSampler(only(data, asked, segment_length), segment_length, rng)

    # Every refusal comes before the file is made.
    path = labels or Path(f"{name}-{'labels' if mode == 'pairs' else mode}.csv")
    questions = MODES[mode](data, path, sampler, segment_length, rng)
    collector = LabelCollector(data, questions, sampler, built.preferences if built else None)
    known = built.fingerprint if built else data.fingerprint
    session = "s" + fingerprint(known, str(questions.file.path), mode)[:16]
    app = create_app(name, collector, viewer, session, host)
    return Page(app, path, shlex.join([*logs.command, "--labels", str(path)]), tuple(notes))
