"""The flags of `lease report`."""

from dataclasses import dataclass
from pathlib import Path

from lease_envs.apps.build_commands import Name


@dataclass
class Report:
    """Write one HTML page on what a build learned."""

    name: Name
    output: Path | None = None
    """By default NAME-report.html. Only an earlier report is overwritten."""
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
        verdicts = write_report(
            self.name, path, self.runs, self.channels, self.against, self.camera
        )
        for verdict in verdicts:
            print(f"{verdict.headline}.", *verdict.command.splitlines(), sep="\n  ")
        print(f"Wrote {path}")
