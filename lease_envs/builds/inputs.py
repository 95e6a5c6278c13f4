"""What a build is made from: the user's logs, labels and settings, validated before any
training."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint
from lease_envs.base.options import check_choice
from lease_envs.builds.logs import locate
from lease_envs.builds.manifest import Location, Origin
from lease_envs.data.assembly.actions import with_stated_limits, within_limits
from lease_envs.data.loading import load_dataset
from lease_envs.data.options import ReadOptions
from lease_envs.data.sources import DatasetLike
from lease_envs.data.transitions import FAILED, Transitions
from lease_envs.feedback.imagined import NO_IMAGINED, ImaginedLabels
from lease_envs.feedback.loading import LabelPaths, describe_source, label_paths, load_preferences
from lease_envs.feedback.preferences import TIE, Preferences
from lease_envs.feedback.teacher import Teacher, scripted_preferences
from lease_envs.identify.roles import find_roles
from lease_envs.policies.policy import read_policy
from lease_envs.rewards.active_queries import active_preferences
from lease_envs.rewards.fitting import check_labels
from lease_envs.settings import Settings
from lease_envs.tasks.bundled import load_bundled
from lease_envs.tasks.downloads import fetch_dataset, fetch_labels
from lease_envs.tasks.table import TASKS, Task, get_task

LabelsLike = LabelPaths | Preferences


@dataclass(frozen=True, kw_only=True)
class BuildInputs:
    task: Task | None
    source: str
    data: Transitions
    train: Preferences
    test: Preferences
    settings: Settings
    data_origin: str
    label_origin: str
    location: Location | None = None
    read: ReadOptions
    label_files: tuple[Path, ...] = ()
    imagined: ImaginedLabels = NO_IMAGINED

    @property
    def fingerprint(self) -> str:
        """A hash of the content. It ignores paths, names and the source's rewards."""
        stated = self.data.channels.behaviour(), self.data.end_reasons.tolist()
        parts = [part.fingerprint for part in (self.data, self.train, self.test)]
        parts += [self.imagined.fingerprint] if len(self.imagined) else []
        return fingerprint(
            self.task.name if self.task else None, self.settings.flat(), stated, *parts
        )

    def origin(self) -> Origin:
        data = self.data
        train = self.train
        return {
            "task": self.task.name if self.task else None,
            "source": self.source,
            "data": {
                "origin": self.data_origin,
                "fingerprint": data.fingerprint,
                "steps": len(data),
                "episodes": len(data.episode_lengths),
            },
            "labels": {
                "origin": self.label_origin,
                "fingerprint": train.fingerprint,
                "count": len(train),
                "ties": int((train.labels == TIE).sum()),
                "held_out": len(self.test),
                "imagined": len(self.imagined),
            },
            "settings": self.settings.flat(),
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
    task: Task | None,
    source: str,
    dataset: DatasetLike | None,
    bundled_steps: int,
    read: ReadOptions | None = None,
) -> tuple[Transitions, str]:
    """Return the logs, and a description of where they came from."""
    if dataset is not None:
        data = load_dataset(dataset, read)
        given = dataset if isinstance(dataset, list | tuple) else [dataset]
        paths = [str(part) for part in given if isinstance(part, str | PathLike)]
        paths = [Path(path).resolve().name if Path(path).exists() else path for path in paths]
        more = f" and {len(given) - 1} more" * (len(given) > 1)
        origin = data.file.name if data.file else paths[0] + more if paths else "data in memory"
    elif task is not None and source == "bundled":
        recorded = load_bundled(task, lambda path: read_policy(path).act, bundled_steps)
        data = load_dataset(recorded, read)
        origin = f"recorded from our policies {' and '.join(task.bundled_policies)}; not D4RL's"
    else:
        assert task is not None
        data = load_dataset(fetch_dataset(task), read)
        origin = f"D4RL's {task.d4rl_file}"
    if task is not None:
        data = fit_to_task(data, task, dataset is not None, read or ReadOptions())
    return data, origin


def load_task_data(task: str, bundled_steps: int = Settings().bundled_steps) -> Transitions:
    """Load the logs that a build of a task learns from.

    Args:
        task: The task's name.
        bundled_steps: How many steps to record from each of its bundled policies.

    Returns:
        The logs, with their true rewards.

    Raises:
        LeaseError: If there is no such task, or its file cannot be downloaded.
    """
    found = get_task(task)
    return load_data(found, found.default_source, None, bundled_steps)[0]


def fit_to_task(data: Transitions, task: Task, own: bool, read: ReadOptions) -> Transitions:
    """Check that the logs are of the task's robot, and apply its limits. `own` marks a user's
    logs."""
    found = (data.observations.shape[1], data.actions.shape[1])
    wanted = (task.robot.observation_size, task.robot.action_size)
    if found != wanted:
        raise LeaseError(
            f"The dataset has {found[0]} observation and {found[1]} action values a step, but "
            f"{task.name} has {wanted[0]} and {wanted[1]}. Name the right --task, or none."
        )
    if data.discrete:
        raise LeaseError(f"The actions are discrete, and {task.name}'s are not. Name no --task.")
    if (
        read.ends == "success"
        or data.channels.turns
        or data.channels.computed
        or data.channels.loops
    ):
        raise LeaseError(
            f"{task.name} has its own rule for falls, which takes its plain observation. Name no "
            "--task, or no --ends, --angles and --setpoints."
        )
    # The tasks' own logs hold actions from before the simulator clipped them.
    data = with_stated_limits(within_limits(data, -1, 1, quiet=not own), read)
    limits = data.action_low.clip(-1, 1), data.action_high.clip(-1, 1)
    return replace(data, channels=data.channels.with_action_limits(*limits)).ending_in(FAILED)


def resolve(
    task: Task | None,
    source: str,
    *,
    dataset: DatasetLike | None,
    labels: LabelsLike | None,
    teacher: Teacher | None,
    settings: Settings,
    read: ReadOptions | None = None,
) -> BuildInputs:
    if labels is not None and teacher is not None:
        raise LeaseError("Labels and a teacher both say what is better. Pass only one.")
    settings = settings.for_task(task)
    data, data_origin = load_data(task, source, dataset, settings.bundled_steps, read)
    if task and task.crowd_labels and source == "d4rl" and labels is None and teacher is None:
        labels = fetch_labels(task)
        settings = settings.filled(num_labels=100, test_labels=200)
    if settings.structure == "found" and settings.labels.queries == "active":
        data = find_roles(data)
    train, test, label_origin = resolve_labels(labels, teacher, data, settings)
    limit = task.robot.max_episode_steps if task else None
    return BuildInputs(
        task=task,
        source=source,
        data=data,
        train=train,
        test=test,
        settings=settings.filled(
            num_labels=len(train), test_labels=len(test), max_episode_steps=limit
        ),
        data_origin=data_origin,
        label_origin=label_origin,
        location=locate(dataset, read or ReadOptions(), data),
        read=read or ReadOptions(),
        label_files=_label_files(labels),
    )


def _label_files(labels: LabelsLike | None) -> tuple[Path, ...]:
    if labels is None or isinstance(labels, Preferences):
        return ()
    return tuple(path.resolve() for path in label_paths(labels))


def _split(preferences: Preferences, settings: Settings) -> tuple[Preferences, Preferences]:
    total = len(preferences)
    held_out = settings.labels.test_labels or 0
    count = settings.labels.num_labels or max(total - held_out, 1)
    if total and count + held_out > total:
        raise LeaseError(
            f"There are {total} labels, too few to train on {count} and hold out {held_out}. "
            "Lower --num-labels or --test-labels."
        )
    return preferences[:count], preferences[total - held_out :]


def _given_labels(
    labels: LabelsLike, data: Transitions, settings: Settings
) -> tuple[Preferences, Preferences, str]:
    if settings.labels.mistake_rate or settings.labels.queries != "random":
        raise LeaseError(
            "--mistake-rate and --queries steer a scripted teacher, and these labels are already "
            "given. Leave them out."
        )
    if isinstance(labels, Preferences):
        labels = labels.on(data)
        places = [labels.place(index) for index in range(len(labels))]
        names = [place[0] if place else "labels in memory" for place in places]
    else:
        names = [*map(describe_source, label_paths(labels))]
        labels = load_preferences(labels, data)
    return *_split(labels, settings), ", ".join(dict.fromkeys(names))


def _scripted_labels(
    teacher: Teacher | None, data: Transitions, settings: Settings
) -> tuple[Preferences, Preferences, str]:
    count = settings.labels.num_labels or 100
    length = settings.labels.segment_length
    wrong = settings.labels.mistake_rate
    assert length is not None
    held_out = 1000 if settings.labels.test_labels is None else settings.labels.test_labels
    test = scripted_preferences(data, held_out, length, settings.stream("test labels"), teacher)
    ask = active_preferences if settings.labels.queries == "active" else scripted_preferences
    train = ask(data, count, length, settings.stream("labels"), teacher, wrong)
    who = getattr(teacher, "__name__", "a function") if teacher else "the source's rewards"
    return train, test, f"scripted by {who}, {settings.labels.queries} pairs, {wrong:.0%} reversed"


def resolve_labels(
    labels: LabelsLike | None, teacher: Teacher | None, data: Transitions, settings: Settings
) -> tuple[Preferences, Preferences, str]:
    """Return the training labels, the held-out ones, and a description of where they came from."""
    if labels is None:
        train, test, origin = _scripted_labels(teacher, data, settings)
    else:
        train, test, origin = _given_labels(labels, data, settings)
    check_labels(train)
    return train, test, origin
