"""Putting a build into the store, and taking one out."""

import json
from collections.abc import Mapping
from importlib.metadata import version

import numpy as np
from safetensors.numpy import save_file

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import draft_folder, fingerprint, locked, recover_folder, remove_folder
from lease_envs.builds import names
from lease_envs.builds.build import Build
from lease_envs.builds.export import remove_dataset
from lease_envs.builds.manifest import BUILD_FORMAT, Contents, Manifest
from lease_envs.builds.names import MANIFEST, build_folder

Files = Mapping[str, Mapping[str, np.ndarray]]
"""Arrays by name, for each file's stem."""

_LEARNED = ("dynamics", "termination", "reward_selected")


def write_build(name: str, contents: Contents, files: Files) -> Build:
    """Write aside, then rename into place. The caller holds the folder's lock."""
    folder = build_folder(name)
    learned = [array for stem in _LEARNED for _, array in sorted(files.get(stem, {}).items())]
    manifest: Manifest = {
        **contents,
        "format": BUILD_FORMAT,
        "fingerprint": fingerprint(contents["inputs_fingerprint"], *learned),
        "files": sorted(files),
        "versions": {package: version(package) for package in ("lease-rl", "numpy", "torch")},
    }
    with draft_folder(folder) as draft:
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2, allow_nan=False) + "\n")
        for stem, arrays in files.items():
            path = draft / f"{stem}.safetensors"
            contiguous = {key: np.asarray(array, order="C") for key, array in arrays.items()}
            save_file(contiguous, path, {"build": manifest["fingerprint"]})
            path.chmod((draft / MANIFEST).stat().st_mode)  # safetensors ignores the umask.
    names.register(name, manifest["max_episode_steps"])
    return Build(name, folder, manifest)


def remove_build(name: str) -> None:
    """Delete a build, even a damaged one, and the dataset exported under its name."""
    folder = build_folder(name)
    with locked(folder):
        recover_folder(folder)
        if not folder.exists():
            raise LeaseError(f"There is no build {name!r}. `lease list` shows the builds.")
        remove_dataset(name)
        remove_folder(folder)
    names.unregister(name)
