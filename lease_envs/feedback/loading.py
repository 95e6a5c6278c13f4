"""One door for every kind of label file."""

from os import PathLike
from pathlib import Path

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.feedback import csv_labels, uni_rlhf
from lease_envs.feedback.pairs import Preferences


def load_preferences(path: str | PathLike[str], data: Transitions) -> Preferences:
    """Read a CSV file or a Uni-RLHF folder as rows of `data`, in order, without skipped pairs."""
    path = Path(path).expanduser()
    try:
        if path.is_dir():
            return uni_rlhf.read_folder(path, data)
        return csv_labels.to_preferences(csv_labels.read_table(path, data).rows.values(), data)
    except OSError as error:
        raise LeaseError(
            f"Cannot read labels from {path} ({error.strerror}). Pass a CSV file or a Uni-RLHF "
            "label folder."
        ) from error
