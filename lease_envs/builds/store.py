"""Writing a build into the store, and removing one."""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import (
    draft_folder,
    locked,
    recover_folder,
    remove_folder,
    write_atomically,
)
from lease_envs.builds import names
from lease_envs.builds.build import Build, find_build
from lease_envs.builds.export import remove_dataset
from lease_envs.builds.manifest import (
    BUILD_FORMAT,
    Contents,
    Files,
    Manifest,
    Notes,
    build_fingerprint,
    file_hash,
    manifest_hash,
)
from lease_envs.builds.names import MANIFEST, build_folder


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    text = json.dumps(manifest, indent=2, allow_nan=False) + "\n"
    write_atomically(folder / MANIFEST, text.encode())


def write_build(name: str, contents: Contents, files: Files) -> Build:
    """Write a build atomically. The caller must hold the folder's lock."""
    folder = build_folder(name)
    manifest: Manifest = {
        **contents,
        "format": BUILD_FORMAT,
        "fingerprint": build_fingerprint(contents, files),
        "files": sorted(files),
        "versions": {package: version(package) for package in ("lease-rl", "numpy", "torch")},
    }
    hashes = {stem: file_hash(arrays) for stem, arrays in files.items()}
    manifest["hashes"] = hashes | {"manifest": manifest_hash(manifest)}
    with draft_folder(folder) as draft:
        _write_manifest(draft, manifest)
        for stem, arrays in files.items():
            path = draft / f"{stem}.safetensors"
            contiguous = {key: np.asarray(array, order="C") for key, array in arrays.items()}
            save_file(contiguous, path, {"build": manifest["fingerprint"]})
            path.chmod((draft / MANIFEST).stat().st_mode)  # safetensors ignores the umask.
    names.register(name, manifest["max_episode_steps"])
    return Build(name, folder, manifest)


def annotate(build: Build, notes: Notes) -> Build:
    """Record new names, or a new path of the same logs or labels. The caller must hold the lock."""
    manifest = build.stored_manifest | notes
    if manifest == build.stored_manifest:
        return build
    _write_manifest(build.folder, manifest)
    return Build(build.name, build.folder, manifest)


def note_check(build: Build, run: Path) -> None:
    """Record that a run has a blind check, so that `--update` finds its answers."""
    with locked(build.folder):
        if now := find_build(build.name):
            runs = [*now.manifest.get("checked_runs", ()), str(run.expanduser().resolve())]
            annotate(now, {"checked_runs": [*dict.fromkeys(runs)]})


def remove_build(name: str) -> None:
    """Delete a build, even a damaged one, and its Minari dataset. Logs and label files stay.

    Args:
        name: The build's name.

    Raises:
        LeaseError: If there is no such build.
    """
    folder = build_folder(name)
    with locked(folder):
        recover_folder(folder)
        if not folder.exists():
            raise LeaseError(f"There is no build {name!r}. `lease list` shows the builds.")
        remove_dataset(name)
        remove_folder(folder)
    names.unregister(name)
