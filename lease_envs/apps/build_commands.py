"""The commands that make and manage builds. Each imports its work only when it runs."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.options import import_function
from lease_envs.data.options import ReadOptions
from lease_envs.learning.settings import PRESETS, Settings

Name = Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="NAME")]
ReadFlags = Annotated[ReadOptions, tyro.conf.arg(name=""), tyro.conf.OmitArgPrefixes]
"""In a command's dataclass: `read: ReadFlags = field(default_factory=ReadOptions)`."""


@dataclass
class Inspect:
    """Say what is understood of some logs: episodes, rate, cameras and channels."""

    data: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="DATA")]
    """Files, a folder or a Minari id."""
    read: ReadFlags = field(default_factory=ReadOptions)

    def run(self) -> None:
        from lease_envs.data.loading import load_dataset
        from lease_envs.data.roles.finding import find_roles
        from lease_envs.data.summary import describe_logs

        print(describe_logs(find_roles(load_dataset(self.data, self.read))))


@dataclass
class Build:
    """Learn dynamics and a reward; make the env LEASE-NAME and the dataset lease/NAME-v0."""

    name: Name
    """A task, for its default recipe, or a name of your own."""
    task: str | None = None
    """Adds this task's simulator, termination rule and reference scores."""
    source: Literal["bundled", "d4rl"] | None = None
    """The task's data: recorded from our policies, or the paper's files."""
    dataset: tuple[str, ...] = ()
    """Your own logs: files, a folder or a Minari id. `lease inspect` shows how they are read."""
    labels: tuple[Path, ...] = ()
    """Your own comparisons: CSV files or a Uni-RLHF folder. With --update, also checked runs."""
    teacher: str | None = None
    """A function that labels in your place, as module:function."""
    preset: Literal["fast", "paper"] = "fast"
    """The settings that other flags override."""
    replace: bool = False
    """Overwrite a build of this name."""
    update: bool = False
    """Add --labels, newer logs with --dataset, or else its runs' checks to this build."""
    device: str | None = None
    """Where networks train. By default CUDA where present. A build opens on any device."""
    watch: str | None = None
    """Not for a build: see `lease rank`."""
    read: ReadFlags = field(default_factory=ReadOptions)
    settings: Annotated[Settings, tyro.conf.arg(name=""), tyro.conf.OmitArgPrefixes] = PRESETS[
        "fast"
    ]

    def run(self) -> None:
        from lease_envs.builds.pipeline import build, refuse_camera
        from lease_envs.builds.summary import describe

        refuse_camera(self.watch)
        if self.update:
            print(describe(self._updated()))
            return
        labels: Any = self.labels[0] if len(self.labels) == 1 else self.labels or None
        dataset = self.dataset[0] if len(self.dataset) == 1 else self.dataset or None
        built = build(
            self.name,
            dataset,
            labels,
            self.task,
            source=self.source,
            read=self.read,
            teacher=import_function(self.teacher),
            replace=self.replace,
            device=self.device,
            preset=self.preset,
            **self.settings.flat(),
        )
        print(describe(built))

    def _updated(self) -> Any:
        from lease_envs.builds.pipeline import update_build

        added = Build(self.name, dataset=self.dataset, labels=self.labels, device=self.device)
        read = self.read if self.dataset else ReadOptions()
        if self != replace(added, update=True, read=read):
            raise LeaseError(
                "--update keeps the build's settings, so it takes only --labels and --dataset. To "
                "change more, repeat the whole command with --replace."
            )
        labels = self.labels or None
        return update_build(self.name, labels, self.device, dataset=self.dataset or None, read=read)


@dataclass
class Export:
    """Write a build's Minari dataset and any missing guide again, or its rewards as a table."""

    name: Name
    rewards: Path | None = None
    """A .parquet or .csv file for each logged step's reward, uncertainty and episode weight."""

    def run(self) -> None:
        from lease_envs.builds.build import load_build
        from lease_envs.builds.export import export_dataset
        from lease_envs.builds.names import dataset_id
        from lease_envs.builds.reward_table import export_rewards

        build = load_build(self.name)
        if self.rewards:
            rows = export_rewards(build, self.rewards.expanduser())
            print(f"Wrote the learned rewards of {rows:,} steps to {self.rewards}")
            return
        if build.reward_doubt:
            warn(build.reward_doubt)
        folder = export_dataset(build, again=True)
        build.guidance_on(None)
        print(f"Wrote {dataset_id(self.name)} (source: {build.manifest['source']}) to {folder}")


@dataclass
class List:
    """List the builds and the tasks."""

    def run(self) -> None:
        from lease_envs.builds.summary import listing

        print(listing())


@dataclass
class Show:
    """Say what a build was made from and what it learned."""

    name: Name

    def run(self) -> None:
        from lease_envs.builds.build import load_build
        from lease_envs.builds.summary import describe

        print(describe(load_build(self.name)))


@dataclass
class Remove:
    """Delete a build and its Minari dataset. Your data and label files stay."""

    name: Name

    def run(self) -> None:
        from lease_envs.builds.store import remove_build

        remove_build(self.name)
        print(f"Removed {self.name}.")


COMMANDS = {
    "inspect": Inspect,
    "build": Build,
    "export": Export,
    "list": List,
    "show": Show,
    "remove": Remove,
}
