"""Whether a stored build can be reused for some inputs, and which of its notes they update."""

from dataclasses import replace

import numpy as np

from lease_envs.base.options import flag
from lease_envs.builds.build import Build
from lease_envs.builds.inputs import BuildInputs
from lease_envs.builds.learning import completed, places
from lease_envs.builds.logs import describe_data, says_nothing
from lease_envs.builds.manifest import Notes
from lease_envs.builds.migration import former_defaults
from lease_envs.data.channels import Channel, Channels
from lease_envs.rewards.endings import BY_TRANSFORM, TRANSFORMS
from lease_envs.settings import Settings


def _stated(channels: Channels) -> object:
    stated = channels.as_stated()
    return stated.behaviour(), stated.settled


def differences(
    built: Build, inputs: BuildInputs, overrides: list[str], preset: Settings
) -> list[str]:
    """Name every input that differs from the stored build's. If there is none, it can be reused."""
    old = built.manifest
    new = inputs.origin()
    settings = completed(inputs.settings, built.data, built.piece_length)
    if built.ending.source != BY_TRANSFORM:
        settings = settings.filled(reward_transform=TRANSFORMS[built.ending.reason])
    changed = {key for key, value in settings.flat().items() if old["settings"][key] != value}
    defaults = preset.for_task(inputs.task).flat()
    unset = {key for key, value in inputs.settings.flat().items() if value == defaults[key]}
    changed -= unset & former_defaults(built.stored_manifest)
    if "overrides" in built.stored_manifest:
        changed |= {*old["overrides"]} ^ {*overrides}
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
    """Return new channel names, or a new path of the same logs or labels. Unnamed logs erase no
    names."""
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
