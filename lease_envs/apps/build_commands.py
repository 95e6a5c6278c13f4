"""The commands that make and manage builds. Each imports its work only when it runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from lease_envs.base.options import import_function
from lease_envs.learning.settings import PRESETS, Settings

Name = Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="NAME")]


@dataclass
class Build:
    """Learn dynamics and a reward; make the env LEASE-NAME and the dataset lease/NAME-v0."""

    name: Name
    """A task, for its default recipe, or a name of your own."""
    task: str | None = None
    """Adds this task's simulator, termination rule and reference scores."""
    source: Literal["bundled", "d4rl"] | None = None
    """The task's data: recorded from our policies, or the paper's files."""
    dataset: str | None = None
    """Your own data: a Minari id or folder, or an HDF5 or NPZ file."""
    labels: Path | None = None
    """Your own comparisons: a CSV file or a Uni-RLHF folder."""
    teacher: str | None = None
    """A function that labels in your place, as module:function."""
    preset: Literal["fast", "paper"] = "fast"
    """The settings that other flags override."""
    replace: bool = False
    """Overwrite a build of this name."""
    settings: Annotated[Settings, tyro.conf.arg(name=""), tyro.conf.OmitArgPrefixes] = PRESETS[
        "fast"
    ]

    def run(self) -> None:
        from lease_envs.builds.pipeline import build
        from lease_envs.builds.summary import describe

        built = build(
            self.name, self.dataset, self.labels, self.task, source=self.source,
            teacher=import_function(self.teacher), replace=self.replace,
            preset=self.preset, **self.settings.flat(),
        )  # fmt: skip
        print(describe(built))


@dataclass
class Export:
    """Write a build's Minari dataset again."""

    name: Name

    def run(self) -> None:
        from lease_envs.builds.build import load_build
        from lease_envs.builds.export import export_dataset
        from lease_envs.builds.names import dataset_id

        build = load_build(self.name)
        folder = export_dataset(build, again=True)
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


COMMANDS = {"build": Build, "export": Export, "list": List, "show": Show, "remove": Remove}
