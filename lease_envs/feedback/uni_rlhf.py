"""Uni-RLHF's label folders: three pickled arrays that index the rows of one D4RL file."""

import re
from pathlib import Path

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.d4rl_labels import check_data, crowd_labels, read_array, to_preferences
from lease_envs.feedback.pairs import Preferences

_FILE_NAME = re.compile(
    r"(?P<role>human_label|fake_label|indices_1|indices_2)_domain_\w+_env_(?P<task>[\w-]+)-v\d+"
    r"_num_\d+_len_(?P<length>[1-9]\d*)_\w+\.pkl"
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
    """Whether the folder holds Uni-RLHF's labels by true return, not its crowd's."""
    return _label_files(folder)["label"]["role"] == "fake_label"


def read_folder(folder: Path, data: Transitions) -> Preferences:
    files = _label_files(folder)
    name = files["label"]["task"]
    length = int(files["label"]["length"])
    check_data(folder, name, data)
    labels, first, second = (read_array(folder / files[key][0]) for key in ("label", "1", "2"))
    # Scripted labels are rows of (first, second) weights.
    labels = labels[:, -1] if labels.ndim == 2 else crowd_labels(labels)
    return to_preferences(folder, data, first, second, length, labels)
