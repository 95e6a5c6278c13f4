"""The flags of `lease report`."""

from dataclasses import dataclass
from pathlib import Path

from lease_envs.apps.build_commands import Name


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
