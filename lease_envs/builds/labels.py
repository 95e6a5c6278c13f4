"""A build's labels: given in files, or asked of a scripted teacher."""

from os import PathLike
from pathlib import Path

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.feedback import uni_rlhf
from lease_envs.feedback.loading import load_preferences
from lease_envs.feedback.pairs import Preferences
from lease_envs.feedback.teacher import Teacher, scripted_preferences
from lease_envs.learning.active import active_preferences
from lease_envs.learning.rewards.fitting import check_labels
from lease_envs.learning.settings import Settings

LabelsLike = str | PathLike[str] | Preferences


def _split(preferences: Preferences, settings: Settings) -> tuple[Preferences, Preferences]:
    total, held_out = len(preferences), settings.labels.test_labels or 0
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
        settings.labels.num_labels or 100,
        settings.labels.segment_length,
        settings.labels.mistake_rate,
    )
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
    """The training labels, the held-out ones, and where they came from."""
    if labels is None:
        train, test, origin = _scripted_labels(teacher, data, settings)
    else:
        train, test, origin = _given_labels(labels, data, settings)
    check_labels(train.labels)
    return train, test, origin
