"""How the package refuses bad input and reports doubtful results."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class LeaseError(Exception):
    """Base of every refusal of bad input. The message names the cause and the remedy."""


class LeaseWarning(UserWarning):
    """The work finished, but its result deserves a second look."""


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn refusals, file-system errors and Ctrl-C into one line and an exit code."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            yield
        except LeaseError as error:
            sys.exit(f"Error: {error}")
        except BrokenPipeError:  # The reader, such as `head`, has seen enough.
            sys.exit(1)
        except OSError as error:
            sys.exit(f"Error: {error}. Check the path, its permissions and the free disk space.")
        except KeyboardInterrupt:
            print("\nInterrupted.", file=sys.stderr)
            sys.exit(130)
