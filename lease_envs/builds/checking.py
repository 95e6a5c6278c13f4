"""Making a check: its pairs, and a scripted teacher's answers."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import locked
from lease_envs.builds.build import Build
from lease_envs.builds.checks import Answer, Check, check_path, read_check, write_check
from lease_envs.builds.contestants import as_contestant
from lease_envs.builds.evaluation import judge_of
from lease_envs.builds.pipeline import load_or_build
from lease_envs.builds.store import note_check
from lease_envs.feedback.imagined import IMAGINED, LOGGED, ImaginedLabels
from lease_envs.feedback.teacher import Teacher, clip_return
from lease_envs.learning.devices import choose_device

PAIRS = 54
"""More than a check can take, since a person may skip some."""
USES_OF_AN_EPISODE = 2


def new_check(build: Build, policy: object, seed: int, device: str | None) -> Check:
    data = build.states
    place = choose_device(device)
    name = str(policy) if isinstance(policy, str | PathLike) else "to check"
    contestant = as_contestant(name, policy, build)
    judge = judge_of(build, place)
    episodes = np.resize(np.random.default_rng(seed).permutation(len(data.episode_ends)), PAIRS)
    imagined = judge.episodes(name, contestant, episodes, seed, place)
    width = len(data.channels.readings)
    pairs = []
    for row, episode in enumerate(episodes[: USES_OF_AN_EPISODE * len(data.episode_ends)]):
        rows = np.arange(data.episode_starts[episode], data.episode_ends[episode])[: judge.length]
        steps = np.hstack([imagined.observations[row, :, :width], imagined.actions[row]])
        # Nobody knows how a logged episode that was cut off would have gone on.
        shown = None if data.terminations[rows[-1]] else len(rows)
        pairs.append((build.data.inputs(rows), steps[imagined.steps[row]][:shown]))
    return Check(ImaginedLabels.unanswered(pairs), build.data.input_names)


def open_check(build: Build, run: Path, seed: int, device: str | None = None) -> Path:
    """Where a person's check of this run is. One that was begun goes on, and is never redrawn."""
    path = check_path(run, scripted=False)
    with locked(path):
        if path.exists():
            read_check(path).in_order_of(build.data.input_names)
        else:
            write_check(path, new_check(build, run, seed, device))
    note_check(build, run)
    return path


def check(
    name: str | Build,
    policy: object,
    *,
    teacher: Teacher | None = None,
    mistake_rate: float = 0.0,
    seed: int = 0,
    device: str | None = None,
) -> Check:
    """The blind check of `lease label --check`, answered by a script.

    `policy` is anything that `evaluate` takes; a run's folder also keeps the result. `teacher`
    is as for `build`, and each of its answers is reversed with the chance `mistake_rate`.
    """
    if teacher is None:
        raise LeaseError(
            "The logs' own rewards cannot score an imagined episode. Pass a teacher function, or "
            "answer yourself with `lease label NAME --check RUN`."
        )
    if not 0 <= mistake_rate <= 1 or seed < 0:
        raise LeaseError("Pass a mistake_rate from 0 to 1, and a seed of 0 or more.")
    build = load_or_build(name)
    by = f"a script with {mistake_rate:.0%} mistakes"
    found = replace(new_check(build, policy, seed, device), by=by)
    rng = np.random.default_rng([seed, 1])
    while not found.tally.finished:
        number = len(found.given)
        logged, imagined = (
            clip_return(teacher, found.pairs.episode(number, side), build.channels)
            for side in (LOGGED, IMAGINED)
        )
        lead = (imagined - logged) * (-1 if rng.random() < mistake_rate else 1)
        said: Answer = "policy" if lead > 0 else "logs" if lead < 0 else "tie"
        found = found.answered(number, said)
    if isinstance(policy, str | PathLike):
        write_check(check_path(policy, scripted=True), found)
        note_check(build, Path(policy))
    return found
