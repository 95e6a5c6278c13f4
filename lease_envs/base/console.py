"""How commands show progress and report errors."""

import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from lease_envs.base.errors import LeaseError

LINE_SECONDS = 30
_NO_MEMORY = re.compile("out of memory|can't allocate memory|bad_alloc")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn refusals, file-system errors and Ctrl-C into one line and an exit code.

    Wrap a command's main function in this context manager. Warnings are shortened to one line too.

    Raises:
        SystemExit: With the message, in place of a `LeaseError`, an `OSError` or a lack of memory.
    """
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            yield
        except LeaseError as error:
            sys.exit(f"Error: {error}")
        except (MemoryError, RuntimeError) as error:  # Torch's failures are RuntimeErrors.
            if not isinstance(error, MemoryError) and not _NO_MEMORY.search(str(error)):
                raise
            sys.exit(
                "Error: out of memory. Close other programs, or use less data, smaller networks "
                "or smaller batches."
            )
        except BrokenPipeError:  # The reader, such as `head`, has seen enough.
            sys.exit(1)
        except OSError as error:
            sys.exit(f"Error: {error}. Check the path, its permissions and the free disk space.")
        except KeyboardInterrupt:
            print("\nInterrupted.", file=sys.stderr)
            sys.exit(130)


class _Lines(tqdm):
    """A progress bar for log files: one plain line every half minute, and none for quicker work."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            print(self, file=sys.stderr, flush=True)


def progress(steps: Any, title: str, unit: str = "step", **options: Any) -> tqdm:
    """Show a progress bar on a terminal, and an occasional plain line anywhere else.

    Args:
        steps: What to iterate over, or None to call `update` yourself.
        title: The name of the work.
        unit: What one item is called.
        **options: Further arguments of `tqdm`.

    Returns:
        The `tqdm` object.
    """
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        return tqdm(steps, title, unit=unit, mininterval=1, **options)
    plain: dict[str, Any] = {
        "bar_format": "{desc}: {n_fmt} of {total_fmt} after {elapsed}, {remaining} left{postfix}",
        "mininterval": LINE_SECONDS,
        "miniters": 0,
        "maxinterval": 2 * LINE_SECONDS,
        "delay": LINE_SECONDS,
    }
    return _Lines(steps, title, leave=False, **(plain | options))


def share_cores() -> None:
    """Let torch's threads sleep as soon as they have no work. Call it before importing torch.

    By default they spin for milliseconds after every operation. Beside one other busy process they
    then spend their time waiting for each other, and training takes many times as long.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
