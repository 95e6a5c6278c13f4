"""The `lease` command. It parses and prints; each command imports its work only when it runs."""

import sys
from collections.abc import Sequence
from typing import Any

import tyro

from lease_envs.apps.build_commands import Build, Export, List, Remove, Show
from lease_envs.apps.labelling.command import Label
from lease_envs.apps.report.command import Report
from lease_envs.base.errors import LeaseError, plain_errors
from lease_envs.learning.settings import PRESETS

COMMANDS: dict[str, Any] = {
    "build": Build,
    "label": Label,
    "report": Report,
    "export": Export,
    "list": List,
    "show": Show,
    "remove": Remove,
}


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
