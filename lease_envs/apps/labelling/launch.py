"""From the arguments of `lease label` to a server that is ready to run."""

import logging
import shlex
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lease_envs.apps.labelling.collector import LabelCollector
from lease_envs.apps.labelling.question_sources import CheckSource, EndingSource, LabelSource
from lease_envs.apps.labelling.questions import MODES
from lease_envs.apps.labelling.server import create_app
from lease_envs.apps.player.viewer import Viewer
from lease_envs.base.console import progress
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint
from lease_envs.base.options import check_choice, flag
from lease_envs.base.text import lease_command, listing
from lease_envs.builds.build import Build, find_build, load_build
from lease_envs.builds.inputs import choose_task_and_source, load_data
from lease_envs.builds.names import build_folder
from lease_envs.builds.summary import main_inputs
from lease_envs.data.options import ReadOptions
from lease_envs.data.sources import DatasetLike
from lease_envs.data.transitions import Transitions
from lease_envs.evaluation.blind_check import read_check
from lease_envs.feedback.loading import endings_path
from lease_envs.feedback.pools import MAX_SEGMENT_LENGTH, Pool, clip_length, unlike_endings
from lease_envs.identify.roles import find_roles
from lease_envs.rewards.active_queries import ActiveSampler
from lease_envs.rewards.endings import stated_ending
from lease_envs.rewards.ranking.camera import watched
from lease_envs.rewards.ranking.episodes import Ranking, RankingSampler
from lease_envs.runs.advice import after_check
from lease_envs.settings import Settings
from lease_envs.tasks.pictures import Draw
from lease_envs.tasks.table import TASKS, Task

FEW_EPISODES = 0.5
"""The page says so if clips fit in less than this share of the episodes."""

_PROBED = 8


@dataclass(frozen=True)
class Page:
    app: Any
    labels: Path
    build_command: str
    notes: tuple[str, ...] = ()
    """What to tell the user before they start."""

    def listen(self, host: str, port: int) -> Any:
        """Bind a server to the address. Its `serve_forever` runs it."""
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
    """The command that makes a build from the answers, without --labels."""


def _read_flags(read: ReadOptions) -> list[str]:
    words = []
    for name, value in read.given().items():
        values = [*map(str, value if isinstance(value, tuple) else [value])]
        words += [flag(name), *values]
    return words


def _paths(dataset: DatasetLike | None) -> list[str]:
    return [*map(str, dataset if isinstance(dataset, list | tuple) else [dataset])]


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
    words += ["--dataset", *_paths(dataset)] if source == "own" else ["--source", source]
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
    segment_length: int | None = None,
    episodes: Sequence[str] = (),
    chosen_channels: Sequence[str] = (),
    camera: str | None = None,
    watch: str | None = None,
    draw: Draw | None = None,
    host: str = "127.0.0.1",
    seed: int | None = None,
) -> Page:
    """Prepare the labelling page. `name` alone stands for the data of that build or task."""
    check_choice("mode", mode, MODES)
    if segment_length not in (None, *range(1, MAX_SEGMENT_LENGTH + 1)) or (seed or 0) < 0:
        raise LeaseError(
            f"Pass a --segment-length from 1 to {MAX_SEGMENT_LENGTH}, and a --seed of 0 or more. "
            "To rate whole episodes, pass --mode episodes."
        )
    logs = _open(name, task, source, dataset, read or ReadOptions())
    data = logs.data if logs.built or logs.task else find_roles(logs.data)
    built = logs.built
    notes: list[str] = []
    main = main_inputs(built) if built else []
    if watch is not None and dataset is None:
        raise LeaseError("--watch is for `lease rank`, and not for a build. Name --dataset.")
    viewer = Viewer(data, logs.task, chosen_channels, main=main, camera=camera or watch, draw=draw)
    viewer.note = "" if watch else viewer.note
    if "--replace" in logs.command and not watch:
        notes.append(f"The build {name} is of other data. The command below replaces it whole.")

    length = segment_length or clip_length(data)
    chosen, remarks = _chosen_episodes(viewer, episodes, None if mode == "episodes" else length)
    rng = np.random.default_rng(seed)
    if mode == "episodes":
        pool = Pool.of_episodes(data, rng, chosen)
    else:
        pool = Pool.of_clips(data, length, rng, chosen)
    ranks = dataset is not None and (mode == "episodes" or watch is not None)
    sampler = (RankingSampler if ranks else ActiveSampler)(watched(data, watch), pool, rng)

    # Every refusal comes before the file is made.
    path = labels or Path(f"{name}-{'labels' if mode == 'pairs' else 'ratings'}.csv")
    questions = MODES[mode](data, path, sampler, rng)
    collector = LabelCollector(data, questions, sampler, built.preferences if built else None)
    endings = None
    unknown = built.ending.reason == "unknown" if built else stated_ending(data, None) is None
    if unknown and not watch:
        asked = unlike_endings(data, chosen)
        endings = EndingSource(viewer, asked, length, endings_path(path.expanduser()))
    known = built.fingerprint if built else data.fingerprint
    app = create_app(
        LabelSource(collector, viewer),
        endings,
        setup={"name": name, **viewer.setup(), "review": True},
        session="s" + fingerprint(known, str(questions.file.path), mode)[:16],
        host=host,
    )
    commands = [] if watch else [logs.command]
    if ranks:
        flags = [*_read_flags(read or ReadOptions()), *(["--watch", watch] if watch else [])]
        ranking = ["lease", "rank", "--dataset", *_paths(dataset), *flags, "--output", "ranked"]
        commands.append(ranking)
    lines = (shlex.join([*command, "--labels", str(path)]) for command in commands)
    return Page(app, path, "\n".join(lines), (*filter(None, [viewer.note]), *notes, *remarks))


def _chosen_episodes(
    viewer: Viewer, names: Sequence[str], length: int | None
) -> tuple[np.ndarray, list[str]]:
    """Return which episodes [E] the clips come from, and notes on that. No `length` means whole
    ones."""
    data = viewer.data
    total = len(data.episode_lengths)
    chosen = episodes_named(data, names) if names else np.ones(total, bool)
    notes = []
    least = Ranking.MIN_EPISODES if length is None else 1
    length = length or 1
    filmed = _filmed(viewer, length)
    if filmed is not None and filmed.sum() >= least and not names:
        chosen = filmed
        notes.append(
            f"Only {chosen.sum():,} of the {total:,} episodes can be shown on video, so the clips "
            "come from there. --episodes chooses others."
        )
    fitting = int((data.episode_lengths[chosen] >= length).sum())
    if fitting < FEW_EPISODES * chosen.sum():
        notes.append(
            f"Only {fitting:,} of {chosen.sum():,} episodes hold a clip of {length} steps. Lower "
            "--segment-length to see the others, or rate whole ones with --mode episodes."
        )
    return chosen, notes


def _filmed(viewer: Viewer, length: int) -> np.ndarray | None:
    """Move on to the first camera that has any video, and return its `episodes_with_video`."""
    missing = []
    while (camera := viewer.camera) is not None:
        found = episodes_with_video(viewer.data, camera, length)
        if found is None or found.any():
            return found
        missing.append(camera)
        viewer.without_video(f"The video of {listing(missing)} is missing from the logs.")
    return None


def prepare_check(
    name: str,
    run: Path,
    *,
    chosen_channels: Sequence[str] = (),
    draw: Draw | None = None,
    host: str = "127.0.0.1",
    seed: int | None = None,
) -> Page:
    """Prepare the page for the blind check of a run's policy, on the build `name`."""
    from lease_envs.runs.evaluation import open_check  # Only a check needs torch.

    if (seed or 0) < 0:
        raise LeaseError("Pass a --seed of 0 or more.")
    build = load_build(name)
    # An imagined episode has no video, so the logged one must have none either.
    data = replace(build.data, videos={}, file=None)
    viewer = Viewer(data, build.task, chosen_channels, main=main_inputs(build), draw=draw)
    path = open_check(build, run, seed or 0)
    app = create_app(
        CheckSource(path, viewer, partial(after_check, name, str(run))),
        None,
        setup={"name": f"{name}: {run}", **viewer.setup(), "note": ""},
        session="s" + fingerprint(str(path.resolve()))[:16],
        host=host,
    )
    tally = read_check(path).tally
    notes = (str(tally), after_check(name, str(run), tally)) if tally.finished else ()
    return Page(app, path, lease_command("report", name, "--runs", str(run)), notes)


def episodes_named(data: Transitions, names: Sequence[str]) -> np.ndarray:
    """Mark the episodes [E] that have these numbers or names in the logs."""
    known = data.episode_names.astype(str)
    if unknown := [name for name in names if name not in known]:
        raise LeaseError(
            f"The logs have no episode {unknown[0]!r}. Pass --episodes as they number them, from "
            f"{known[0]} to {known[-1]}."
        )
    return np.isin(known, names)


def episodes_with_video(data: Transitions, camera: str, length: int) -> np.ndarray | None:
    """Mark the episodes [E] whose video is downloaded, or return None if all or too few are.

    All episodes are tried only if one of a small sample lacks its video.
    """

    def has_video(row: int) -> bool:
        try:
            return len(data.frames(camera, row)) > 0
        except (LeaseError, OSError):
            return False

    starts = data.episode_starts
    if all(map(has_video, starts[:: max(len(starts) // _PROBED, 1)])):
        return None
    found = np.array([has_video(row) for row in progress(starts, "Finding videos", "episode")])
    return found if (data.episode_lengths[found] > length).any() or not found.any() else None
