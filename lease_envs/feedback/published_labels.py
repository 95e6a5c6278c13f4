"""Reading Uni-RLHF's and Preference Transformer's labels.

Both are pickled arrays that index the rows of one D4RL file. They are loaded through an allow-list.
"""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.preferences import TIE, Preferences, check_label_count
from lease_envs.tasks.downloads import is_d4rl_file
from lease_envs.tasks.table import TASKS, Task

_MAX_FILE_BYTES = 1_000_000

# The human sets are republished (by Minari, for one), so their episode lengths identify them.
# The locomotion files are known by checksum alone: other data has the same lengths.
_EPISODE_LENGTHS = {
    "pen-human": [200] * 25,
    "door-human": [
        *(300, 300, 300, 300, 300, 293, 284, 265, 265, 291, 247, 236, 271),
        *(242, 277, 257, 260, 223, 257, 277, 288, 289, 256, 226, 225),
    ],
}
_EPISODES_AND_STEPS = {"hammer-human": (25, 11_310)}

_FILE_NAME = re.compile(
    r"(?P<role>human_label|fake_label|indices_1|indices_2)_domain_\w+_env_(?P<task>[\w-]+)-v\d+"
    r"_num_\d+_len_(?P<length>[1-9]\d*)_\w+\.pkl"
)

_LABELS = "label_human"
_INDICES = re.compile(r"indices_(?P<ending>num\d+(_q(?P<length>[1-9]\d{0,5}))?)")
_USUAL_LENGTH = 100


class _ArrayUnpickler(pickle.Unpickler):
    """Rebuilds NumPy arrays and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("numpy._core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
        }
        if (module, name) not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")
        return allowed[module, name]


def read_array(path: Path) -> np.ndarray:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError("it is over the limit of 1 MB")
        with path.open("rb") as file:
            return np.atleast_1d(np.asarray(_ArrayUnpickler(file).load(), dtype=np.float64))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise LeaseError(
            f"Cannot read {path} as an array of numbers ({error}). Download it again."
        ) from error


def indexed_rows(data: Transitions) -> np.ndarray:
    """Return the rows that D4RL's `qlearning_dataset` keeps, which are what the labels index."""
    return np.flatnonzero(~data.truncations[:-1])


def _is_labelled_data(data: Transitions, task: Task) -> bool:
    if data.observations.shape[1] != task.robot.observation_size:
        return False
    return (
        data.episode_lengths.tolist() == _EPISODE_LENGTHS.get(task.name)
        or (len(data.episode_lengths), len(data)) == _EPISODES_AND_STEPS.get(task.name)
        or (data.file is not None and is_d4rl_file(data.file, task))
    )


def check_data(folder: Path, name: str, data: Transitions) -> None:
    if name not in TASKS or not _is_labelled_data(data, TASKS[name]):
        raise LeaseError(
            f"The labels in {folder} were given on D4RL's {name} file, and this dataset "
            f"({len(data.episode_lengths)} episodes, {len(data):,} steps) is another. Use that "
            "file, or label this dataset in a CSV file."
        )


def crowd_labels(answers: np.ndarray) -> np.ndarray:
    """Convert people's answers, which are 0 for the first, 1 for the second and -1 for a tie."""
    return np.where(answers == -1, TIE, answers)


def to_preferences(
    folder: Path,
    data: Transitions,
    first: np.ndarray,
    second: np.ndarray,
    length: int,
    labels: np.ndarray,
) -> Preferences:
    check_label_count(len(labels), length)
    rows = indexed_rows(data)
    if not (
        first.shape == second.shape == labels.shape == (len(labels),)
        and np.isin(labels, (0, TIE, 1)).all()
        and np.isin([first, second], np.arange(len(rows) - length + 1)).all()
    ):
        raise LeaseError(
            f"The files in {folder} disagree in length, or hold a label or row that cannot be. "
            "Download them again."
        )
    numbered = Preferences.from_starts(first, second, length, labels)
    return Preferences(
        rows[numbered.first], rows[numbered.second], numbered.lengths, numbered.labels
    )


def _label_files(folder: Path) -> dict[str, re.Match[str]]:
    matches = [match for path in folder.iterdir() if (match := _FILE_NAME.fullmatch(path.name))]
    files = {match["role"].split("_")[-1]: match for match in matches}
    if len(matches) != 3 or len(files) != 3 or len({(m["task"], m["length"]) for m in matches}) > 1:
        raise LeaseError(
            f"{folder} is not one Uni-RLHF label folder. Pass the folder that holds one task's "
            "human_label_*, indices_1_* and indices_2_* files, one of Preference "
            "Transformer's, or a CSV file."
        )
    return files


def is_scripted(folder: Path) -> bool:
    """Return whether the folder holds Uni-RLHF's scripted labels rather than its crowd's."""
    return _label_files(folder)["label"]["role"] == "fake_label"


def read_uni_rlhf(folder: Path, data: Transitions) -> Preferences:
    files = _label_files(folder)
    name = files["label"]["task"]
    length = int(files["label"]["length"])
    check_data(folder, name, data)
    labels, first, second = (read_array(folder / files[key][0]) for key in ("label", "1", "2"))
    # Scripted labels are rows of (first, second) weights.
    labels = labels[:, -1] if labels.ndim == 2 else crowd_labels(labels)
    return to_preferences(folder, data, first, second, length, labels)


def is_preference_transformer(folder: Path) -> bool:
    return (folder / _LABELS).is_file()


def read_preference_transformer(folder: Path, data: Transitions) -> Preferences:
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
