"""Preference Transformer's label folders: three pickles, in a folder named after a D4RL file."""

import re
from pathlib import Path

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.d4rl_labels import check_data, crowd_labels, read_array, to_preferences
from lease_envs.feedback.pairs import Preferences
from lease_envs.tasks.table import TASKS

_LABELS = "label_human"
_INDICES = re.compile(r"indices_(?P<ending>num\d+(_q(?P<length>[1-9]\d{0,5}))?)")
_USUAL_LENGTH = 100


def is_folder(folder: Path) -> bool:
    return (folder / _LABELS).is_file()


def read_folder(folder: Path, data: Transitions) -> Preferences:
    found = [match for path in folder.iterdir() if (match := _INDICES.fullmatch(path.name))]
    if len(found) != 1:
        raise LeaseError(
            f"{folder} has {len(found)} files named indices_num*. Keep the one that {_LABELS} "
            "answers, with its indices_2_num*."
        )
    name = re.sub(r"-v\d+$", "", folder.resolve().name)
    if name not in TASKS:
        raise LeaseError(
            f"Only its name tells which data the labels in {folder} were given on, and {name} is "
            f"none of {', '.join(TASKS)}. Restore the folder's name, or use a CSV file."
        )
    check_data(folder, name, data)
    labels = crowd_labels(read_array(folder / _LABELS))
    # More pairs were drawn than were answered. The answers are to the first ones.
    first, second = (
        read_array(folder / f"{stem}_{found[0]['ending']}")[: len(labels)]
        for stem in ("indices", "indices_2")
    )
    length = int(found[0]["length"] or _USUAL_LENGTH)
    return to_preferences(folder, data, first, second, length, labels)
