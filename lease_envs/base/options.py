"""Checks shared by every dataclass of settings."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin

from lease_envs.base.errors import LeaseError

Range = tuple[float, float]
"""The lowest and the highest value allowed."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        near = get_close_matches(str(value), choices, n=1)
        hint = f"Did you mean {near[0]!r}? " if near else ""
        raise LeaseError(f"There is no {what} {value!r}. {hint}Choose from: {', '.join(choices)}.")


def check_fields(settings: Any, ranges: Mapping[str, Range]) -> None:
    """Refuse a wrong choice, or a number outside its range. A number with no range given must be
    at least 1 if it is a count, and above 0 otherwise."""
    for field in fields(settings):
        value, kinds = getattr(settings, field.name), get_args(field.type) or (field.type,)
        if value is None and type(None) in kinds:
            continue
        for kind in (field.type, *kinds):
            if get_origin(kind) is Literal:
                check_choice(field.name, value, get_args(kind))
        if int in kinds or float in kinds:
            whole = int in kinds
            low, high = ranges.get(field.name, (1 if whole else 1e-12, math.inf))
            number = isinstance(value, Integral if whole else Real) and math.isfinite(value)
            if not (number and low <= value <= high):
                span = f"from {low:,} to {high:,}" if high < math.inf else f"of at least {low}"
                raise LeaseError(
                    f"{flag(field.name)} is {value!r}. Pass a {'whole ' * whole}number {span}."
                )
