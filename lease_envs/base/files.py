"""Atomic writes, locks, fingerprints and format versions, for every file that is stored."""

import errno
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from platformdirs import user_data_path

from lease_envs.base.errors import LeaseError


class DiskFullError(LeaseError, OSError):
    """The disk is full. It is also an `OSError`, so that code which handles failed writes catches
    it."""


@contextmanager
def draft_file(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path`, with its permissions, if the block succeeds."""
    path = path.resolve()  # A link keeps pointing at the file.
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        with explained_writing(path), draft.open("wb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        for pause in (0.01, 0.03, 0.1, 0.3, 1, 2) if sys.platform == "win32" else ():
            with suppress(PermissionError):  # Windows refuses while a reader has the file open.
                draft.replace(path)
                return
            time.sleep(pause)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that readers see the old content or the new, even after a crash.

    Args:
        path: The file, in a folder that exists.
        content: Its new content.

    Raises:
        LeaseError: If the disk is full. The old content is then unchanged.
    """
    with draft_file(path) as file:
        file.write(content)


@contextmanager
def explained_writing(path: Path) -> Iterator[None]:
    """Turn a full disk into a `DiskFullError`. safetensors and h5py each raise their own kind."""
    try:
        yield
    except Exception as error:
        causes = f"{error} {error.__context__}"
        if not re.search("No space left|not enough space|[Qq]uota exceeded|File too large", causes):
            raise
        raise DiskFullError(
            f"Cannot write {path}: the disk is full. Free some space, or write elsewhere "
            "(LEASE_HOME and MINARI_DATASETS_PATH place the stores). What was there is unchanged."
        ) from error


def require_room(folder: Path, size: int) -> None:
    """Raise the error that writing `size` bytes would. Allocating them also tests any quota."""
    if shutil.disk_usage(folder).free < size:
        raise OSError(errno.ENOSPC, f"No space left for {size:,} bytes")
    if hasattr(os, "posix_fallocate"):
        with tempfile.TemporaryFile(dir=folder) as file:
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise


def _aside(folder: Path, role: str) -> Path:
    # Both our listing and Minari's skip folders whose names start with a dot.
    return folder.with_name(f".{folder.name}.{role}")


def whole_folder(folder: Path) -> Path | None:
    """Return `folder`, or its backup if a replacement was killed between its two renames."""
    return next((path for path in (folder, _aside(folder, "old"), folder) if path.exists()), None)


def recover_folder(folder: Path) -> None:
    """Clean up after a killed `draft_folder`. The caller must hold the folder's lock."""
    old = _aside(folder, "old")
    if old.exists() and not folder.exists():
        old.rename(folder)
    for leftover in (old, _aside(folder, "draft")):
        shutil.rmtree(leftover, ignore_errors=True)


@contextmanager
def draft_folder(folder: Path) -> Iterator[Path]:
    """Make an empty folder that replaces `folder` if the block succeeds. The caller holds the
    lock."""
    recover_folder(folder)
    draft = _aside(folder, "draft")
    try:
        with explained_writing(folder):
            draft.mkdir(parents=True)
            yield draft
        if folder.exists():
            folder.rename(_aside(folder, "old"))
        draft.rename(folder)
    finally:
        recover_folder(folder)


def remove_folder(folder: Path) -> None:
    """Delete a folder without ever leaving a part of it under its name. The caller holds the
    lock."""
    recover_folder(folder)
    folder.rename(_aside(folder, "draft"))
    recover_folder(folder)


def require_known_format(found: int, newest: int, path: Path) -> None:
    """Refuse a file that a newer release wrote.

    Args:
        found: The format version that the file states.
        newest: The newest version that the caller can read.
        path: The file, for the message.

    Raises:
        LeaseError: If `found` is greater than `newest`.
    """
    if found > newest:
        raise LeaseError(
            f"{path} is in format {found}, from a newer lease-rl; this one reads up to format "
            f"{newest}. Upgrade lease-rl to open it."
        )


def fingerprint(*parts: object) -> str:
    """Return the SHA-256 of some arrays and JSON values."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype.str}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).data)
        else:
            digest.update(json.dumps(part, sort_keys=True).encode())
    return digest.hexdigest()


def home() -> Path:
    """Return the folder that holds builds and caches."""
    folder = os.environ.get("LEASE_HOME")
    return Path(folder).expanduser() if folder else user_data_path("lease", appauthor=False)


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on a path. The system releases it if this process dies.

    Args:
        folder: The file or folder to be written. The lock file lies beside it.
        wait: Whether to wait for another process that holds the lock.

    Raises:
        LeaseError: If another process holds the lock and `wait` is false.
    """
    from filelock import FileLock, Timeout  # Its import would slow every `import lease_envs`.

    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        lock.acquire(timeout=1)
    except Timeout:
        if not wait:
            raise LeaseError(
                f"Another process is writing {folder}. Let it finish, or choose another place."
            ) from None
        print(f"Waiting for another process to finish {folder.name}.", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
