"""The flags of `lease rank`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import tyro

from lease_envs.apps.build_commands import ReadFlags
from lease_envs.data.options import ReadOptions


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
    seed: int = 0
    """Seeds the fit."""
    read: ReadFlags = field(default_factory=ReadOptions)

    def run(self) -> None:
        from lease_envs.apps.ranking.files import instructions
        from lease_envs.apps.ranking.job import rank

        ranking = rank(
            self.dataset,
            self.labels,
            self.output,
            watch=self.watch,
            share=self.share,
            seed=self.seed,
            read=self.read,
        )
        print(ranking if ranking.doubt else f"{ranking} {ranking.trust}")
        print(*instructions(ranking, self.output.expanduser()), sep="\n")
