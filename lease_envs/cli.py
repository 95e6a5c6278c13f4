"""The `lease` command. It parses and prints, and each command imports its work only when it
runs."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from lease_envs.base.console import plain_errors, share_cores
from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.options import flag, import_function
from lease_envs.data.options import ReadOptions
from lease_envs.settings import PRESETS, Settings

Name = Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="NAME")]
ReadFlags = Annotated[ReadOptions, tyro.conf.arg(name=""), tyro.conf.OmitArgPrefixes]
"""The flags for reading logs. Declare them as `read: ReadFlags =
field(default_factory=ReadOptions)`."""

if TYPE_CHECKING:
    from lease_envs.apps.labelling.launch import Page

_OF_A_CHECK = ("check", "channels", "draw", "host", "port", "seed")

Positional = tyro.conf.Positional


@dataclass
class Inspect:
    """Show how some logs are read: their channels, and whether they can support a controller."""

    data: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="DATA")]
    """Files, a folder or a Minari id."""
    read: ReadFlags = field(default_factory=ReadOptions)

    def run(self) -> None:
        from lease_envs.data.loading import load_dataset
        from lease_envs.data.summary import describe_logs
        from lease_envs.identify.diagnosis import describe_support, problems_of
        from lease_envs.identify.roles import find_roles

        data = find_roles(load_dataset(self.data, self.read))
        problems = problems_of(data)
        print(describe_logs(data), "", describe_support(data, problems), *problems, sep="\n")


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
    """Add to this build: the --labels, the newer logs in --dataset, or else its runs' blind
    checks."""
    device: str | None = None
    """Where networks train. By default CUDA where present. A build opens on any device."""
    watch: str | None = None
    """A build cannot use a camera. See `lease rank --watch`."""
    read: ReadFlags = field(default_factory=ReadOptions)
    settings: Annotated[Settings, tyro.conf.arg(name=""), tyro.conf.OmitArgPrefixes] = PRESETS[
        "fast"
    ]

    def run(self) -> None:
        from lease_envs.builds.making import build, refuse_camera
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
        from lease_envs.builds.updating import update_build

        given, usual = (vars(x) | x.settings.flat() for x in (self, Build(self.name)))
        applied = {"update", "dataset", "labels", "device", "read", "settings"}
        if unfit := [name for name in given if given[name] != usual[name] and name not in applied]:
            raise LeaseError(
                f"--update keeps the build's settings, so it cannot apply {flag(unfit[0])}. To "
                "change that, repeat the whole command with --replace."
            )
        dataset = self.dataset or None
        return update_build(
            self.name, self.labels or None, self.device, dataset=dataset, read=self.read
        )


@dataclass
class PlanTest:
    """Plan a short test to add to the present controller's output, and say what it will cost."""

    name: Name
    size: tuple[str, ...] = ()
    """The largest offset of each actuator to test, in its own units, such as Valve=2."""
    output: Path = Path("test.csv")
    """The file to write. Only an earlier plan is overwritten."""
    steps: int | None = None
    """The length of the test. By default it follows from how fast the loops are."""
    seed: int = 0
    """Seeds the offsets."""

    def run(self) -> None:
        from lease_envs.base.text import lease_command
        from lease_envs.builds.build import load_build
        from lease_envs.builds.plant_test import describe_cost, plan_test, write_test

        build = load_build(self.name)
        offsets = plan_test(build, self.size, self.steps, self.seed)
        write_test(build, offsets, self.output.expanduser())
        print(*describe_cost(build, offsets), sep="\n")
        print(f"Wrote {self.output}. Add one row a step to the controller's output, in automatic.")
        update = lease_command("build", self.name, "--update", "--dataset", "LOGS")
        print(f"Log the sum as the action. Then run `{update}`.")


@dataclass
class Export:
    """Write a build's Minari dataset and any missing guide again, or its rewards as a table."""

    name: Name
    rewards: Path | None = None
    """A .parquet or .csv file for each logged step's reward, uncertainty and episode weight."""

    def run(self) -> None:
        from lease_envs.builds.build import load_build
        from lease_envs.builds.export import export_dataset, export_rewards
        from lease_envs.builds.names import dataset_id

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


@dataclass
class Label:
    """Compare or rate clips in a browser. The answers go to a CSV file for `lease build`."""

    name: Name
    """A task or a build, to label its data, or the name that you will build under."""
    check: Annotated[Path | None, tyro.conf.arg(metavar="RUN")] = None
    """Run the blind check of this run's policy: its imagined episodes against logged ones."""
    task: str | None = None
    """Label this task's data, or draw --dataset as this task's robot."""
    source: Literal["bundled", "d4rl"] | None = None
    """The task's data: recorded from our policies, or the paper's files."""
    dataset: tuple[str, ...] = ()
    """Your own logs: files, a folder or a Minari id."""
    labels: Path | None = None
    """The file to continue or create. By default NAME-labels.csv, or NAME-ratings.csv."""
    mode: Literal["pairs", "ratings", "episodes"] = "pairs"
    """Choose the better of two clips, or give a clip or a whole episode one to five stars."""
    segment_length: int | None = None
    """Steps in a clip. By default 50, or as many as a loop's step response takes."""
    episodes: tuple[str, ...] = ()
    """Take clips only from these episodes, as the logs number or name them."""
    camera: str | None = None
    """The logged camera to start with. By default the first."""
    watch: Annotated[str | None, tyro.conf.arg(metavar="CAMERA")] = None
    """Let the reward see this camera. The answers are then for `lease rank --watch`."""
    channels: tuple[str, ...] = ()
    """What to plot, in order: "knee*", "5=Speed", A+B on one scale, X:Y seen from above."""
    draw: str | None = None
    """A function from an observation to an RGB image, as module:function."""
    host: str = "127.0.0.1"
    """The address to listen on. Anyone who can reach it can see the data and answer."""
    port: int = 8765
    """The port to listen on. 0 takes any free one."""
    seed: int | None = None
    """Seeds the choice of pairs. By default each start draws afresh."""
    read: ReadFlags = field(default_factory=ReadOptions)

    def run(self) -> None:
        page = self._labelling() if self.check is None else self._checking(self.check)
        server = page.listen(self.host, self.port)
        host = f"[{self.host}]" if ":" in self.host else self.host
        for note in page.notes:
            print(note, file=sys.stderr)
        print(f"Open http://{host}:{server.socket.getsockname()[1]}/")
        print(f"Each answer is saved to {page.labels}. Stop with Ctrl-C, then run:")
        print(*(f"  {line}" for line in page.build_command.splitlines()), sep="\n", flush=True)
        server.serve_forever()

    def _checking(self, run: Path) -> "Page":
        from lease_envs.apps.labelling.launch import prepare_check

        usual = vars(Label(self.name))
        for name, value in vars(self).items():
            if name not in _OF_A_CHECK and value != usual[name]:
                given = flag(next(iter(self.read.given()), name) if name == "read" else name)
                raise LeaseError(
                    f"A check shows whole episodes of the build's own logs, and keeps its answers "
                    f"with the run. Leave out {given}."
                )
        return prepare_check(
            self.name,
            run,
            chosen_channels=self.channels,
            draw=import_function(self.draw),
            host=self.host,
            seed=self.seed,
        )

    def _labelling(self) -> "Page":
        from lease_envs.apps.labelling.launch import prepare

        dataset = self.dataset[0] if len(self.dataset) == 1 else self.dataset or None
        return prepare(
            self.name,
            task=self.task,
            source=self.source,
            dataset=dataset,
            labels=self.labels,
            segment_length=self.segment_length,
            chosen_channels=self.channels,
            draw=import_function(self.draw),
            host=self.host,
            seed=self.seed,
            read=self.read,
            mode=self.mode,
            episodes=self.episodes,
            camera=self.camera,
            watch=self.watch,
        )


@dataclass
class Rank:
    """Score every episode from a few ratings, and say which to keep. The logs stay as they are."""

    dataset: tuple[str, ...]
    """The demonstrations: files, a folder or a Minari id."""
    labels: tuple[Path, ...]
    """Ratings, or any other label files."""
    output: Path = Path("ranked")
    """The folder to write to. Only an earlier ranking is overwritten."""
    watch: Annotated[str | None, tyro.conf.arg(metavar="CAMERA")] = None
    """Let the reward see this camera too."""
    share: float | None = None
    """Keep this share of the episodes. By default those that you would rate well."""
    scale: tuple[float, float] | None = None
    """The worst and the best possible rating. By default 1 5, if all ratings lie within that."""
    seed: int = 0
    """Seeds the fit."""
    read: ReadFlags = field(default_factory=ReadOptions)

    def run(self) -> None:
        from lease_envs.curation import instructions, rank

        ranking = rank(
            self.dataset,
            self.labels,
            self.output,
            watch=self.watch,
            share=self.share,
            scale=self.scale,
            seed=self.seed,
            read=self.read,
        )
        print(ranking if ranking.doubt else f"{ranking} {ranking.trust}")
        lines = ranking.scale_note, *instructions(ranking, self.output.expanduser())
        print(*filter(None, lines), sep="\n")


@dataclass
class Report:
    """Write one HTML page on what a build learned."""

    name: Name
    """The build to report on."""
    output: Path | None = None
    """The file to write, by default NAME-report.html. Only an earlier report is overwritten."""
    runs: tuple[Path, ...] = ()
    """Run folders to show."""
    channels: tuple[str, ...] = ()
    """What to plot in the clips, as for `lease label`."""
    against: str | None = None
    """Another build of the same logs, to compare with on the same labels."""
    camera: str | None = None
    """The logged camera to play. By default the first."""

    def run(self) -> None:
        from lease_envs.apps.report.page import write_report

        path = self.output or Path(f"{self.name}-report.html")
        advice = write_report(self.name, path, self.runs, self.channels, self.against, self.camera)
        for box in advice:
            print(f"{box.headline}.", *box.command.splitlines(), sep="\n  ")
        print(f"Wrote {path}")


@dataclass
class Evaluate:
    """Estimate, without a simulator, whether runs beat the logs. Or judge a real trial."""

    name: Name
    """The build whose reward and logs they are judged by."""
    folders: Annotated[tuple[Path, ...], Positional, tyro.conf.arg(metavar="RUN...")] = ()
    """Run folders or policy files."""
    trial: tuple[str, ...] = ()
    """Logs of a controller's real episodes, to compare with the build's. They are read in the same
    way. If one run is named, they are taken as its own, and the verdict is recorded with it."""
    shadow: tuple[str, ...] = ()
    """Real logs to replay through each run, to show where it would have acted otherwise."""
    seed: int = 0
    """Seeds the imagined episodes."""
    device: str | None = None
    """The torch device. By default CUDA where present, else the CPU."""
    read: ReadFlags = field(default_factory=ReadOptions)

    def run(self) -> None:
        from lease_envs.runs.evaluation import evaluate, record_estimates, trial
        from lease_envs.runs.shadow import shadow

        if not (self.folders or (self.trial and not self.shadow)) or self.seed < 0:
            raise LeaseError(
                "Name one or more run folders after the build, or logs with --trial, and a --seed "
                "of 0 or more."
            )
        if self.read != ReadOptions() and not (self.trial or self.shadow):
            raise LeaseError("The flags for reading logs go with --trial or --shadow.")
        if self.shadow:
            for folder in self.folders:
                print(
                    f"{folder} in shadow:",
                    shadow(self.name, folder, self.shadow, self.read),
                    sep="\n",
                )
        elif self.folders:
            runs = {str(folder): folder for folder in self.folders}
            print(estimates := evaluate(self.name, runs, seed=self.seed, device=self.device))
            record_estimates(estimates)
        if self.trial:
            run = self.folders[0] if len(self.folders) == 1 else None
            print(trial(self.name, self.trial, self.read, run=run))


@dataclass
class Deploy:
    """Write a run's policy as one ONNX file, from raw observations to actions."""

    folder: Annotated[Path, Positional, tyro.conf.arg(metavar="RUN")]
    """A run folder or a policy file."""
    output: Annotated[Path, Positional, tyro.conf.arg(metavar="FILE.onnx")]
    """The file to write."""
    force: bool = False
    """Write it even if nothing shows that it beats the present controller."""

    def run(self) -> None:
        from lease_envs.evaluation.blind_check import tally_of_run
        from lease_envs.integrations.onnx import write_onnx
        from lease_envs.runs.folder import load_policy

        policy = load_policy(self.folder)
        write_onnx(policy, self.output, self.force)
        gives = "actions and familiarity" if policy.coverage else "actions"
        width = len(policy.observation_names)
        print(f"Wrote {self.output}. It maps observations [N, {width}] to {gives}.")
        print(tally_of_run(self.folder) or "Nobody has checked it: see `lease label --check`.")
        if size := policy.state_size:
            print(f"It also takes state [N, {size}]: zeros at first, and then its last next_state.")


COMMANDS: dict[str, Any] = {
    "inspect": Inspect,
    "build": Build,
    "plan-test": PlanTest,
    "export": Export,
    "list": List,
    "show": Show,
    "remove": Remove,
    "label": Label,
    "rank": Rank,
    "report": Report,
    "evaluate": Evaluate,
    "deploy": Deploy,
}


def _refuse_repeats(arguments: Sequence[str]) -> None:
    """Refuse a flag that is given twice, since the parser would silently keep only the last."""
    flags = [flag(word[2:].partition("=")[0]) for word in arguments if word.startswith("--")]
    if repeated := [name for name in flags if flags.count(name) > 1]:
        raise LeaseError(
            f"{repeated[0]} is given twice. Give it once, with all of its values: "
            f"{repeated[0]} A B."
        )


def parse(arguments: Sequence[str]) -> Any:
    if not arguments or arguments[0] not in COMMANDS:
        # Listing the commands needs none of their flags, which are slow to lay out.
        lines = [f"  {name:<11}{command.__doc__}" for name, command in COMMANDS.items()]
        usage = "\n".join(["usage: lease COMMAND [--help]", "", *lines])
        if arguments and arguments[0] not in ("-h", "--help"):
            raise LeaseError(f"There is no command {arguments[0]!r}.\n{usage}")
        print(usage)
        sys.exit(0)
    _refuse_repeats(arguments)
    options: dict[str, Any] = {"args": arguments[1:], "prog": f"lease {arguments[0]}"}
    command = tyro.cli(COMMANDS[arguments[0]], **options)
    if isinstance(command, Build) and command.preset != "fast":
        command = tyro.cli(Build, default=Build(tyro.MISSING, settings=PRESETS["paper"]), **options)
    return command


def main(arguments: Sequence[str] | None = None) -> None:
    share_cores()
    with plain_errors():
        parse(sys.argv[1:] if arguments is None else arguments).run()
