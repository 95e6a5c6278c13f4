"""What a build is made from: a user's arguments, resolved and checked before any training."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint
from lease_envs.base.options import check_choice
from lease_envs.data.loading import DatasetLike, load_dataset
from lease_envs.data.transitions import Transitions
from lease_envs.feedback import uni_rlhf
from lease_envs.feedback.loading import load_preferences
from lease_envs.feedback.pairs import TIE, Preferences
from lease_envs.feedback.teacher import Teacher, scripted_preferences
from lease_envs.learning.active import active_preferences
from lease_envs.learning.rewards.fitting import check_labels
from lease_envs.learning.settings import Settings
from lease_envs.tasks.bundled import load_bundled
from lease_envs.tasks.downloads import fetch_dataset, fetch_labels
from lease_envs.tasks.table import TASKS, Task, get_task

LabelsLike = str | PathLike[str] | Preferences


@dataclass(frozen=True)
class BuildInputs:
    task: Task | None
    source: str
    data: Transitions
    train: Preferences
    test: Preferences
    settings: Settings
    origins: dict[str, str]
    """Where `data` and `labels` came from, in words."""

    @cached_property
    def fingerprint(self) -> str:
        """Of content, not of paths or wording, and not of the source's rewards."""
        parts = (self.data, self.train, self.test)
        task = self.task.name if self.task else None
        return fingerprint(task, asdict(self.settings), *(part.fingerprint for part in parts))

    def manifest(self) -> dict[str, Any]:
        data, train = self.data, self.train
        return {
            "inputs_fingerprint": self.fingerprint,
            "task": self.task.name if self.task else None,
            "source": self.source,
            "data": {
                "origin": self.origins["data"],
                "fingerprint": data.fingerprint,
                "steps": len(data),
                "episodes": len(data.episode_lengths),
            },
            "labels": {
                "origin": self.origins["labels"],
                "fingerprint": train.fingerprint,
                "count": len(train),
                "ties": int((train.labels == TIE).sum()),
                "held_out": len(self.test),
            },
            "settings": asdict(self.settings),
            "max_episode_steps": self.settings.max_episode_steps,
        }


def choose_task_and_source(
    name: str, task: str | None, source: str | None, has_dataset: bool
) -> tuple[Task | None, str]:
    found = get_task(task) if task is not None else TASKS.get(name)
    if source is not None:
        check_choice("source", source, ("bundled", "d4rl"))
    if has_dataset:
        if source is not None:
            raise LeaseError("--source and --dataset both say where the data is. Pass only one.")
        return found, "own"
    if found is None:
        try:
            found = get_task(name)
        except LeaseError as error:
            raise LeaseError(f"{error} For a build of your own, add --task or --dataset.") from None
    return found, source or found.default_source


def load_data(
    task: Task | None, source: str, dataset: DatasetLike | None, bundled_steps: int
) -> tuple[Transitions, str]:
    """The transitions, and where they came from."""
    if dataset is not None:
        data = load_dataset(dataset)
        named = isinstance(dataset, str | PathLike)
        origin = data.file.name if data.file else str(dataset) if named else "data in memory"
    elif task is not None and source == "bundled":
        data = load_bundled(task, bundled_steps)
        origin = f"recorded from our policies {' and '.join(task.bundled_policies)}; not D4RL's"
    else:
        assert task is not None
        data, origin = load_dataset(fetch_dataset(task)), f"D4RL's {task.d4rl_file}"
    return (_fit_to_task(data, task) if task else data), origin


def _fit_to_task(data: Transitions, task: Task) -> Transitions:
    found = (data.observations.shape[1], data.actions.shape[1])
    wanted = (task.robot.observation_size, task.robot.action_size)
    if found != wanted:
        raise LeaseError(
            f"The dataset has {found[0]} observation and {found[1]} action values a step, but "
            f"{task.name} has {wanted[0]} and {wanted[1]}. Name the right --task, or none."
        )
    bound, actions = np.ones(wanted[1], np.float32), data.actions
    if actions.min() < -1 or actions.max() > 1:
        actions = actions.clip(-1, 1)  # As the simulator did when they were logged.
    return replace(data, actions=actions, action_low=-bound, action_high=bound)


def _split(preferences: Preferences, settings: Settings) -> tuple[Preferences, Preferences]:
    total, held_out = len(preferences), settings.test_labels or 0
    count = settings.num_labels or max(total - held_out, 1)
    if total and count + held_out > total:
        raise LeaseError(
            f"There are {total} labels, too few to train on {count} and hold out {held_out}. "
            "Lower --num-labels or --test-labels."
        )
    return preferences[:count], preferences[total - held_out :]


def _given_labels(
    labels: LabelsLike, data: Transitions, settings: Settings
) -> tuple[Preferences, Preferences, str]:
    if settings.mistake_rate or settings.queries != "random":
        raise LeaseError(
            "--mistake-rate and --queries steer a scripted teacher, and these labels are already "
            "given. Leave them out."
        )
    if isinstance(labels, Preferences):
        return *_split(labels, settings), "labels in memory"
    preferences, path = load_preferences(labels, data), Path(labels).expanduser()
    origin = path.name
    if path.is_dir():
        who = "scripted labels" if uni_rlhf.is_scripted(path) else "crowd"
        origin = f"Uni-RLHF's {who}"
    return *_split(preferences, settings), origin


def _scripted_labels(
    teacher: Teacher | None, data: Transitions, settings: Settings
) -> tuple[Preferences, Preferences, str]:
    count, length, wrong = (
        settings.num_labels or 100,
        settings.segment_length,
        settings.mistake_rate,
    )
    assert length is not None
    held_out = 1000 if settings.test_labels is None else settings.test_labels
    test = scripted_preferences(data, held_out, length, settings.stream("test labels"), teacher)
    ask = active_preferences if settings.queries == "active" else scripted_preferences
    train = ask(data, count, length, settings.stream("labels"), teacher, wrong)
    who = getattr(teacher, "__name__", "a function") if teacher else "the source's rewards"
    return train, test, f"scripted by {who}, {settings.queries} pairs, {wrong:.0%} reversed"


def resolve(
    task: Task | None,
    source: str,
    dataset: DatasetLike | None,
    labels: LabelsLike | None,
    teacher: Teacher | None,
    settings: Settings,
) -> BuildInputs:
    if labels is not None and teacher is not None:
        raise LeaseError("Labels and a teacher both say what is better. Pass only one.")
    settings = settings.for_task(task)
    data, data_origin = load_data(task, source, dataset, settings.bundled_steps)
    if task and task.crowd_labels and source == "d4rl" and labels is None and teacher is None:
        labels, settings = fetch_labels(task), settings.filled(num_labels=100, test_labels=200)
    if labels is None:
        train, test, label_origin = _scripted_labels(teacher, data, settings)
    else:
        train, test, label_origin = _given_labels(labels, data, settings)
    check_labels(train.labels)
    limit = task.robot.max_episode_steps if task else int(data.episode_lengths.max())
    settings = settings.filled(
        num_labels=len(train), test_labels=len(test), max_episode_steps=limit
    )
    origins = {"data": data_origin, "labels": label_origin}
    return BuildInputs(task, source, data, train, test, settings, origins)
