"""A stored build's inputs, with more labels or more logs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lease_envs.base.errors import LeaseError, warn
from lease_envs.builds.build import Build
from lease_envs.builds.checks import checks_of_run, is_run
from lease_envs.builds.inputs import BuildInputs
from lease_envs.builds.logs import locate
from lease_envs.builds.new_logs import read_new_logs, stored_options
from lease_envs.data.extending import extended
from lease_envs.data.loading import DatasetLike, source_paths
from lease_envs.data.options import ReadOptions
from lease_envs.data.transitions import FAILED
from lease_envs.feedback.imagined import ImaginedLabels
from lease_envs.feedback.loading import LabelPaths, describe_source, label_paths, load_preferences
from lease_envs.feedback.pairs import Preferences
from lease_envs.learning.rewards.endings import BY_TRANSFORM, TRANSFORMS
from lease_envs.learning.rewards.fitting import check_labels

MoreLabels = LabelPaths | Preferences | ImaginedLabels


def stored_inputs(built: Build) -> BuildInputs:
    manifest = built.manifest
    settings = built.settings
    reason, source = built.ending
    is_derived = source != BY_TRANSFORM and settings.reward.reward_transform == TRANSFORMS[reason]
    if is_derived and "structure" in manifest:
        settings = settings.updated(reward_transform=None)  # What is added may give another reason.
    channels = built.channels
    if not channels.memory and "memory" not in channels.settled:
        channels = replace(channels, memory=None)  # More labels may mind an action's change.
    return BuildInputs(
        task=built.task,
        source=manifest["source"],
        data=replace(built.data, channels=channels, rewards=built.true_rewards),
        train=built.preferences,
        test=built.test_preferences,
        imagined=built.imagined_labels,
        settings=settings,
        data_origin=manifest["data"]["origin"],
        label_origin=manifest["labels"]["origin"],
        location=manifest.get("location"),
        read=stored_options(built),
        label_files=tuple(map(Path, manifest.get("label_files", ()))),
    )


def with_more_logs(
    inputs: BuildInputs, built: Build, dataset: DatasetLike, read: ReadOptions
) -> BuildInputs:
    new = read_new_logs(built, dataset, read)
    fixed_limits = bool(inputs.task or inputs.read.action_low or inputs.read.action_high)
    data = extended(inputs.data, new, fixed_limits=fixed_limits)
    if data is inputs.data:
        return inputs
    paths = source_paths(dataset)
    location = None
    if inputs.location and paths:
        location = locate([*inputs.location["paths"], *paths], inputs.read, data)
    return replace(
        inputs,
        data=data.ending_in(FAILED) if inputs.task else data,
        data_origin=f"{inputs.data_origin}; then {paths[0].name if paths else 'data in memory'}",
        location=location,
    )


def checked_runs(built: Build) -> list[Path]:
    """The runs that were checked on this build, and are still there."""
    runs = [run for run in map(Path, built.manifest.get("checked_runs", ())) if is_run(run)]
    if not runs:
        raise LeaseError(
            "--update adds labels or logs to a build. Name their files with --labels or --dataset."
        )
    return runs


def with_more_labels(inputs: BuildInputs, labels: MoreLabels) -> BuildInputs:
    """A run among the paths stands for its checks."""
    if isinstance(labels, ImaginedLabels):
        return _with_imagined(inputs, [labels])
    if isinstance(labels, Preferences):
        return _with_logged(inputs, labels.on(inputs.data), ["labels in memory"])
    paths = label_paths(labels)
    checks = [check for path in filter(is_run, paths) for check in checks_of_run(path)]
    channels = inputs.data.input_names
    inputs = _with_imagined(inputs, [check.in_order_of(channels).labels for check in checks])
    if not (files := [path.resolve() for path in paths if not is_run(path)]):
        return inputs
    origins = [describe_source(file) for file in files if file not in inputs.label_files]
    given = load_preferences(files, inputs.data)
    names = [file.name for file in inputs.label_files]
    train = inputs.train
    for file in files:
        if file in inputs.label_files and names.count(file.name) == 1:
            train = train.without_withdrawn(file.name, given)
    if withdrawn := len(inputs.train) - len(train):
        warn(f"The files no longer hold {withdrawn} of the build's labels, so those are taken out.")
    inputs = _with_logged(replace(inputs, train=train), given, origins)
    return replace(inputs, label_files=tuple(dict.fromkeys([*inputs.label_files, *files])))


def _with_imagined(inputs: BuildInputs, parts: Sequence[ImaginedLabels]) -> BuildInputs:
    imagined = inputs.imagined
    for part in parts:
        if len(part) and part.steps.shape[-1] != len(inputs.data.input_names):
            raise LeaseError("The check is of other channels. Add it to the build it was made on.")
        imagined = imagined.merged(part)
    return replace(inputs, imagined=imagined)


def _with_logged(inputs: BuildInputs, given: Preferences, origins: list[str]) -> BuildInputs:
    # A label that the build holds out must not come back in as a training label.
    held_out = set(_clips(inputs.test))
    given = given[np.array([clips not in held_out for clips in _clips(given)], bool)]
    check_labels(train := inputs.train.merged(given))
    return replace(
        inputs,
        train=train,
        settings=inputs.settings.updated(num_labels=len(train)),
        label_origin=", ".join(dict.fromkeys([inputs.label_origin, *origins])),
    )


def _clips(pairs: Preferences) -> list[frozenset[tuple[int, int]]]:
    """The first row and the length of each label's clips."""
    starts = zip(pairs.first[:, :1].ravel(), pairs.second[:, :1].ravel(), strict=True)
    return [
        frozenset(zip(*pair, strict=True))
        for pair in zip(starts, pairs.side_lengths.T, strict=True)
    ]
