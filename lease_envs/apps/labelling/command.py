"""The flags of `lease label`."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from lease_envs.apps.build_commands import Name, ReadFlags
from lease_envs.base.errors import LeaseError
from lease_envs.base.options import flag, import_function
from lease_envs.data.options import ReadOptions

if TYPE_CHECKING:
    from lease_envs.apps.labelling.launch import Page

_OF_A_CHECK = ("check", "channels", "draw", "host", "port", "seed")


@dataclass
class Label:
    """Compare or rate clips in a browser. The answers go to a CSV file for `lease build`."""

    name: Name
    """A task or a build, to label its data, or the name that you will build under."""
    check: Annotated[Path | None, tyro.conf.arg(metavar="RUN")] = None
    """Check this run's policy blind: its imagined episodes against logged ones."""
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
    """0 takes any free one."""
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
