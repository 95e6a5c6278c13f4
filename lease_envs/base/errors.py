"""How the package refuses bad input and reports doubtful results."""

import importlib
import re
import shlex
import warnings
from importlib.metadata import requires
from typing import Any


class LeaseError(Exception):
    """Base of every refusal of bad input. The message names the cause and the remedy."""


class LeaseWarning(UserWarning):
    """The work finished, but its result deserves a second look."""


def warn(message: str) -> None:
    warnings.warn(message, LeaseWarning, stacklevel=3)


def missing_extra(extra: str, cause: ImportError) -> LeaseError:
    """The remedy names the extra's own packages, so it works however this one was installed."""
    wanted = (
        re.fullmatch(rf'(.*); extra == "{extra}"', line) for line in requires("lease-rl") or ()
    )
    command = shlex.join(["pip", "install", *(match[1] for match in wanted if match)])
    return LeaseError(f"This needs the {extra} extra ({cause}). Run: {command}")


def optional_module(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise missing_extra(extra, error) from error
