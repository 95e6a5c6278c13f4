"""The package's error and warning, and the error for a missing optional dependency."""

import importlib
import re
import shlex
import warnings
from importlib.metadata import requires
from typing import Any


class LeaseError(Exception):
    """Bad input was refused. The message names the cause and the remedy."""


class LeaseWarning(UserWarning):
    """The work finished, but there is a reason to doubt its result."""


def warn(message: str) -> None:
    warnings.warn(message, LeaseWarning, stacklevel=3)


def missing_extra(extra: str, cause: ImportError) -> LeaseError:
    """Make the error for a missing extra. It names the extra's packages, so its command works
    however this package was installed."""
    wanted = (
        re.fullmatch(rf'(.*); extra == "{extra}"', line) for line in requires("lease-rl") or ()
    )
    command = shlex.join(["pip", "install", *(match[1] for match in wanted if match)])
    return LeaseError(f"This needs the {extra} extra ({cause}). Run: {command}")


def optional_module(name: str, extra: str) -> Any:
    """Import a module that one of this package's extras provides.

    Args:
        name: The module, such as `wandb`.
        extra: The extra that installs it.

    Returns:
        The module.

    Raises:
        LeaseError: If it is missing. The message gives the command that installs it.
    """
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise missing_extra(extra, error) from error
