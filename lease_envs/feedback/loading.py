"""Loading label files of every supported kind."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from lease_envs.base.errors import LeaseError, warn
from lease_envs.data.transitions import Transitions
from lease_envs.feedback import csv_labels, published_labels
from lease_envs.feedback.preferences import Preferences

LabelPaths = str | PathLike[str] | Sequence[str | PathLike[str]]


def endings_path(labels: Path) -> Path:
    """Return the file in which the page stores whether some episodes ended in success."""
    return labels.parent / f"{labels.stem}.endings.csv"


def label_paths(paths: LabelPaths) -> list[Path]:
    """List the label files in order, each once. A file's endings come before it."""
    unique: dict[Path, Path] = {}
    for path in [paths] if isinstance(paths, str | PathLike) else paths:
        path = Path(path).expanduser()
        if (endings := endings_path(path)).is_file():
            unique.setdefault(endings.resolve(), endings)
        unique.setdefault(path.resolve(), path)
    if not unique:
        raise LeaseError("The list of label files is empty. Pass at least one.")
    return [*unique.values()]


def describe_source(path: Path) -> str:
    if not path.is_dir():
        return path.name
    if published_labels.is_preference_transformer(path):
        return "Preference Transformer's labellers"
    return f"Uni-RLHF's {'scripted labels' if published_labels.is_scripted(path) else 'crowd'}"


def _read(path: Path, data: Transitions) -> Preferences:
    try:
        if not path.is_dir():
            return csv_labels.read_file(path, data)
        if published_labels.is_preference_transformer(path):
            return published_labels.read_preference_transformer(path, data).given_on(data)
        return published_labels.read_uni_rlhf(path, data).given_on(data)
    except OSError as error:
        raise LeaseError(
            f"Cannot read labels from {path} ({error.strerror}). Pass a CSV file, or a label "
            "folder of Uni-RLHF or Preference Transformer."
        ) from error


def warn_of_different_scales(parts: Mapping[str, Preferences]) -> None:
    """Say so if the ratings of these parts, each under its name, are not on one scale."""
    scales = [
        (name, scale) for name, part in parts.items() for scale in part.distinct_rating_scales
    ]
    if len({scale for _, scale in scales}) > 1:
        found = ", ".join(f"{low:g} to {high:g} in {name}" for name, (low, high) in scales)
        warn(
            f"The ratings seem to be on different scales ({found}), so each is compared only with "
            "those on its own. If they share one scale, put them in one file."
        )


def load_preferences(path: LabelPaths, data: Transitions) -> Preferences:
    """Read label files, and find their clips in the logs. docs/labels.md describes the formats.

    Args:
        path: A CSV file of pairs, ratings, success flags or rankings; a label folder of Uni-RLHF or
            Preference Transformer; or a list of these.
        data: The logs that were labelled.

    Returns:
        The labels in the files' order, without skips.

    Raises:
        LeaseError: If a file cannot be read, a row is invalid, or the labels are of other logs.

    Examples:
        >>> _ = Path("stars.csv").write_text("episode,rating\\n0,5\\n1,2\\n")
        >>> len(load_preferences("stars.csv", lease_envs.load_build("tank").data))
        2
    """
    parts = {str(found): _read(found, data) for found in label_paths(path)}
    warn_of_different_scales(parts)
    return Preferences.joined_by_scale([*parts.values()])
