"""The account of what became of each row of the logs, which `lease inspect` prints."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

FILTERED = "left out by --where"


@dataclass
class Account:
    """What became of the input's rows. Each one is used, merged or dropped.

    Attributes:
        rows: The number of rows that were read.
        used: How many of them gave a step its values.
        merged: The rows that were folded into another row's step, counted by reason.
        dropped: The rows that are in no step, counted by reason.
        held: For each channel, the number of steps that keep its last written value.
        bridged: For each channel, the number of missing values that were filled in.
        notes: What was inferred about the time axis, a sentence each.
    """

    rows: int = 0
    used: int = 0
    merged: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    held: Counter[str] = field(default_factory=Counter)
    bridged: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        """Add up the accounts of several files."""
        return cls(
            rows=sum(part.rows for part in parts),
            used=sum(part.used for part in parts),
            merged=sum((part.merged for part in parts), Counter()),
            dropped=sum((part.dropped for part in parts), Counter()),
            held=sum((part.held for part in parts), Counter()),
            bridged=sum((part.bridged for part in parts), Counter()),
            notes=[*dict.fromkeys(note for part in parts for note in part.notes)],
        )

    def lines(self) -> Iterator[tuple[str, str]]:
        """Yield a heading and a text for each entry that is not zero."""
        yield "Rows", f"{self.rows:,} read, {self.used:,} used"
        for heading, reasons in (("Merged", self.merged), ("Dropped", self.dropped)):
            for reason, count in (+reasons).most_common():
                yield heading, f"{count:,} row{'s' * (count > 1)}: {reason}"
        if +self.held:
            yield "Held", f"{by_channel(self.held)}, from the last value written (see --hold)"
        if +self.bridged:
            yield "Bridged", by_channel(self.bridged)
        for note in self.notes:
            yield "Time", note


def by_channel(counts: Counter[str], most: int = 12) -> str:
    """List the channels with the largest counts."""
    counts = +counts
    listed = ", ".join(f"{count:,} in {name!r}" for name, count in counts.most_common(most))
    return listed + f", and some in {len(counts) - most} more channels" * (len(counts) > most)
