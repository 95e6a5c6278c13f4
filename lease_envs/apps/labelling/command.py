"""The flags of `lease label`."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lease_envs.apps.build_commands import Name, ReadFlags
from lease_envs.base.options import import_function
from lease_envs.data.options import ReadOptions
from lease_envs.feedback.pairs import SEGMENT_LENGTH


@dataclass
class Label:
    """Compare or rate clips in a browser. The answers go to a CSV file for `lease build`."""

    name: Name
    """A task or a build, to label its data, or the name that you will build under."""
    task: str | None = None
    """Label this task's data, or draw --dataset as this task's robot."""
    source: Literal["bundled", "d4rl"] | None = None
    """The task's data: recorded from our policies, or the paper's files."""
    dataset: tuple[str, ...] = ()
    """Your own logs: files, a folder or a Minari id."""
    labels: Path | None = None
    """The file to continue or create. By default NAME-labels.csv, or NAME-ratings.csv."""
    mode: Literal["pairs", "ratings"] = "pairs"
    """Choose the better of two clips, or give one clip one to five stars."""
    segment_length: int = SEGMENT_LENGTH
    """Steps in a clip."""
    episodes: tuple[str, ...] = ()
    """Take clips only from these episodes, as the logs number or name them."""
    camera: str | None = None
    """The logged camera to start with. By default the first."""
    channels: tuple[str, ...] = ()
    """Values to plot, by name or number, perhaps with a title: "knee*" "observation[5]=Speed"."""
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
        from lease_envs.apps.labelling.launch import prepare

        dataset = self.dataset[0] if len(self.dataset) == 1 else self.dataset or None
        page = prepare(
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
        )
        server = page.listen(self.host, self.port)
        host = f"[{self.host}]" if ":" in self.host else self.host
        for note in page.notes:
            print(note, file=sys.stderr)
        print(f"Open http://{host}:{server.socket.getsockname()[1]}/")
        print(f"Each answer is saved to {page.labels}. Stop with Ctrl-C, then run:")
        print(f"  {page.build_command}", flush=True)
        server.serve_forever()
