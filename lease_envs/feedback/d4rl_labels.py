"""What published label sets share: pickled arrays that number the rows of one D4RL file."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pairs import TIE, Preferences, check_label_count
from lease_envs.tasks.downloads import is_d4rl_file
from lease_envs.tasks.table import TASKS, Task

_MAX_FILE_BYTES = 1_000_000

# The human sets are republished (by Minari, for one), so their episode lengths identify them.
# The locomotion files are known by checksum alone: other data has the same lengths.
_EPISODE_LENGTHS = {
    "pen-human": [200] * 25,
    "door-human": [
        300,
        300,
        300,
        300,
        300,
        293,
        284,
        265,
        265,
        291,
        247,
        236,
        271,
        242,
        277,
        257,
        260,
        223,
        257,
        277,
        288,
        289,
        256,
        226,
        225,
    ],
}
_EPISODES_AND_STEPS = {"hammer-human": (25, 11_310)}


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
    """The rows that D4RL's `qlearning_dataset` keeps, which are what the labels number."""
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
    """People's answers are stored as 0 for the first, 1 for the second and -1 for a tie."""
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
