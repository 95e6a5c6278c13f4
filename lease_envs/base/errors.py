"""How the package refuses bad input and reports doubtful results."""

import warnings


class LeaseError(Exception):
    """Base of every refusal of bad input. The message names the cause and the remedy."""


class LeaseWarning(UserWarning):
    """The work finished, but its result deserves a second look."""


def warn(message: str) -> None:
    warnings.warn(message, LeaseWarning, stacklevel=3)
