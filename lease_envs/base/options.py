"""Checking settings. They are dataclasses, and pydantic holds them to their annotations."""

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
Seed = Annotated[int, Interval(ge=0, lt=2**32)]
Share = Annotated[float, Interval(ge=0, le=1)]
Positive = Annotated[float, Interval(gt=0, le=1e30)]
Weight = Annotated[float, Interval(ge=0, le=1e6)]
Value = bool | int | float | str | None
Kind = TypeVar("Kind")
adapter = cache(TypeAdapter)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        hint = suggestion(str(value), choices)
        raise LeaseError(f"There is no {what} {value!r}. {hint}Choose from: {', '.join(choices)}.")


def validated(
    kind: type[Kind], values: Mapping[str, object], name: Callable[[str], str] = flag
) -> Kind:
    """The dataclass `kind` with these values, converted to its types. A refusal names the flag."""
    try:
        return adapter(kind).validate_python(values)  # type: ignore[arg-type]
    except ValidationError as errors:
        error = errors.errors()[0]
        remedy = error["msg"].replace("Input should", "It must")
        raise LeaseError(
            f"{name(str(error['loc'][-1]))} is {error['input']!r}. {remedy}."
        ) from None


def import_function(name: str | None) -> Any:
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
