"""Updating a stored build with more labels or more logs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.files import locked, recover_folder
from lease_envs.base.options import flag
from lease_envs.builds.build import Build, load_build
from lease_envs.builds.export import export_dataset
from lease_envs.builds.inputs import BuildInputs, fit_to_task
from lease_envs.builds.learning import learn
from lease_envs.builds.logs import locate
from lease_envs.builds.making import open_with_guide
from lease_envs.builds.names import build_folder
from lease_envs.builds.store import write_build
from lease_envs.data.assembly.actions import with_stated_limits
from lease_envs.data.assembly.joining import extended
from lease_envs.data.loading import OF_THE_BUILD, load_like
from lease_envs.data.options import ReadOptions
from lease_envs.data.roles import ADDING_OPTIONS, ROLE_OPTIONS, with_stated_roles
from lease_envs.data.sources import DatasetLike, source_paths
from lease_envs.data.transitions import Transitions
from lease_envs.evaluation.blind_check import checks_of_run, is_run
from lease_envs.feedback.imagined import ImaginedLabels
from lease_envs.feedback.loading import (
    LabelPaths,
    describe_source,
    label_paths,
    load_preferences,
    warn_of_different_scales,
)
from lease_envs.feedback.preferences import Preferences
from lease_envs.rewards.endings import BY_TRANSFORM, TRANSFORMS
from lease_envs.rewards.fitting import check_labels
from lease_envs.tasks.table import TASKS

MoreLabels = LabelPaths | Preferences | ImaginedLabels

_OF_COLUMNS = {"observations", "actions", "episode", "where", "tag", "value", "hold"}
_OF_COLUMNS |= {"time", "time_format", "time_zone"}
_NAMES = {"observation_names", "action_names"}


def stored_inputs(built: Build) -> BuildInputs:
    manifest = built.manifest
    settings = built.settings
    reason, source = built.ending
    is_derived = source != BY_TRANSFORM and settings.reward.reward_transform == TRANSFORMS[reason]
    if is_derived:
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
    """Add the steps that the build lacks, and apply the roles and limits that `read` states."""
    stated = {name: value for name, value in read.given().items() if name in OF_THE_BUILD}
    options = _with_stated(inputs, stated)
    new = read_new_logs(built, dataset, read)
    new = fit_to_task(new, inputs.task, True, ReadOptions()) if inputs.task else new
    data = extended(inputs.data, new)
    if data is not inputs.data:
        paths = source_paths(dataset)
        location = None
        if inputs.location and paths:
            location = locate([*inputs.location["paths"], *paths], options, data)
        origin = f"{inputs.data_origin}; then {paths[0].name if paths else 'data in memory'}"
        inputs = replace(inputs, data_origin=origin, location=location)
        # The new logs may show other roles, and a dead time that the old ones hid.
        data = replace(data, channels=data.channels.as_stated())
    elif not stated:
        return inputs
    applying = ReadOptions().updated(**{**stated, "keep": options.keep})  # It may bound actions.
    data = with_stated_roles(with_stated_limits(data, options), applying)
    data = fit_to_task(data, inputs.task, True, options) if inputs.task else data
    return replace(inputs, data=data, read=options)


def _with_stated(inputs: BuildInputs, stated: Mapping[str, Any]) -> ReadOptions:
    """Return the build's options with newly stated ones. Limits and effects add to its own."""
    for name in stated.keys() & {*ROLE_OPTIONS} & {*inputs.data.channels.settled}:
        if stated[name] != getattr(inputs.read, name):
            raise LeaseError(
                f"The build was made with other {flag(name)}. To change them, repeat its command "
                "with both logs in --dataset, and --replace."
            )
    added = {
        name: tuple(dict.fromkeys([*getattr(inputs.read, name), *stated.get(name, ())]))
        for name in ADDING_OPTIONS
    }
    return inputs.read.updated(**{**stated, **added})


def checked_runs(built: Build) -> list[Path]:
    """List the runs that have a blind check on this build, and still exist."""
    runs = [run for run in map(Path, built.manifest.get("checked_runs", ())) if is_run(run)]
    if not runs:
        raise LeaseError(
            "--update adds labels or logs to a build. Name their files with --labels or --dataset."
        )
    return runs


def with_more_labels(inputs: BuildInputs, labels: MoreLabels) -> BuildInputs:
    """Add labels to the inputs. A run's folder among the paths stands for its blind checks."""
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
    if len(train.distinct_rating_scales) > 1 and train != inputs.train:
        warn_of_different_scales({"the build": inputs.train, "the new labels": given})
    return replace(
        inputs,
        train=train,
        settings=inputs.settings.updated(num_labels=len(train)),
        label_origin=", ".join(dict.fromkeys([inputs.label_origin, *origins])),
    )


def _clips(pairs: Preferences) -> list[frozenset[tuple[int, int]]]:
    """Return the first row and the length of each label's clips."""
    starts = zip(pairs.first[:, :1].ravel(), pairs.second[:, :1].ravel(), strict=True)
    return [
        frozenset(zip(*pair, strict=True))
        for pair in zip(starts, pairs.side_lengths.T, strict=True)
    ]


def stored_options(build: Build) -> ReadOptions:
    """Return the options with which the build's logs were read."""
    return ReadOptions().updated(**build.manifest["read"])


def read_new_logs(
    build: Build, dataset: DatasetLike, read: ReadOptions, keep_takeovers: bool = False
) -> Transitions:
    """Read newer logs as the build's were read, except where `read` gives another option."""
    unfit: set[str] = set()
    if isinstance(dataset, Transitions):
        unfit = _OF_COLUMNS | _NAMES
    elif isinstance(dataset, Mapping) and "observations" in dataset:
        unfit = set() if build.data.format == "arrays" else _OF_COLUMNS
    options = {name: v for name, v in stored_options(build).given().items() if name not in unfit}
    merged = ReadOptions().updated(**options | read.given())
    return load_like(build.data, dataset, merged, keep_takeovers)


def update_build(
    name: str,
    labels: MoreLabels | None = None,
    device: str | None = None,
    *,
    dataset: DatasetLike | None = None,
    read: ReadOptions | None = None,
    **reading: object,
) -> Build:
    """Learn a build again with more labels or more logs. Its task and settings stay.

    Args:
        name: The build's name.
        labels: Label files, runs that have a blind check, or a check's `labels`. With neither this
            nor `dataset`, the checks that were made on this build.
        device: Where networks train. By default CUDA where present.
        dataset: Newer logs. Without them, the transition model is kept.
        read: How to read them, if that differs from the first logs, and further roles or limits.
        **reading: Fields of `ReadOptions`, for the same purpose.

    Returns:
        The updated build. It is unchanged if nothing was new.

    Raises:
        LeaseError: If the build is a task's default, or the labels or logs do not fit it.
    """
    if name in TASKS:
        raise LeaseError(
            f"{name} always means that task's default recipe. For other labels, choose another "
            f"name: `lease build my-{name} --task {name} --labels FILE`."
        )
    read = (read or ReadOptions()).updated(**reading)
    if dataset is None and (given := read.given()):
        raise LeaseError(f"{flag(min(given))} goes with newer logs. Pass them, or leave it out.")
    with locked(build_folder(name)):
        recover_folder(build_folder(name))
        built = load_build(name)
        inputs = before = stored_inputs(built)
        if dataset is not None:
            inputs = with_more_logs(inputs, built, dataset, read)
        elif labels is None:
            labels = checked_runs(built)
        if labels is not None:
            inputs = with_more_labels(inputs, labels)
        if inputs.fingerprint != before.fingerprint:
            built = _learned_again(built, inputs, device)
        del inputs, before
        export_dataset(built)
        del built
    return open_with_guide(name, device)


def _learned_again(old: Build, inputs: BuildInputs, device: str | None) -> Build:
    contents, files = learn(
        old.name, inputs, overrides=old.manifest["overrides"], device=device, earlier=old
    )

    contents["checked_runs"] = old.manifest.get("checked_runs", [])
    judge = old.derived("judge").stored()
    new = write_build(old.name, contents, files)
    # The judge's model learned from the logs alone, and takes long to train.
    if judge and old.has_states_of(new.data) and new.ending.reason == old.ending.reason:
        new.derived("judge").write(*judge)
    return new
