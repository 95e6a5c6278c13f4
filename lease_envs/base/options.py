"""Validating settings. They are dataclasses, which pydantic holds to their annotations."""

import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Annotated, Any, TypeVar

from annotated_types import Interval
from pydantic import TypeAdapter, ValidationError

from lease_envs.base.errors import LeaseError
from lease_envs.base.text import suggestion

Count = Annotated[int, Interval(ge=1)]
"""The annotation of a whole number from 1."""
Seed = Annotated[int, Interval(ge=0, lt=2**32)]
"""The annotation of a random seed, from 0 to 2**32 - 1."""
Share = Annotated[float, Interval(ge=0, le=1)]
"""The annotation of a number from 0 to 1."""
Positive = Annotated[float, Interval(gt=0, le=1e30)]
"""The annotation of a finite number above 0."""
Weight = Annotated[float, Interval(ge=0, le=1e6)]
"""The annotation of a number from 0 to a million."""
Value = bool | int | float | str | None
Kind = TypeVar("Kind")
adapter = cache(TypeAdapter)


def flag(name: str) -> str:
    """Return the command-line flag of a setting."""
    return "--" + name.replace("_", "-")


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a value that is not among `choices`, and suggest the nearest one."""
    choices = list(choices)
    if value not in choices:
        hint = suggestion(str(value), choices)
        raise LeaseError(f"There is no {what} {value!r}. {hint}Choose from: {', '.join(choices)}.")


def validated(
    kind: type[Kind], values: Mapping[str, object], name: Callable[[str], str] = flag
) -> Kind:
    """Make a dataclass of settings from values that are converted to its annotated types.

    Args:
        kind: The dataclass. Its fields can use `Count`, `Positive`, `Seed`, `Share` and `Weight`.
        values: A value for each field that is to be set.
        name: Turns a field's name into the one that messages use. By default that is its flag.

    Returns:
        An instance of `kind`.

    Raises:
        LeaseError: If a value does not fit its annotation.

    Examples:
        >>> @dataclass
        ... class Args:
        ...     batch_size: Count = 256
        >>> validated(Args, {"batch_size": "64"})
        Args(batch_size=64)
    """
    try:
        return adapter(kind).validate_python(values)  # type: ignore[arg-type]
    except ValidationError as errors:
        error = errors.errors()[0]
        remedy = error["msg"].replace("Input should", "It must")
        raise LeaseError(
            f"{name(str(error['loc'][-1]))} is {error['input']!r}. {remedy}."
        ) from None


def import_function(name: str | None) -> Any:
    """Import a user's function from its name, which is written as module:function."""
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
