"""How the package refuses bad input and reports doubtful results."""


class LeaseError(Exception):
    """Base of every refusal of bad input. The message names the cause and the remedy."""


class LeaseWarning(UserWarning):
    """The work finished, but its result deserves a second look."""
