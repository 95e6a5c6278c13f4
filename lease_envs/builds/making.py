"""Making a build: from logs and labels to a stored folder, an env id and a Minari dataset."""

from dataclasses import asdict

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import locked, recover_folder
from lease_envs.builds.build import Build, find_build, load_build
from lease_envs.builds.export import check_id_is_free, dataset_exists, export_dataset
from lease_envs.builds.inputs import LabelsLike, choose_task_and_source, resolve
from lease_envs.builds.learning import learn
from lease_envs.builds.names import build_folder, dataset_id
from lease_envs.builds.reuse import differences, new_notes
from lease_envs.builds.store import annotate, write_build
from lease_envs.data.loading import DatasetLike
from lease_envs.data.options import OPTION_NAMES, ReadOptions
from lease_envs.feedback.teacher import Teacher
from lease_envs.rewards.refinement import warn_of_unrefined_reward
from lease_envs.settings import GENERIC_SELECTION, PRESETS, preset_settings
from lease_envs.tasks.table import TASKS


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


def load_or_build(name: str | Build, fingerprint: str | None = None) -> Build:
    """Open a build as `load_build` does, but build a task that is asked for by name on first
    use."""
    if isinstance(name, Build):
        return name
    if name in TASKS and fingerprint is None and not dataset_exists(name):
        export_dataset(find_build(name) or build(name))
    elif name in TASKS and fingerprint is None and find_build(name) is None:
        raise LeaseError(
            f"The dataset {dataset_id(name)} is here without its build. Copy the build's folder "
            f"here too, or run `lease build {name}`, which replaces the dataset."
        )
    return load_build(name, fingerprint)
