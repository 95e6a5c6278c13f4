"""Whether a stored build is what some inputs would give, and what of it they may update."""

from dataclasses import replace

import numpy as np

from lease_envs.base.options import flag
from lease_envs.builds.build import Build
from lease_envs.builds.contents import completed, places
from lease_envs.builds.inputs import BuildInputs
from lease_envs.builds.logs import describe_data, says_nothing
from lease_envs.builds.manifest import Notes
from lease_envs.data.channels import Channel, Channels
from lease_envs.learning.rewards.endings import BY_TRANSFORM, TRANSFORMS
from lease_envs.learning.settings import Settings

FORMAT_1_SIZES = {
    "dynamics_members": 7,
    "dynamics_depth": 4,
    "dynamics_width": 200,
    "dynamics_steps": 3000,
    "dynamics_batch_size": 256,
    "cloning_steps": 2000,
}
"""What a build of that format got where the user gave no size."""


def _stated(channels: Channels) -> object:
    stated = channels.as_stated()
    return stated.behaviour(), stated.settled


def differences(
    built: Build, inputs: BuildInputs, overrides: list[str], preset: Settings
) -> list[str]:
    """A setting that is newer than the build differs only if the user changed it."""
    old = built.manifest
    new = inputs.origin()
    settings = inputs.settings.filled(**FORMAT_1_SIZES if old["format"] == 1 else {})
    settings = completed(settings, built.data, built.piece_length)
    if built.ending.source != BY_TRANSFORM:
        settings = settings.filled(reward_transform=TRANSFORMS[built.ending.reason])
    if old["settings"]["refinement"] == "lease":  # That was the default of format 1.
        settings = settings.filled(refinement="lease")
    usual = completed(preset.for_task(inputs.task), built.data, built.piece_length)
    stored = usual.flat() | old["settings"]
    changed = {key for key, value in settings.flat().items() if stored[key] != value}
    changed |= {*old.get("overrides", overrides)} ^ {*overrides}
    if old["data"]["fingerprint"] != new["data"]["fingerprint"]:
        return ["data"]
    same = {
        "labels": old["labels"]["fingerprint"] == new["labels"]["fingerprint"],
        "a check's answers": not len(built.imagined_labels),
        "held-out labels": built.test_preferences == inputs.test,
        "--task": old["task"] == new["task"],
        "roles, limits or memory": _stated(built.channels) == _stated(inputs.data.channels),
        "why episodes end": np.array_equal(built.data.end_reasons, inputs.data.end_reasons),
        "a run's refinement": "during_a_run_on" not in old["results"]["refinement"],
    }
    return [part for part in same if not same[part]] + [*map(flag, sorted(changed))]


def new_notes(built: Build, inputs: BuildInputs) -> Notes:
    """New names, or a new place of the same logs or labels. Names that were given once stay."""
    notes = places(inputs)
    if says_nothing(inputs.data):
        return notes

    def renamed(own: tuple[Channel, ...], given: tuple[Channel, ...]) -> tuple[Channel, ...]:
        return tuple(replace(a, name=b.name, unit=b.unit) for a, b in zip(own, given, strict=True))

    given = inputs.data.channels
    channels = replace(
        built.channels,
        readings=renamed(built.channels.readings, given.readings),
        actions=renamed(built.channels.actions, given.actions),
        keys=given.keys,
    )
    description = describe_data(replace(inputs.data, channels=channels))
    return (
        notes if description == describe_data(built.data) else notes | {"description": description}
    )
