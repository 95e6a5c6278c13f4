"""A stored build: its folder of JSON and safetensors files, read on demand."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from lease_envs.base.arrays import Model, from_named_arrays
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import require_known_format, whole_folder
from lease_envs.base.options import adapter, check_choice
from lease_envs.builds import migration
from lease_envs.builds.derived import Derived
from lease_envs.builds.logs import source_problem, stored_channels, stored_data
from lease_envs.builds.manifest import (
    BUILD_FORMAT,
    Manifest,
)
from lease_envs.builds.names import MANIFEST, build_folder, build_names, register
from lease_envs.builds.structure import learning_states
from lease_envs.data.channels import Channels
from lease_envs.data.features import Feature, Features
from lease_envs.data.stepping import Stepper
from lease_envs.data.transitions import FAILED, Transitions
from lease_envs.dynamics.ensemble import Dynamics, split_rows
from lease_envs.dynamics.horizon_errors import TEST, HorizonErrors, errors_by_horizon
from lease_envs.dynamics.step_responses import ProcessModel, process_models
from lease_envs.dynamics.termination import Classifier, Ends
from lease_envs.dynamics.world_model import WorldModel
from lease_envs.feedback.imagined import NO_IMAGINED, ImaginedLabels
from lease_envs.feedback.preferences import Preferences
from lease_envs.identify.demonstrations import (
    FORGIVING,
    HUMAN_AUTOCORRELATION,
    residual_autocorrelation,
    shows_contacts,
)
from lease_envs.identify.diagnosis import Problem, problems_of
from lease_envs.policies.guide import Guidance, guide_recipe, train_guide
from lease_envs.policies.policy import Policy
from lease_envs.rewards.endings import Ending
from lease_envs.rewards.reward import MODELS, Reward
from lease_envs.settings import Settings
from lease_envs.tasks.table import TASKS, Task, get_task, never_ends

_NEEDED = (
    "transitions",
    "labels",
    "test_labels",
    "dynamics",
    "reward_pretrained",
    "reward_selected",
    "env",
)


def _damaged(name: str, path: Path, cause: object) -> LeaseError:
    return LeaseError(
        f"The build {name} is damaged: cannot read {path} ({cause}). Copy its folder again, or "
        "repeat its `lease build` command with --replace."
    )


@dataclass(frozen=True)
class Build:
    """A stored build: logs, labels and learned models under one name.

    Get one from `build` or `load_build`. Each part is read from `folder` when it is first used, and
    raises a `LeaseError` if its file is damaged. Reading an attribute never trains.

    Attributes:
        name: The build's name. Its env is `LEASE-{name}-v0` and its dataset `lease/{name}-v0`.
        folder: Where it is stored.
        stored_manifest: manifest.json as it is on disk, in any format. Read `manifest` instead.
    """

    name: str
    folder: Path
    stored_manifest: Any = field(repr=False)

    @cached_property
    def manifest(self) -> Manifest:
        """The entries of manifest.json, in the current format. See docs/formats.md."""
        return migration.upgraded_manifest(self.stored_manifest, self.arrays)

    @property
    def fingerprint(self) -> str:
        """A hash of the inputs and the learned weights. Datasets and runs carry it."""
        return self.stored_manifest["fingerprint"]

    @property
    def max_episode_steps(self) -> int:
        """The env's time limit."""
        return self.manifest["max_episode_steps"]

    @property
    def task(self) -> Task | None:
        """The task that gives it a simulator and reference scores, if it has one."""
        return get_task(self.manifest["task"]) if self.manifest["task"] else None

    @cached_property
    def settings(self) -> Settings:
        """The settings that it was built with, with every default filled in."""
        return Settings().updated(**self.manifest["settings"])

    def _read(self, stem: str) -> dict[str, np.ndarray]:
        if stem not in self.stored_manifest["files"]:
            return {}
        with safe_open(self.folder / f"{stem}.safetensors", "numpy") as file:
            if (file.metadata() or {}).get("build") != self.fingerprint:
                raise OSError("it belongs to another build")
            return file.get_tensors()

    def arrays(self, stem: str) -> dict[str, np.ndarray]:
        """Read and verify the arrays of one file. The result is empty if the build has no such
        file."""
        if stem not in self.stored_manifest["files"]:
            return {}
        try:
            arrays = self._read(stem)
            if not migration.file_is_intact(self.stored_manifest, stem, arrays, self._read):
                raise OSError("its values are not those that were stored")
            return migration.upgraded_arrays(stem, arrays, self._read)
        except (OSError, KeyError, SafetensorError) as error:
            self.require_current()
            raise _damaged(self.name, self.folder / f"{stem}.safetensors", error) from error

    def require_current(self) -> None:
        """Refuse to go on if the build has been replaced or removed since it was opened."""
        now = _stored_build(self.name)
        if now is None or now.fingerprint != self.fingerprint:
            raise LeaseError(
                f"The build {self.name} was {'replaced' if now else 'removed'} while this "
                "process had it open. Start again, or give each build a name of its own."
            )

    def verify(self) -> None:
        """Read every file, and refuse a damaged one."""
        for stem in self.manifest["files"]:
            self.arrays(stem)

    def _record(self, kind: type[Model], stem: str) -> Model:
        return from_named_arrays(kind, self.arrays(stem))

    def _reward(self, which: str) -> Reward:
        model = self._record(MODELS[self.settings.reward.model], f"reward_{which}")
        transform = self.manifest["transforms"][which]
        return Reward(
            model,
            scale=transform["scale"],
            offset=transform["offset"],
            features=self.reward_features,
            keep_widths=tuple(transform["keep_widths"]),
        )

    @cached_property
    def channels(self) -> Channels:
        """The names, roles and limits of the readings and the actions."""
        return stored_channels(self.manifest["description"], self._env)

    @cached_property
    def reward_features(self) -> Features:

        listed = self.manifest["structure"]["reward_features"]
        return Features(self.channels, tuple(map(Feature._make, listed)))

    @property
    def reward_sees_travel(self) -> bool:
        """Whether actuator travel is among the reward's inputs."""
        return any(feature.kind == "travel" for feature in self.reward_features.listed)

    @property
    def piece_length(self) -> int | None:
        return self.manifest["structure"]["piece_length"]

    @cached_property
    def ending(self) -> Ending:
        """Why episodes terminate (`reason`), and what said so (`source`)."""
        structure = self.manifest["structure"]
        return Ending(structure["ending"], structure["ending_source"])

    @property
    def reward_doubt(self) -> str:
        """Why the reward is not to be trusted. Empty if it beat chance in cross-validation."""
        score = self.manifest["results"]["cross_validation"].get("pretrained")
        if score is None:
            return "The reward was not cross-validated: there are too few labels, or --folds was 0."
        if not score["better_than_chance"]:
            return (
                "The labels predict each other no better than chance, so the reward means little."
            )
        return ""

    @cached_property
    def problems(self) -> list[Problem]:
        """What `diagnose` finds in its logs. A task's logs are not diagnosed."""
        return [] if self.task else problems_of(self.data)

    @cached_property
    def holds_demonstrations(self) -> bool:
        """Whether the logs look like a person's, in a task whose episodes do not end in failure."""
        if self.discrete or self.channels.loops or self.ending.reason not in ("none", "success"):
            return False
        if any(problem.kind == "unexcited" and problem.blocks for problem in self.problems):
            return False  # No person's actions follow from the readings as a controller's do.
        return residual_autocorrelation(self.data) > HUMAN_AUTOCORRELATION

    @cached_property
    def horizon_errors(self) -> HorizonErrors:
        """The transition model's errors over many steps of held-out episodes."""
        return errors_by_horizon(self.world, self.states, self.held_out_rows)

    @cached_property
    def model_doubt(self) -> str:
        """Why the transition model is not to be trusted. Empty if it is.

        A task's errors are tested only over one step, since its judge tests whole episodes.
        """
        if blocking := [str(problem) for problem in self.problems if problem.blocks]:
            return " ".join(blocking)
        record = self.manifest["results"]["dynamics"]
        if not record["held_out_error"] < record["no_change_error"]:
            return f"The model is no better than guessing that nothing changes. {TEST}"
        if not self.task and self.horizon_errors.disqualify(self.world):
            return f"{self.horizon_errors.problem} {TEST}"
        if not self.holds_demonstrations:
            return ""
        rows = self.states.spread_rows(5000)
        _, log_variances = self.world.gaussian(
            self.states.observations[rows], self.states.actions[rows]
        )
        return FORGIVING if shows_contacts(log_variances) else ""

    def renamed(self, channels: Channels) -> "Build":
        """Return a view of the build for display, whose channels have the names of `channels`."""
        if channels == self.channels:
            return self
        view = replace(self)
        vars(view).update(channels=channels, data=replace(self.data, channels=channels))
        return view

    @cached_property
    def data(self) -> Transitions:
        """The logs as they were given, without the source's rewards."""
        data = stored_data(self.manifest, self.arrays("transitions"), self.arrays("numbering"))
        return data.ending_in(FAILED) if self.task else data

    @cached_property
    def states(self) -> Transitions:
        """The same rows as the env gives them: with their history, and with long runs cut into
        pieces."""
        return learning_states(self.data, self.piece_length)

    @property
    def discrete(self) -> bool:
        return self.manifest["description"]["discrete"]

    @property
    def source_problem(self) -> str | None:
        """Why the logs cannot be opened again for their video, if that is known without reading
        them."""
        return source_problem(self.manifest.get("location"))

    @property
    def true_rewards(self) -> np.ndarray | None:
        """[N]: the source's own rewards, if it had any. They are only for scoring and control
        runs."""
        return self.arrays("true_rewards").get("rewards")

    @property
    def preferences(self) -> Preferences:
        """The labels that the reward was fitted to."""
        return self._record(Preferences, "labels")

    @property
    def test_preferences(self) -> Preferences:
        """The labels that were held out."""
        return self._record(Preferences, "test_labels")

    @property
    def imagined_labels(self) -> ImaginedLabels:
        """The answers of the blind checks that it has learned from."""
        arrays = self.arrays("imagined_labels")
        return from_named_arrays(ImaginedLabels, arrays) if arrays else NO_IMAGINED

    def has_states_of(self, data: Transitions) -> bool:
        same_roles = data.channels.behaviour() == self.channels.behaviour()
        return same_roles and data.fingerprint == self.manifest["data"]["fingerprint"]

    @cached_property
    def dynamics(self) -> Dynamics:
        return self._record(Dynamics, "dynamics")

    @property
    def evaluation_ensemble(self) -> Dynamics | None:
        """The judge's transition ensemble, if it was trained together with the env's."""
        arrays = self.arrays("judge_dynamics")
        return from_named_arrays(Dynamics, arrays) if arrays else None

    @property
    def held_out_rows(self) -> np.ndarray:
        """The logged steps that the dynamics were not trained on."""
        seed = self.manifest["results"]["dynamics"]["seed"]
        return split_rows(self.states, Settings(seed).stream("dynamics"))[1]

    @cached_property
    def termination(self) -> Classifier | None:
        return self._classifier("termination")

    def _classifier(self, stem: str) -> Classifier | None:
        return self._record(Classifier, stem) if stem in self.manifest["files"] else None

    @cached_property
    def pretrained(self) -> Reward:
        """The reward before any refinement."""
        return self._reward("pretrained")

    @cached_property
    def reward(self) -> Reward:
        """The learned reward, which the env and the dataset use."""
        return self._reward("selected")

    @cached_property
    def _env(self) -> dict[str, np.ndarray]:
        return self.arrays("env")

    @property
    def start_states(self) -> np.ndarray:
        return self._env["start_states"]

    @property
    def start_rows(self) -> np.ndarray:
        return self._env["start_rows"]

    @property
    def spaces(self) -> tuple[Box, Any]:
        """The observation space, and the action space, which is a Box or Discrete."""
        low, high = self._env["action_low"], self._env["action_high"]
        actions: Box | Discrete = Discrete(len(low)) if self.discrete else Box(low, high)
        return Box(self._env["observation_low"], self._env["observation_high"]), actions

    @cached_property
    def world(self) -> WorldModel:
        """The transition model, the reward and the termination rule together."""
        stepper = Stepper(self.channels, self.dynamics.low, self.dynamics.high)
        ends = Ends(
            Features.of_readings(self.channels),
            rule=self.task.robot.terminated if self.task else self.termination or never_ends,
            reason=self.ending.reason,
            failure=self._classifier("failure"),
            longest=self.max_episode_steps,
        )
        replays = self.dynamics.replays is not None
        world = WorldModel(
            stepper=stepper.replaying(self.data) if self.channels.exogenous else stepper,
            dynamics=self.dynamics,
            reward=self.reward,
            ends=ends,
            action_low=self._env["action_low"],
            action_high=self._env["action_high"],
        )
        return world.with_dynamics(self.dynamics, self.states) if replays else world

    @cached_property
    def process_models(self) -> list[ProcessModel]:
        """The model's gain, time constant and dead time, from each actuator to each reading."""
        return process_models(self.world, self.states)

    def derived(self, stem: str) -> Derived:
        return Derived(self.folder / f"{stem}.safetensors", self.fingerprint)

    @cached_property
    def guidance(self) -> Guidance:
        if (arrays := self.derived("guide").read()) is None:
            self.require_current()
            raise LeaseError(
                f"The build {self.name} has no guide: nothing has needed one yet, or the file is "
                f"damaged. Run `lease export {self.name}`, which trains one."
            )
        starts, rows = migration.guide_starts(arrays, self.states.observations)
        return Guidance.of(arrays, self.states, starts, rows)

    def guidance_on(self, device: str | None) -> Guidance:
        """Return `guidance`, after training it on `device` if it is missing.

        An existing guide is never replaced, since the agents that correct it would be meaningless.
        """
        stored = self.derived("guide")
        if "guidance" not in vars(self) and stored.read() is None:
            self.require_current()
            train = partial(train_guide, self.states, self.world, self.settings, device)
            stored.make(train, guide_recipe(self.settings))
        return self.guidance

    @property
    def guide(self) -> Policy:
        """A clone of the good episodes: the base policy of the guided env.

        `guide(observations, corrections)` turns a guided agent's outputs into actions.
        """
        return self.guidance.policy


def _validated(build: Build) -> Build:
    """Raise a `ValueError` if the manifest has wrong types, was edited or is incomplete."""
    manifest = build.manifest
    adapter(Manifest).validate_python(manifest, strict=True)
    if not migration.manifest_is_intact(build.stored_manifest):
        raise ValueError("it was edited")
    missing = {*_NEEDED} - {*manifest["files"]}
    missing |= {"pretrained", "selected"} - {*manifest["transforms"]}
    if missing:
        raise ValueError(f"it does not list {min(missing)}")
    if manifest["max_episode_steps"] < 1:
        raise ValueError("max_episode_steps is below 1")
    try:
        _ = build.settings, build.task
    except LeaseError as error:
        raise ValueError(str(error).partition(" Choose from")[0]) from error
    return build


@contextmanager
def _reading_manifest(name: str, folder: Path) -> Iterator[None]:
    path = folder / MANIFEST
    try:
        yield
    except ValidationError as errors:
        first = errors.errors()[0]
        raise _damaged(name, path, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(name, path, error) from error


def _stored_build(name: str) -> Build | None:
    """Read a build's manifest without converting or validating it."""
    if (folder := whole_folder(build_folder(name))) is None:
        return None
    with _reading_manifest(name, folder):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        require_known_format(manifest["format"], BUILD_FORMAT, folder)
        return Build(name, folder, manifest)


def find_build(name: str) -> Build | None:
    """Open the build `name`, or return None if there is none. A damaged one is refused."""
    if (build := _stored_build(name)) is None:
        return None
    with _reading_manifest(name, build.folder):
        return _validated(build)


def load_build(name: str, fingerprint: str | None = None) -> Build:
    """Open a stored build and register its env. It never trains and never writes.

    Args:
        name: The build's name.
        fingerprint: If it is given, any other build of that name is refused.

    Returns:
        The build.

    Raises:
        LeaseError: If there is no such build, or it is damaged or from a newer release.

    Examples:
        >>> load_build("tank").data.observations.shape
        (3000, 2)
    """
    build = find_build(name)
    if build is None:
        if name not in TASKS:
            check_choice("build or task", name, dict.fromkeys([*build_names(), *TASKS]))
        raise LeaseError(
            f"{name} has not been built. Run `lease build {name}`, or copy its folder here."
        )
    if fingerprint not in (None, build.fingerprint):
        raise LeaseError(
            f"This dataset came from another build than the one now named {name}: their "
            f"fingerprints differ. Run `lease export {name}` to write the current one's."
        )
    register(name, build.max_episode_steps)
    return build
