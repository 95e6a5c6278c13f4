"""The `d4rl` source: the paper's files and Uni-RLHF's labels, fetched and verified."""

import os
from pathlib import Path, PurePosixPath

import pooch

from lease_envs.base.console import progress
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import draft_file, home, locked
from lease_envs.tasks.table import Task

D4RL_URL = "http://rail.eecs.berkeley.edu/datasets/offline_rl"
UNI_RLHF_URL = (
    "https://raw.githubusercontent.com/pickxiguapi/Clean-Offline-RLHF/"
    "30535018317565115619a5d0063c9bbbad21043e"
)
TIMEOUT_SECONDS = 30
"""The longest silence of a server."""
CHECKSUMS: dict[str, str] = dict(
    line.split()
    for line in Path(__file__).with_name("checksums.txt").read_text().splitlines()
    if not line.startswith("#")
)


def is_d4rl_file(path: Path, task: Task) -> bool:
    return path.is_file() and pooch.file_hash(str(path)) == CHECKSUMS[task.d4rl_file]


def fetch_dataset(task: Task) -> Path:
    """Return the task's HDF5 file, from D4RL's own cache if it is intact there, or else
    downloaded."""
    cache = Path(os.environ.get("D4RL_DATASET_DIR", "~/.d4rl/datasets")).expanduser()
    cached = cache / PurePosixPath(task.d4rl_file).name
    if is_d4rl_file(cached, task):
        return cached
    return _fetch(
        os.environ.get("LEASE_D4RL_URL", D4RL_URL),
        task.d4rl_file,
        f"If you have a copy, put it in {cache} (or set D4RL_DATASET_DIR to its folder), or run "
        f"`lease build NAME --task {task.name} --dataset FILE`.",
    )


def fetch_labels(task: Task) -> Path:
    """Download the crowd's labels for a locomotion task, and return their folder."""
    folder = f"crowdsource_human_labels/{task.name}-v2_human_labels/"
    base = os.environ.get("LEASE_UNI_RLHF_URL", UNI_RLHF_URL)
    remedy = "If you have a copy of its folder, pass it with --labels FOLDER --num-labels 100."
    files = [_fetch(base, name, remedy) for name in CHECKSUMS if name.startswith(folder)]
    return files[0].parent


def _download(url: str, path: Path, checksum: str) -> None:
    with draft_file(path) as file, progress(None, path.name, "B", total=1, unit_scale=True) as bar:
        pooch.HTTPDownloader(bar, 1 << 16, timeout=TIMEOUT_SECONDS)(url, file, None)
        file.flush()
        if pooch.file_hash(file.name) != checksum:
            raise OSError("its SHA-256 is not the expected one")


def _fetch(base: str, name: str, remedy: str) -> Path:
    url = f"{base.rstrip('/')}/{name}"
    path = home() / "downloads" / name
    with locked(home() / "downloads"):
        if path.is_file() and pooch.file_hash(str(path)) == CHECKSUMS[name]:
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        for killed in path.parent.glob(f".{path.name}.*"):
            killed.unlink()
        try:
            _download(url, path, CHECKSUMS[name])
        except (OSError, ValueError) as error:
            raise LeaseError(
                f"Could not download {path.name} from {url} ({error}). Try again. {remedy}"
            ) from error
    return path
