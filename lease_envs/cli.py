"""The `lease` command. It parses and prints; each command imports its work only when it runs."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import tyro

from lease_envs.apps import build_commands, policy_commands
from lease_envs.apps.build_commands import Build
from lease_envs.apps.labelling.command import Label
from lease_envs.apps.report.command import Report
from lease_envs.base.console import plain_errors, share_cores
from lease_envs.base.errors import LeaseError
from lease_envs.base.options import flag
from lease_envs.learning.settings import PRESETS

COMMANDS: dict[str, Any] = {
    **build_commands.COMMANDS,
    "label": Label,
    "report": Report,
    **policy_commands.COMMANDS,
}


def _list_flags(kind: Any) -> Iterator[str]:
    for name, annotation in get_type_hints(kind).items():
        inner = get_args(annotation) if get_origin(annotation) is UnionType else (annotation,)
        if is_dataclass(annotation):
            yield from _list_flags(annotation)
        elif any(get_origin(part) is tuple for part in inner):
            yield flag(name)


def _joined(command: type, arguments: Sequence[str]) -> list[str]:
    """The arguments, with each flag that takes a list given once, with all of its values."""
    lists = {*_list_flags(command)}
    others, values, open_flag = list[str](), dict[str, list[str]](), None
    for word in arguments:
        name, equals, value = word.partition("=")
        if word.startswith("--"):
            open_flag = flag(name[2:]) if flag(name[2:]) in lists else None
            if open_flag:
                values.setdefault(open_flag, []).extend([value] if equals else [])
                open_flag = None if equals else open_flag
                continue
        (values[open_flag] if open_flag else others).append(word)
        if open_flag in ("--labels", "--dataset") and arguments[0].startswith("--"):
            open_flag = None  # In `--labels FILE NAME`, the second word is the name.
    return others + [word for name, given in values.items() for word in (name, *given)]


def parse(arguments: Sequence[str]) -> Any:
    if not arguments or arguments[0] not in COMMANDS:
        # Listing the commands needs none of their flags, which are slow to lay out.
        lines = [f"  {name:<10}{command.__doc__}" for name, command in COMMANDS.items()]
        usage = "\n".join(["usage: lease COMMAND [--help]", "", *lines])
        if arguments and arguments[0] not in ("-h", "--help"):
            raise LeaseError(f"There is no command {arguments[0]!r}.\n{usage}")
        print(usage)
        sys.exit(0)
    words = _joined(COMMANDS[arguments[0]], arguments[1:])
    options: dict[str, Any] = {"args": words, "prog": f"lease {arguments[0]}"}
    command = tyro.cli(COMMANDS[arguments[0]], **options)
    if isinstance(command, Build) and command.preset != "fast":
        command = tyro.cli(Build, default=Build(tyro.MISSING, settings=PRESETS["paper"]), **options)
    return command


def main(arguments: Sequence[str] | None = None) -> None:
    share_cores()
    with plain_errors():
        parse(sys.argv[1:] if arguments is None else arguments).run()
