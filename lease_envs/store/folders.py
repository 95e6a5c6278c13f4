"""Names of builds, and the folders that they stand for."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_data_path

from lease_envs.errors import LeaseError

MANIFEST = "manifest.json"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,79}")
_VERSION_ENDING = re.compile(r"(^|-)v\d+$")


def home() -> Path:
    folder = os.environ.get("LEASE_HOME")
    return Path(folder).expanduser() if folder else user_data_path("lease", appauthor=False)


def is_valid_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not _VERSION_ENDING.search(name)


def build_folder(name: str) -> Path:
    if not is_valid_name(name):
        raise LeaseError(
            f"{name!r} cannot name a build: Gymnasium or Minari would misread it. Use up to 80 "
            "letters, digits, - and _, start with a letter or digit, and do not end in a "
            "version such as -v2."
        )
    return home() / "builds" / name


def build_names() -> list[str]:
    manifests = (home() / "builds").glob(f"*/{MANIFEST}")
    # A build that a killed replacement left under its set-aside name is still a build.
    names = {re.sub(r"^\.(.*)\.old$", r"\1", path.parent.name) for path in manifests}
    return sorted(filter(is_valid_name, names))


def env_id(name: str) -> str:
    return f"LEASE-{name}-v0"


def dataset_id(name: str) -> str:
    return f"lease/{name}-v0"


def name_of_env(env: str) -> str:
    """The build behind an env id, with or without its module prefix and version."""
    match = re.fullmatch(r"(?:lease_envs:)?LEASE-(.+?)(?:-v0)?", env)
    if match is None:
        raise LeaseError(
            f"{env!r} is not a LEASE env id. Write LEASE-NAME; `lease list` shows the names."
        )
    return match[1]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the right to write `folder`. The system frees it if this process dies."""
    from filelock import FileLock, Timeout  # Its import would slow every `import lease_envs`.

    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        lock.acquire(timeout=1)
    except Timeout:
        print(f"Waiting for another process to finish {folder.name}.", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
