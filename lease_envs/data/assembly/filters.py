"""The conditions of `--where`, each tied to the values of its column."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.text import listing
from lease_envs.data.assembly import cells
from lease_envs.data.options import Condition
from lease_envs.data.readers.log import STATES, Cells

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Filter:
    """One condition. It tests numbers, or indices into `words` if its column holds words."""

    key: str
    condition: Condition
    targets: Sequence[float]
    """The number to compare with. For = and != there may be several, or none."""
    words: list[str] | None

    def meets(self, values: np.ndarray) -> np.ndarray:
        """Test the values [N]. An unknown value fails, but an empty cell is none of the words."""
        if compare := _COMPARISONS.get(self.condition.sign):
            return compare(values, self.targets[0]) & np.isfinite(values)
        equal = np.any([values == target for target in (*self.targets, np.nan)], axis=0)
        if self.condition.sign == "=":
            return equal
        return ~equal & (np.isfinite(values) if self.words is None else ~np.isinf(values))


def _number(word: str) -> float | None:
    with suppress(ValueError):
        return STATES[word] if word in STATES else float(word)
    return None


def read_filter(
    key: str, column: Cells, condition: Condition, commas: bool
) -> tuple[Filter, np.ndarray]:
    """Return a condition's filter, and the column's values [N] in the form that it tests."""
    asked = [word.strip().strip("'\"").lower() for word in condition.value.split("|")]
    amounts = [number for number in map(_number, asked) if number is not None]
    is_order = condition.sign in _COMPARISONS
    if is_order and (len(asked) > 1 or not amounts):
        raise LeaseError(f"--where compares {key!r} with {condition.value!r}. Give one number.")
    names_state = cells.is_text(column) and any(word in STATES for word in asked)
    values = None
    if is_order or (len(amounts) == len(asked) and not names_state):
        try:
            values = cells.numbers(key, column, commas, failed=cells.FAILED_READING).ravel()
        except LeaseError:
            if is_order:
                raise
    if values is not None:
        found = Filter(key, condition, amounts, None)
        if condition.sign == "!=" and not np.isin(values, amounts).any():
            warn(f"--where {''.join(condition)} drops nothing: {key!r} never has that value.")
    else:
        codes, texts = cells.distinct(column)
        words = texts.to_pylist()
        lower = enumerate(word.lower() for word in words)
        targets = [code for code, word in lower if word in asked or _number(word) in amounts]
        found = Filter(key, condition, targets, words)
        values = np.where(codes < 0, np.nan, codes)
        if condition.sign == "!=" and not targets:
            _report_absent(found, asked)
    if not found.meets(values).any():
        held = cells.distinct(column[:100_000])[1].to_pylist()
        raise LeaseError(
            f"No row meets --where {''.join(condition)}: {key!r} holds {listing(held, 8)}."
        )
    return found, values


def _report_absent(found: Filter, asked: list[str]) -> None:
    """Warn that a != condition drops nothing, or refuse it if it misspells one of the words."""
    words = found.words or []
    problem = (
        f"--where {''.join(found.condition)} drops nothing: {found.key!r} holds "
        f"{listing(words, 8)}."
    )
    for word in filter(str.isalpha, words):
        lower = word.lower()
        if any(lower.startswith(other) or other.startswith(lower) for other in asked):
            raise LeaseError(f"{problem} Write {found.key}!={word}.")
    warn(problem)


def refuse_contradictions(conditions: Sequence[tuple[str, Condition]]) -> None:
    """Refuse MODE=AUTO beside MODE=CAS, since a row must meet all conditions."""
    for key in dict.fromkeys(key for key, _ in conditions):
        values = [c.value for own, c in conditions if own == key and c.sign == "="]
        if len({value.lower() for value in values}) > 1:
            raise LeaseError(
                f"No row can meet all conditions of --where, since {key!r} has one value at a "
                f'time. To keep any of them, pass --where "{key}={"|".join(values)}".'
            )
