"""The `lease` command. It parses and prints; each command imports its work only when it runs."""

import os
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from lease_envs.base.errors import LeaseError, plain_errors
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
    settings: Annotated[Settings, tyro.conf.arg(name="")] = field(default_factory=Settings)

    def run(self) -> None:
        from lease_envs.builds.pipeline import build
        from lease_envs.builds.summary import describe

        built = build(
            self.name, self.dataset, self.labels, self.task, source=self.source,
            teacher=_import_function(self.teacher), replace=self.replace, **asdict(self.settings),
        )  # fmt: skip
        print(describe(built))


@dataclass
class Label:
    """Compare clips in a browser. The answers go to a CSV file for `lease build --labels`."""

    name: Name
    """A task or a build, to label its data, or the name that you will build under."""
    task: str | None = None
    """Label this task's data, or draw --dataset as this task's robot."""
    source: Literal["bundled", "d4rl"] | None = None
    """The task's data: recorded from our policies, or the paper's files."""
    dataset: str | None = None
    """Your own data: a Minari id or folder, or an HDF5 or NPZ file."""
    labels: Path | None = None
    """The file to continue or create. By default NAME-labels.csv."""
    segment_length: int = 50
    """Steps in a clip."""
    channels: tuple[str, ...] = ()
    """Values to plot, with titles: "observation[5]=Speed" "action[0]=Hip"."""
    draw: str | None = None
    """A function from an observation to an RGB image, as module:function."""
    host: str = "127.0.0.1"
    """The address to listen on. Anyone who can reach it can see the data and answer."""
    port: int = 8765
    """0 takes any free one."""
    seed: int | None = None
    """Seeds the choice of pairs. By default each start draws afresh."""

    def run(self) -> None:
        from lease_envs.apps.labelling.launch import prepare

        page = prepare(
            self.name, task=self.task, source=self.source, dataset=self.dataset, labels=self.labels,
            segment_length=self.segment_length, chosen_channels=self.channels,
            draw=_import_function(self.draw), host=self.host, seed=self.seed,
        )  # fmt: skip
        server = page.listen(self.host, self.port)
        host = f"[{self.host}]" if ":" in self.host else self.host
        print(f"Open http://{host}:{server.socket.getsockname()[1]}/")
        print(f"Each answer is saved to {page.labels}. Stop with Ctrl-C, then run:")
        print(f"  {page.build_command}", flush=True)
        server.serve_forever()


@dataclass
class Report:
    """Write one HTML page on what a build learned."""

    name: Name
    output: Path | None = None
    """By default NAME-report.html."""
    runs: tuple[Path, ...] = ()
    """Run folders whose learning curves to draw."""
    channels: tuple[str, ...] = ()
    """Values to plot in the clips, with titles: "observation[5]=Speed"."""

    def run(self) -> None:
        from lease_envs.apps.report.page import write_report

        path = self.output or Path(f"{self.name}-report.html")
        write_report(self.name, path, self.runs, self.channels)
        print(f"Wrote {path}")


@dataclass
class Export:
    """Write a build's Minari dataset again."""

    name: Name

    def run(self) -> None:
        from lease_envs.builds.build import read_build
        from lease_envs.builds.export import export_dataset
        from lease_envs.builds.names import dataset_id

        build = read_build(self.name)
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
        from lease_envs.builds.build import read_build
        from lease_envs.builds.summary import describe

        print(describe(read_build(self.name)))


@dataclass
class Remove:
    """Delete a build and its Minari dataset. Your data and label files stay."""

    name: Name

    def run(self) -> None:
        from lease_envs.builds.store import remove_build

        remove_build(self.name)
        print(f"Removed {self.name}.")


COMMANDS: dict[str, Any] = {
    "build": Build,
    "label": Label,
    "report": Report,
    "export": Export,
    "list": List,
    "show": Show,
    "remove": Remove,
}


def _import_function(name: str | None) -> Any:
    if name is None:
        return None
    sys.path.append(os.getcwd())
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:  # Importing runs the user's module, which can raise anything.
        raise LeaseError(
            f"Cannot import {name!r} ({error}). Write module:function, for a module that is "
            "installed or in this folder."
        ) from error
    if not callable(function):
        raise LeaseError(f"{name!r} is not a function. Write module:function.")
    return function


def parse(arguments: Sequence[str]) -> Any:
    if not arguments or arguments[0] not in COMMANDS:
        # Listing the commands needs none of their flags, which are slow to lay out.
        lines = [f"  {name:<8}{command.__doc__}" for name, command in COMMANDS.items()]
        usage = "\n".join(["usage: lease COMMAND [--help]", "", *lines])
        if arguments and arguments[0] not in ("-h", "--help"):
            raise LeaseError(f"There is no command {arguments[0]!r}.\n{usage}")
        print(usage)
        sys.exit(0)
    options: dict[str, Any] = {"args": arguments[1:], "prog": f"lease {arguments[0]}"}
    command = tyro.cli(COMMANDS[arguments[0]], **options)
    if isinstance(command, Build) and command.preset != "fast":
        command = tyro.cli(Build, default=Build(tyro.MISSING, settings=PRESETS["paper"]), **options)
    return command


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_errors():
        parse(sys.argv[1:] if arguments is None else arguments).run()
