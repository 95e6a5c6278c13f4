"""Parsing a column's cells as numbers, flags or names."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lease_envs.base.errors import LeaseError
from lease_envs.data.readers.log import Cells

_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_BEGINS_AS_NUMBER = r"^[-+(<>~$€£]*\s*[.,]?\d"
_MAYBE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}%s\d{3}$"


def as_text(cells: Cells) -> pa.ChunkedArray:
    """Return the cells as trimmed text, with null for an empty cell."""
    if isinstance(cells, np.ndarray):
        texts = [None if cell is None or cell != cell else str(cell) for cell in cells.ravel()]
        cells = pa.chunked_array([texts], pa.string())
    text = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.equal(text, ""), None, text)


def is_text(cells: Cells) -> bool:
    return not isinstance(cells, np.ndarray) or cells.dtype.kind in "OU"


def _first(text: pa.ChunkedArray, mask: pa.ChunkedArray) -> str | None:
    row = pc.index(mask, True).as_py()
    return None if row < 0 else f"row {row}, counted from 0, holds {text[row].as_py()!r}"


def has_decimal_commas(columns: Iterable[Cells]) -> bool:
    """Return whether some number in these columns can only be read with a decimal comma."""
    for text in (as_text(cells[:5000]) for cells in columns if is_text(cells)):
        commas = pc.match_substring_regex(text, r"^[-+]?\d*,\d+([eE][-+]?\d+)?$")
        doubtful = pc.match_substring_regex(text, _MAYBE_THOUSANDS % ",")
        if pc.any(pc.and_not(commas, doubtful)).as_py():
            return True
    return False


def numbers(key: str, cells: Cells, commas: bool = False) -> np.ndarray:
    """Parse numbers. A word such as `Bad` becomes NaN. `commas` makes the comma the decimal
    mark."""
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
    written = text = as_text(cells)
    if commas:
        if place := _first(text, pc.match_substring_regex(text, _MAYBE_THOUSANDS % r"\.")):
            raise LeaseError(
                f"The table has decimal commas, but in {key!r}, {place}. Use one decimal mark, "
                "and no thousands separators."
            )
        text = pc.replace_substring(text, ",", ".")
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    for word, digit in (("true", "1"), ("false", "0")):
        text = pc.if_else(pc.equal(pc.utf8_lower(text), word), digit, text)
    readable = pc.match_substring_regex(text, _NUMBER)
    spoiled = pc.and_not(pc.match_substring_regex(text, _BEGINS_AS_NUMBER), readable)
    only_words = pc.invert(readable) if not pc.any(readable).as_py() else spoiled
    if place := _first(written, only_words):
        raise LeaseError(
            f"{key!r} is not an array of numbers: {place}. Write plain numbers, with no units or "
            "thousands separators, or leave it out. --where chooses rows by a column of words."
        )
    values = pc.cast(pc.if_else(readable, text, None), pa.float64()).to_numpy()
    return values.reshape(cells.shape) if isinstance(cells, np.ndarray) else values


def flags(key: str, cells: Cells, used: np.ndarray) -> np.ndarray:
    """Parse flags. Only the rows that are `used` must hold 0 or 1."""
    values = numbers(key, cells).ravel()
    wrong = np.flatnonzero((values != 0) & (values != 1) & used)
    if wrong.size:
        raise LeaseError(f"{key!r} holds {values[wrong[0]]} in row {wrong[0]}. Use 0 or 1.")
    return values == 1


def names(cells: Cells) -> np.ndarray:
    """Parse episode names. An empty cell is NaN among numbers, and "" among text.

    Text stays text unless all of it is plain whole numbers, so that 1.10 differs from 1.1, and 007
    from 7.
    """
    if not is_text(cells):
        return cells.ravel()
    encoded = as_text(cells).combine_chunks().dictionary_encode()
    known = encoded.dictionary
    places = encoded.indices.fill_null(len(known)).to_numpy()
    whole = pc.match_substring_regex(known, r"^(0|-?[1-9]\d{0,14})([.,]0+|\.0+e\+00)?$")
    if pc.all(whole).as_py():
        values = pc.cast(pc.replace_substring(known, ",", "."), pa.float64()).to_numpy()
        if len(np.unique(values)) == len(known):
            return np.append(values, np.nan)[places]
    return np.array([*known.to_pylist(), ""])[places]
