"""Converting the builds of earlier releases to the current layout, in memory, as they are loaded.

No other code knows of an older build format. Each conversion is triggered by what a file lacks and
not by its version, because `Refiner.save` and `--update` used to copy old entries into new builds.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from lease_envs.base.arrays import Arrays, from_named_arrays
from lease_envs.base.files import fingerprint
from lease_envs.builds.manifest import LEARNED, build_fingerprint, file_hash, manifest_hash
from lease_envs.data.channels import Channels, numbered
from lease_envs.data.features import Features
from lease_envs.data.readers.minari import described_channels
from lease_envs.data.stepping import NO_ROW
from lease_envs.data.transitions import STORED_FIELDS
from lease_envs.feedback.preferences import Preferences
from lease_envs.rewards.endings import BY_TRANSFORM
from lease_envs.settings import Settings
from lease_envs.tasks.table import TASKS

Stored = Mapping[str, Any]
"""A manifest.json of any release, as it is on disk."""
Read = Callable[[str], Arrays]
"""Reads one of the build's array files by its stem."""

_IMPLIED_SETTINGS = {"structure": "stated"}
"""How builds behaved before these settings existed."""
_FORMAT_1_DEFAULTS = {
    "dynamics_members": 7,
    "dynamics_depth": 4,
    "dynamics_width": 200,
    "dynamics_steps": 3000,
    "dynamics_batch_size": 256,
    "cloning_steps": 2000,
    "refinement": "lease",
    "reward_transform": "positive",
}
_LISTED_SUSPECTS = 10
"""The first release kept only this many of the suspected label mistakes."""


def upgraded_manifest(stored: Stored, read: Read) -> Any:
    """Return the manifest with every entry that a new build has."""
    manifest = deepcopy(dict(stored))
    settings = Settings().flat() | _IMPLIED_SETTINGS | manifest["settings"]
    settings.pop("check_refinement", None)  # It concerned refinement of the Bayesian reward.
    settings.pop("dynamics_unroll", None)
    manifest["settings"] = settings
    if "overrides" not in manifest:
        task = TASKS.get(manifest["task"])
        usual = asdict(task.iql) if task else {}
        manifest["overrides"] = [name for name, value in usual.items() if settings[name] != value]
    manifest.setdefault("read", manifest.get("location", {}).get("options", {}))
    manifest["labels"].setdefault("imagined", 0)
    for transform in manifest["transforms"].values():
        transform.setdefault("keep_widths", [])
    if "channels" not in manifest.get("description", {}):
        manifest["description"] = _description(manifest.get("description"), read("env"))
    channels = Channels.from_record(manifest["description"]["channels"])
    if "structure" not in manifest:
        manifest["structure"] = _structure(manifest, channels)
    _upgrade_results(manifest["results"], len(channels.readings))
    return manifest


def _description(stored: Stored | None, env: Arrays) -> dict[str, Any]:
    """The second release stored the channels' names without roles, and the first no names."""
    description = {
        "observation_names": [*numbered("observation", env["start_states"].shape[1])],
        "action_names": [*numbered("action", len(env["action_low"]))],
        "observation_keys": {},
        "discrete": False,
        "rate": None,
        "cameras": [],
        "format": "arrays",
        "simulator": {},
        **(stored or {}),
    }
    channels = described_channels(description)
    channels = channels.with_action_limits(env["action_low"], env["action_high"])
    return description | {"channels": replace(channels, memory=0).record()}


def _structure(manifest: Stored, channels: Channels) -> dict[str, Any]:
    """The reward saw the raw readings and actions, and its transform implied why episodes end."""
    ending = "success" if manifest["settings"]["reward_transform"] == "negative" else "failure"
    source = BY_TRANSFORM
    if manifest["results"]["termination"]["rule"] == "none":
        ending = "none"
        source = "the logs"
    return {
        "reward_features": [[*feature] for feature in Features.plain(channels).listed],
        "piece_length": None,
        "ending": ending,
        "ending_source": source,
    }


def _upgrade_results(results: dict[str, Any], reading_count: int) -> None:
    for score in results["cross_validation"].values():
        score.setdefault("independent", float(score["decided"]))
    for row in results["main_inputs"]:
        if "column" not in row:  # It has only a name such as observation[5].
            kind, _, number = row["input"].removesuffix("]").partition("[")
            row["column"] = int(number) + (reading_count if kind == "action" else 0)
    suspects = results.get("suspected_mistakes", [])
    if len(suspects) == _LISTED_SUSPECTS and "length" not in suspects[0]:
        results["suspects_truncated"] = True


def upgraded_arrays(stem: str, arrays: Arrays, read: Read) -> Arrays:
    """Return one file's arrays with every entry that a new build has."""
    if stem != "env" or "start_rows" in arrays:
        return arrays
    dynamics = read("dynamics")  # Every channel was predicted, so these bounds cover them all.
    return arrays | {
        "start_rows": np.full(len(arrays["start_states"]), NO_ROW),
        "observation_low": dynamics["low"],
        "observation_high": dynamics["high"],
    }


def guide_starts(guide: Arrays, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the guided env's start states and their rows. Format 1 stored only the states."""
    if "start_rows" in guide:
        return observations[guide["start_rows"]], guide["start_rows"]
    return guide["starts"], np.full(len(guide["starts"]), NO_ROW)


def former_defaults(stored: Stored) -> set[str]:
    """Name the settings that are newer than the build, or whose default has changed since.

    The command that made the build still reuses it, as long as it does not set one of these.
    """
    settings = stored["settings"]
    names = Settings().flat().keys() - settings.keys()
    if settings["model"] == "bayesian" and "check_refinement" in settings:
        names.add("refinement")  # Any setting of refinement used to turn it on for this model.
    if stored["format"] == 1:
        names |= {name for name, value in _FORMAT_1_DEFAULTS.items() if settings[name] == value}
    return names


def manifest_is_intact(stored: Any) -> bool:
    """Compare the manifest with its hash. The first release stored none."""
    if "hashes" not in stored:
        return True
    if "structure" in stored:
        return stored["hashes"].get("manifest") == manifest_hash(stored)
    parts = [stored[key] for key in ("task", "transforms", "max_episode_steps", "files")]
    discrete = stored.get("description", {}).get("discrete", False)
    return stored["hashes"].get("manifest") == fingerprint(*parts, discrete)


def file_is_intact(stored: Any, stem: str, arrays: Arrays, read: Read) -> bool:
    """Compare a file with its hash or, for the first release, with a fingerprint that covers it."""
    if "hashes" in stored:
        return stored["hashes"].get(stem) == file_hash(arrays)
    if stem in LEARNED:
        files = {other: arrays if other == stem else read(other) for other in LEARNED}
        return build_fingerprint(stored, files) == stored["fingerprint"]
    if stem == "transitions":
        found = fingerprint(*(arrays[name] for name in STORED_FIELDS))
        return found == stored["data"]["fingerprint"]
    if stem == "labels":
        found = from_named_arrays(Preferences, arrays).fingerprint
        return found == stored["labels"]["fingerprint"]
    return True
