"""A build's labels: given in files, or asked of a scripted teacher."""

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.loading import LabelPaths, describe_source, label_paths, load_preferences
from lease_envs.feedback.pairs import Preferences
from lease_envs.feedback.teacher import Teacher, scripted_preferences
from lease_envs.learning.rewards.active import active_preferences
from lease_envs.learning.rewards.fitting import check_labels
from lease_envs.learning.settings import Settings

LabelsLike = LabelPaths | Preferences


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
    """The training labels, the held-out ones, and where they came from."""
    if labels is None:
        train, test, origin = _scripted_labels(teacher, data, settings)
    else:
        train, test, origin = _given_labels(labels, data, settings)
    check_labels(train)
    return train, test, origin
