"""`build`: from data and labels to a stored build, its env id and its Minari dataset."""

import contextlib
import dataclasses
from dataclasses import asdict
from typing import Any

import numpy as np

from lease_envs.base.arrays import named_arrays
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint, locked, recover_folder
from lease_envs.base.options import flag
from lease_envs.builds import names
from lease_envs.builds.build import Build, find_build, read_build
from lease_envs.builds.export import check_id_is_free, export_dataset
from lease_envs.builds.inputs import BuildInputs, LabelsLike, choose_task_and_source, resolve
from lease_envs.builds.names import build_folder, build_names
from lease_envs.builds.store import Files, write_build
from lease_envs.data.loading import DatasetLike
from lease_envs.data.transitions import STORED_FIELDS
from lease_envs.feedback.teacher import Teacher
from lease_envs.learning.algorithm import cloned_rollouts, measure, refine
from lease_envs.learning.dynamics import Dynamics, Termination
from lease_envs.learning.dynamics_training import fit_dynamics, fit_termination
from lease_envs.learning.rewards.fitting import pretrain
from lease_envs.learning.rewards.reward import Reward
from lease_envs.learning.settings import PRESETS, Settings, preset_settings
from lease_envs.learning.world import WorldModel
from lease_envs.tasks.table import TASKS, never_ends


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
    **settings: Any,
) -> Build:
    """Learn dynamics and a reward, and publish them as `LEASE-{name}-v0` and `lease/{name}-v0`.

    Args:
        name: A task's own name means its default recipe. Other inputs need another name.
        dataset: Anything that `load_dataset` takes. By default the task's `source`.
        labels: A CSV file, a Uni-RLHF folder, or what `load_preferences` returned. By default
            the source's labels, or a scripted teacher's.
        task: Adds a simulator, a termination rule and reference scores.
        source: `bundled` or `d4rl`.
        teacher: Labels in place of the data's rewards. It maps a segment's observations [L, O]
            and actions [L, A] to rewards [L], or to one score.
        preset: `fast` or `paper`.
        replace: Overwrite a build of this name. Without it, the same inputs reuse the build and
            other inputs are refused.
        settings: Any field of the preset, such as `seed` or `num_labels`.

    Returns:
        The build, with its `folder`, its `manifest` and its `reward`.
    """
    folder, chosen = build_folder(name), preset_settings(preset, **settings)
    found_task, source = choose_task_and_source(name, task, source, dataset is not None)
    if name in TASKS and not (
        (found_task, source) == (TASKS[name], TASKS[name].default_source)
        and labels is None
        and teacher is None
        and chosen == PRESETS["fast"]
    ):
        raise LeaseError(
            f"{name} always means that task's default recipe. For other data, labels or settings, "
            f"choose another name: `lease build my-{name} --task {name} ...`."
        )
    with locked(folder):
        recover_folder(folder)
        check_id_is_free(name)
        built = None if replace else find_build(name)
        inputs = resolve(found_task, source, dataset, labels, teacher, chosen)
        if built is None:
            built = write_build(name, *_learn(name, inputs))
        elif built.manifest["inputs_fingerprint"] != inputs.fingerprint:
            raise LeaseError(
                f"The build {name} exists with other inputs ({_differences(built, inputs)}). "
                "Pass --replace to overwrite it, or choose another name."
            )
        del inputs  # The export reads the stored transitions; one copy in memory is enough.
        built.world()  # A damaged build must not pass as reused.
        names.register(name, built.max_episode_steps)
        export_dataset(built)
    return Build(name, folder, built.manifest)


def _differences(built: Build, inputs: BuildInputs) -> str:
    old, new = built.manifest, inputs.manifest()
    parts = [k for k in ("data", "labels") if old[k]["fingerprint"] != new[k]["fingerprint"]]
    parts += ["--task"] * (old["task"] != new["task"])
    parts += [flag(k) for k, value in new["settings"].items() if old["settings"].get(k) != value]
    return ", ".join(parts) or "held-out labels, or a run's refinement"


def _transform(reward: Reward) -> dict[str, float]:
    return {"scale": reward.scale, "offset": reward.offset}


def _learn(name: str, inputs: BuildInputs) -> tuple[dict[str, Any], Files]:
    """Algorithm 1 with a cloned policy. Returns the manifest and the files of the build."""
    data, settings = inputs.data, inputs.settings
    pretrained = pretrain(data, inputs.train.segments(data), settings)
    dynamics, dynamics_record = obtain_dynamics(name, inputs)
    termination, termination_record = obtain_termination(inputs, dynamics)
    rule = inputs.task.robot.terminated if inputs.task else termination or never_ends
    world = WorldModel(dynamics, pretrained, rule, data.action_low, data.action_high)
    generated = None if settings.refinement == "fewer" else cloned_rollouts(world, data, settings)
    refined = refine(pretrained, data, inputs.train, generated, settings)

    stored = {"pretrained": pretrained, "selected": refined.selected}
    measured = stored | ({"refined": refined.update.reward} if refined.update else {})
    results = {"dynamics": dynamics_record, "termination": termination_record, **refined.results}
    manifest = inputs.manifest() | {
        "transforms": {which: _transform(reward) for which, reward in stored.items()},
        "results": results | measure(measured, data, inputs.test, settings),
    }
    records = {
        "labels": inputs.train,
        "test_labels": inputs.test,
        "dynamics": dynamics,
        "termination": termination,
        "verdicts": refined.update.pseudo if refined.update else None,
        **{f"reward_{which}": reward.model for which, reward in stored.items()},
    }
    files = {stem: dict(named_arrays(item)) for stem, item in records.items() if item is not None}
    files["transitions"] = {field: getattr(data, field) for field in STORED_FIELDS}
    files["env"] = {
        "start_states": data.observations[data.episode_starts],
        "action_low": data.action_low,
        "action_high": data.action_high,
    }
    if data.rewards is not None:
        files["true_rewards"] = {"rewards": data.rewards}
    return manifest, files


def check_name_is_free(name: str, replace: bool) -> None:
    """Refuse a name under which a run's refined reward cannot be saved."""
    if name in TASKS or (build_folder(name).exists() and not replace):
        raise LeaseError(f"The name {name} is taken by a task or a build. Choose another.")
    check_id_is_free(name)


def save_refined(
    name: str,
    base: Build,
    reward: Reward,
    settings: Settings,
    record: dict[str, Any],
    replace: bool,
) -> Build:
    """Store `base` under a new name, with the reward that a run refined."""
    files: dict[str, dict[str, np.ndarray]] = {
        stem: base.arrays(stem) for stem in base.manifest["files"] if stem != "verdicts"
    }
    files["reward_selected"] = dict(named_arrays(reward.model))
    data = dataclasses.replace(base.data, rewards=base.true_rewards)
    rewards = {"pretrained": base.pretrained, "refined": reward, "selected": reward}
    results = base.manifest["results"] | measure(rewards, data, base.test_preferences, settings)
    results["refinement"] = record | {
        "selected": "refined" if record["pairs_kept"] else "pretrained",
        "during_a_run_on": base.name,
    }
    results["cross_validation"] = {
        k: score for k, score in results["cross_validation"].items() if k == "pretrained"
    }
    manifest = base.manifest | {
        "inputs_fingerprint": fingerprint(base.fingerprint, dataclasses.asdict(settings)),
        "settings": dataclasses.asdict(settings),
        "transforms": base.manifest["transforms"] | {"selected": _transform(reward)},
        "results": results,
    }
    with locked(build_folder(name)):
        check_name_is_free(name, replace)
        built = write_build(name, manifest, files)
        export_dataset(built)
    return built


def obtain_dynamics(name: str, inputs: BuildInputs) -> tuple[Dynamics, dict[str, Any]]:
    """Train the dynamics, unless the store holds them.

    The build being replaced passes on its own if the data and their settings are unchanged.
    Another build does if the seed is the same too, when training would only repeat it.
    """
    settings = inputs.settings
    own = {key: value for key, value in asdict(settings).items() if key.startswith("dynamics_")}
    key = fingerprint(inputs.data.fingerprint, own)
    for other in sorted(build_names(), key=lambda other: other != name):
        with contextlib.suppress(LeaseError):  # An unreadable build has nothing to pass on.
            build = read_build(other)
            record = build.manifest["results"]["dynamics"]
            if record["key"] == key and (other == name or record["seed"] == settings.seed):
                return build.dynamics, record
    dynamics, record = fit_dynamics(inputs.data, settings, settings.stream("dynamics"))
    return dynamics, record | {"key": key, "seed": settings.seed}


def obtain_termination(
    inputs: BuildInputs, dynamics: Dynamics
) -> tuple[Termination | None, dict[str, Any]]:
    if inputs.task is not None:
        return None, {"rule": "task"}
    return fit_termination(inputs.data, dynamics, inputs.settings.stream("termination"))
