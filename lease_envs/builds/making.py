"""Making a build, or reusing the stored one where its inputs are the same."""

import sys
from dataclasses import asdict, replace

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import locked, recover_folder
from lease_envs.base.options import flag
from lease_envs.builds.build import Build, find_build, load_build
from lease_envs.builds.export import check_id_is_free, dataset_exists, export_dataset
from lease_envs.builds.inputs import BuildInputs, LabelsLike, choose_task_and_source, resolve
from lease_envs.builds.learning import completed, learn, places
from lease_envs.builds.logs import describe_data, says_nothing
from lease_envs.builds.manifest import Notes
from lease_envs.builds.migration import former_defaults
from lease_envs.builds.names import build_folder, dataset_id
from lease_envs.builds.store import annotate, write_build
from lease_envs.data.channels import Channel, Channels
from lease_envs.data.options import OPTION_NAMES, ReadOptions
from lease_envs.data.sources import DatasetLike
from lease_envs.feedback.teacher import Teacher
from lease_envs.rewards.endings import BY_TRANSFORM, TRANSFORMS
from lease_envs.rewards.refinement import warn_of_unrefined_reward
from lease_envs.settings import GENERIC_SELECTION, PRESETS, Settings, preset_settings
from lease_envs.tasks.table import TASKS, Task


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


def refuse_camera(camera: object) -> None:
    if camera is not None:
        raise LeaseError(
            "A build takes no --watch. Its model would have to predict the picture, and its policy "
            "to see it, and both work on the logged channels alone. Log the object's pose as a "
            "channel, or use `lease rank --watch` to choose episodes for a trainer that sees."
        )


def build(
    name: str,
    dataset: DatasetLike | None = None,
    labels: LabelsLike | None = None,
    task: str | None = None,
    *,
    source: str | None = None,
    teacher: Teacher | None = None,
    preset: str = "fast",
    replace: bool = False,
    read: ReadOptions | None = None,
    device: str | None = None,
    **settings: object,
) -> Build:
    """Learn a transition model and a reward, and store them under a name.

    The result is also the Gymnasium env `LEASE-{name}-v0` and the Minari dataset `lease/{name}-v0`.

    Args:
        name: The build's name. A task's own name means that task's default recipe.
        dataset: Anything that `load_dataset` takes. By default the task's `source`.
        labels: Label files, or what `load_preferences` returned. By default the source's labels, or
            a scripted teacher's.
        task: Adds this task's simulator, termination rule and reference scores.
        source: Where a task's data comes from: `bundled` or `d4rl`.
        teacher: A function that labels in a person's place. It maps a segment's observations [L, O]
            and actions [L, A] to rewards [L], or to one score.
        preset: `fast` or `paper`.
        replace: Overwrite a build of this name. Without it, the same inputs reuse the build and
            other inputs are refused.
        read: How to read the dataset, where its format does not say.
        device: Where networks train. By default CUDA where present. A build opens anywhere.
        **settings: Any setting of `Settings`, such as `seed`, or any field of `ReadOptions`.

    Returns:
        The stored build, with its guide.

    Raises:
        LeaseError: If the logs, the labels or a setting are invalid, or the name is taken.

    Examples:
        >>> def teacher(observations, actions):
        ...     return -abs(observations[:, 0] - observations[:, 1])
        >>> columns = {"observations": ["PV", "SP"], "actions": "Valve", "episode": "run"}
        >>> built = build("my-tank", "tank.csv", teacher=teacher, dynamics_steps=50, **columns)
        >>> built.channels.setpoints
        {0: 1}
    """
    refuse_camera(settings.pop("watch", None))
    reading = {key: settings.pop(key) for key in OPTION_NAMES if key in settings}
    read = (read or ReadOptions()).updated(**reading)
    folder = build_folder(name)
    chosen = preset_settings(preset, **settings)
    if chosen.reward.model != "paper" and chosen.refining.refinement not in (None, "fewer"):
        warn_of_unrefined_reward()
    found_task, source = choose_task_and_source(name, task, source, dataset is not None)
    if name in TASKS and not (
        (found_task, source) == (TASKS[name], TASKS[name].default_source)
        and labels is None
        and teacher is None
        and chosen == preset_settings("fast")
        and read == ReadOptions()
    ):
        raise LeaseError(
            f"{name} always means that task's default recipe. For other data, labels or settings, "
            f"choose another name: `lease build my-{name} --task {name} ...`."
        )
    with locked(folder):
        recover_folder(folder)
        check_id_is_free(name)
        built = None if replace else find_build(name)
        inputs = resolve(
            found_task,
            source,
            dataset=dataset,
            labels=labels,
            teacher=teacher,
            settings=chosen,
            read=read,
        )
        overrides = [key for key in asdict(GENERIC_SELECTION) if chosen.flat()[key] is not None]
        if built is None:
            built = write_build(name, *learn(name, inputs, overrides=overrides, device=device))
        elif changed := differences(built, inputs, overrides, PRESETS[preset]):
            raise LeaseError(
                f"The build {name} exists with other inputs ({', '.join(changed)}). "
                "Pass --replace to overwrite it, or choose another name."
            )
        else:
            built.verify()  # A damaged build must not pass as reused.
            built = annotate(built, new_notes(built, inputs))
        del inputs  # The export reads the stored transitions; one copy in memory is enough.
        export_dataset(built)
        del built
    return open_with_guide(name, device)


def open_with_guide(name: str, device: str | None) -> Build:
    """Open a new build and train its guide, now that the rest is safely stored."""
    built = load_build(name)
    built.guidance_on(device)
    return built


def _build_on_first_use(task: Task) -> Build:
    """Make a task's default build without its guide and its judge, which few callers need."""
    with locked(folder := build_folder(task.name)):
        recover_folder(folder)
        check_id_is_free(task.name)
        if built := find_build(task.name):  # Another process has made it meanwhile.
            return built
        print(f"Building {task.name} on first use. Later uses start at once.", file=sys.stderr)
        inputs = resolve(
            task,
            task.default_source,
            dataset=None,
            labels=None,
            teacher=None,
            settings=PRESETS["fast"],
            read=ReadOptions(),
        )
        learned = learn(task.name, inputs, overrides=[], device=None, with_judge=False)
        return write_build(task.name, *learned)


def load_or_build(name: str | Build, fingerprint: str | None = None) -> Build:
    """Open a build as `load_build` does, but build a task that is asked for by name on first
    use."""
    if isinstance(name, Build):
        return name
    if name in TASKS and fingerprint is None and not dataset_exists(name):
        export_dataset(find_build(name) or _build_on_first_use(TASKS[name]))
    elif name in TASKS and fingerprint is None and find_build(name) is None:
        raise LeaseError(
            f"The dataset {dataset_id(name)} is here without its build. Copy the build's folder "
            f"here too, or run `lease build {name}`, which replaces the dataset."
        )
    return load_build(name, fingerprint)
