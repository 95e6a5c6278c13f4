"""Parsing a column's cells as numbers, flags or names."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lease_envs.base.errors import LeaseError
from lease_envs.data.readers.log import STATES, Cells

FAILED_READING = np.inf
"""Stands for a cell that says that there is no value, such as `Bad`. An empty cell is NaN. The
difference matters, because a value can hold over an empty cell, but never over a failed reading."""

_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_BEGINS_AS_NUMBER = r"^[-+(<>~$€£]*\s*[.,]?\d"
_MAYBE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}%s\d{3}([^\d.,].*)?$"
_WITH_UNIT = re.compile(r"[-+\N{MINUS SIGN}]?[\d.,]*\d(?:[eE][-+]?\d+)?+\s*((?:[^\W\d_]|[%°/]).*)")
_EMPTY = ("na", "nan", "null", "none")
"""How programs spell an empty cell."""


def as_text(cells: Cells) -> pa.ChunkedArray:
    """Return the cells as trimmed text, with null for an empty cell."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biufM":
        cells = pa.chunked_array([pa.array(cells.ravel(), from_pandas=True)]).cast(pa.string())
    elif isinstance(cells, np.ndarray):
        texts = [None if cell is None or cell != cell else str(cell) for cell in cells.ravel()]
        cells = pa.chunked_array([texts], pa.string())
    text = pc.utf8_trim_whitespace(cells)
    is_empty = pc.equal(text, "")
    return pc.if_else(is_empty, None, text) if pc.any(is_empty).as_py() else text


def is_text(cells: Cells) -> bool:
    return not isinstance(cells, np.ndarray) or cells.dtype.kind in "OU"


def taken(cells: Cells, rows: np.ndarray) -> Cells:
    """Return the cells of some rows."""
    if len(rows) == len(cells) and (np.diff(rows) == 1).all():
        return cells
    return cells[rows] if isinstance(cells, np.ndarray) else cells.take(rows)


def distinct(cells: Cells) -> tuple[np.ndarray, pa.Array]:
    """Return each cell's index [N] into the distinct trimmed texts, and those texts.

    An empty cell has the index -1.
    """
    written = cells if isinstance(cells, pa.ChunkedArray) else as_text(cells)
    encoded = written.dictionary_encode().combine_chunks()
    trimmed = as_text(pa.chunked_array([encoded.dictionary])).dictionary_encode().combine_chunks()
    renumbered = np.append(trimmed.indices.fill_null(-1).to_numpy(), -1)
    return renumbered[encoded.indices.fill_null(-1).to_numpy()], trimmed.dictionary


def _first(text: pa.ChunkedArray, mask: pa.ChunkedArray, rows: np.ndarray | None) -> str | None:
    if (place := pc.index(mask, True).as_py()) < 0:
        return None
    row = place if rows is None else rows[place]
    return f"row {row}, counted from 0, holds {text[place].as_py()!r}"


def has_decimal_commas(columns: Iterable[Cells]) -> bool:
    """Return whether some number in these columns can only be read with a decimal comma."""
    for cells in filter(is_text, columns):
        text = cells if isinstance(cells, pa.ChunkedArray) else as_text(cells)
        text = as_text(text.filter(pc.match_substring(text, ","))[:5000])
        commas = pc.match_substring_regex(text, r"^[-+]?\d*,\d+([^\d.,].*)?$")
        doubtful = pc.match_substring_regex(text, _MAYBE_THOUSANDS % ",")
        if pc.any(pc.and_not(commas, doubtful)).as_py():
            return True
    return False


def unit_of(cells: Cells) -> str:
    """Return the unit that follows the first number in these cells, as in `20 °C`, if any does."""
    if not is_text(cells):
        return ""
    head = (cells.drop_null() if isinstance(cells, pa.ChunkedArray) else cells)[:50]
    texts = (
        str(cell).strip() for cell in (head.tolist() if isinstance(head, np.ndarray) else head)
    )
    first = next((text for text in texts if re.match(r"[-+\N{MINUS SIGN}]?[.,]?\d", text)), "")
    return match[1] if (match := _WITH_UNIT.fullmatch(first)) else ""


def numbers(
    key: str,
    cells: Cells,
    commas: bool = False,
    *,
    failed: float = np.nan,
    rows: np.ndarray | None = None,
) -> np.ndarray:
    """Parse numbers, which may all carry one unit, or states such as `ON` and `OFF`.

    Args:
        key: The column's name, for messages.
        cells: Its cells.
        commas: Whether the comma is the decimal mark.
        failed: What a word such as `Bad` becomes. An empty cell becomes NaN.
        rows: Each cell's row in the source, for messages. By default its position.
    """
    if not is_text(cells):
        if cells.dtype.kind not in "biuf":
            raise LeaseError(
                f"{key!r} is not an array of numbers. Store it as one, or leave it out."
            )
        return cells
    if not commas and not isinstance(cells, np.ndarray):
        try:
            return pc.cast(cells, pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            pass
    written = as_text(cells)
    text = pc.replace_substring(written, "\N{MINUS SIGN}", "-")
    is_number = pc.match_substring_regex(text, _BEGINS_AS_NUMBER)
    if unit := unit_of(written):
        bare = pc.utf8_rtrim_whitespace(pc.utf8_slice_codeunits(text, 0, -len(unit)))
        text = pc.if_else(pc.ends_with(text, unit), bare, "")
    if commas:
        if place := _first(written, pc.match_substring_regex(text, _MAYBE_THOUSANDS % r"\."), rows):
            raise LeaseError(
                f"The table has decimal commas, but in {key!r}, {place}. Use one decimal mark, "
                "and no thousands separators."
            )
        text = pc.replace_substring(text, ",", ".")
    readable = pc.match_substring_regex(text, _NUMBER)
    if place := _first(written, pc.and_not(is_number, readable), rows):
        raise LeaseError(
            f"{key!r} is not an array of numbers: {place}. Write plain numbers with no thousands "
            "separators, and one unit for all or for none."
        )
    values = pc.cast(pc.if_else(readable, text, None), pa.float64()).to_numpy().copy()
    words = np.flatnonzero(pc.invert(readable).fill_null(False).to_numpy())
    if words.size:
        word_rows = words if rows is None else rows[words]
        values[words] = _words(key, written.take(words), word_rows, values, failed)
    return values.reshape(cells.shape) if isinstance(cells, np.ndarray) else values


def _words(
    key: str, words: pa.ChunkedArray, rows: np.ndarray, others: np.ndarray, failed: float
) -> np.ndarray:
    """Return the values of a column's words. `others` holds the values of its numbers."""
    codes, texts = distinct(words)
    lower = [text.lower() for text in texts.to_pylist()]
    is_empty = np.isin(lower, _EMPTY)[codes]
    amounts = others[~np.isnan(others)]
    # Among amounts, a word such as `Off` does not say what the amount was.
    known = STATES if np.isin(amounts, (0, 1)).all() else {}
    states = np.array([known.get(word, np.nan) for word in lower])[codes]
    is_unknown = np.isnan(states) & ~is_empty
    if not amounts.size and is_unknown.sum() > np.isfinite(states).sum() / 10:
        raise LeaseError(
            f"{key!r} is not an array of numbers: {_first(words, pa.array(is_unknown), rows)}. "
            "Write numbers, or two states such as ON and OFF, or leave it out. --where chooses "
            "rows by a column of words."
        )
    return np.where(is_unknown, failed, states)


def flags(key: str, cells: Cells, used: np.ndarray) -> np.ndarray:
    """Parse flags. Only the rows that are `used` must hold 0 or 1."""
    values = numbers(key, cells).ravel()
    wrong = np.flatnonzero((values != 0) & (values != 1) & used)
    if wrong.size:
        raise LeaseError(f"{key!r} holds {values[wrong[0]]} in row {wrong[0]}. Use 0 or 1.")
    return values == 1


def episode_names(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's index [N] into the distinct episode names, and those names.

    An empty cell has the index -1. Text stays text unless all of it is plain whole numbers, so that
    1.10 differs from 1.1, and 007 from 7.
    """
    if not is_text(cells) and cells.dtype.kind in "biuf":
        codes, values = pd.factorize(cells.ravel())
        return codes, values
    codes, texts = distinct(cells)
    whole = pc.match_substring_regex(texts, r"^(0|-?[1-9]\d{0,14})([.,]0+|\.0+e\+00)?$")
    if pc.all(whole).as_py():
        values = pc.cast(pc.replace_substring(texts, ",", "."), pa.float64()).to_numpy()
        if len(np.unique(values)) == len(texts):
            return codes, values
    return codes, np.array(texts.to_pylist(), str)
