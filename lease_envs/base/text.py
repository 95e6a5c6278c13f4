"""Decoding files, formatting names and tables for messages, and matching the names that users
type."""

import codecs
import shlex
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from bs4.dammit import UnicodeDammit


def decode(content: bytes) -> tuple[str, str]:
    """Return the text of a file, and its encoding.

    That is the one which its byte-order mark names, or else the first of these that fits.
    """
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252", "latin-1"])
    return decoded.unicode_markup or "", decoded.original_encoding or "utf-8"


def as_utf8(content: bytes) -> bytes:
    """Return the text of a file as UTF-8, without a byte-order mark."""
    if content.isascii():  # This spares a large file two copies.
        return content
    text, encoding = decode(content)
    return content.removeprefix(codecs.BOM_UTF8) if encoding == "utf-8" else text.encode()


def step_time(rate: float) -> str:
    """Give the time of a step at this rate, to three digits."""
    return f"{float(f'{1 / rate:.3g}'):,g} s"


def listing(names: Iterable[str], most: int = 60) -> str:
    """Quote and join the first `most` names."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(map(repr, names[:most])) or "nothing") + more


def suggestion(name: str, names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `names`, or nothing if none is close."""
    near = get_close_matches(name, list(names), n=1)
    return f"Did you mean {near[0]!r}? " if near else ""


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """Return the exact name, or else the wildcard matches, ignoring case if nothing matches with
    it."""
    names = list(names)
    if pattern in names:
        return [pattern]
    pattern = pattern.replace("[", "[[]")  # Brackets are part of many names.
    exact = [name for name in names if fnmatchcase(name, pattern)]
    return exact or [name for name in names if fnmatchcase(name.lower(), pattern.lower())]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line for each row, with the cells aligned in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def escape_formula(cell: str) -> str:
    """Escape a CSV cell, because a spreadsheet would run a name such as =A1 as a formula."""
    return "'" + cell if cell.startswith(tuple("=+-@\t\r")) else cell


def lease_command(*words: str) -> str:
    """Return a `lease` command line, quoted for a shell."""
    return shlex.join(["lease", *words])


def with_unit(amount: str, unit: str) -> str:
    return f"{amount} {unit}".rstrip()


def rounded(value: float, digits: int = 3) -> str:
    """Write a number to this many significant digits, as 1,230 rather than as 1.23e+03."""
    return f"{float(f'{value:.{digits}g}'):,g}"
