"""The `lease` command. It parses and prints; each command imports its work only when it runs."""

import sys
from collections.abc import Sequence
from typing import Any

import tyro

from lease_envs.apps import build_commands, policy_commands
from lease_envs.apps.build_commands import Build
from lease_envs.apps.labelling.command import Label
from lease_envs.apps.ranking.command import Rank
from lease_envs.apps.report.command import Report
from lease_envs.base.console import plain_errors, share_cores
from lease_envs.base.errors import LeaseError
from lease_envs.base.options import flag
from lease_envs.learning.settings import PRESETS

COMMANDS: dict[str, Any] = {
    **build_commands.COMMANDS,
    "label": Label,
    "rank": Rank,
    "report": Report,
    **policy_commands.COMMANDS,
}


def _refuse_repeats(arguments: Sequence[str]) -> None:
    """The parser would keep only the last, and drop the others without a word."""
    flags = [flag(word[2:].partition("=")[0]) for word in arguments if word.startswith("--")]
    if repeated := [name for name in flags if flags.count(name) > 1]:
        raise LeaseError(
            f"{repeated[0]} is given twice. Give it once, with all of its values: "
            f"{repeated[0]} A B."
        )


def parse(arguments: Sequence[str]) -> Any:
    if not arguments or arguments[0] not in COMMANDS:
        # Listing the commands needs none of their flags, which are slow to lay out.
        lines = [f"  {name:<10}{command.__doc__}" for name, command in COMMANDS.items()]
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
