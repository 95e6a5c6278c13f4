"""The blind check: a person compares a policy's imagined episodes with logged ones.

It stops by Wald's sequential probability ratio test, which is run once for each side against a fair
coin. Its answers are stored beside the policy file.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Literal, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
from typing_extensions import TypedDict

from lease_envs.base.arrays import from_named_arrays, named_arrays
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint, require_known_format, write_atomically
from lease_envs.base.options import adapter
from lease_envs.base.text import lease_command, listing
from lease_envs.data.channels import are_unnamed
from lease_envs.evaluation.verdict import CheckOutcome, Evidence, Verdict, decide
from lease_envs.feedback.imagined import ImaginedLabels
from lease_envs.policies.policy import read_policy
from lease_envs.policies.policy_file import policy_file

MAX_ANSWERS = 40
CLEAR_SHARE = 0.75
"""The alternative hypothesis: how often a person who sometimes errs prefers the better side."""
FALSE_VERDICTS = 0.05
"""The significance level: how often, at most, a side that is no better is found to be."""

CHECK_FORMAT = 1
PERSON = "a person"
Answer = Literal["policy", "logs", "tie", "skip"]
_LABELS = {"policy": 1.0, "logs": 0.0, "tie": 0.5}


def _has_won(wins: int, losses: int) -> bool:
    evidence = wins * math.log(2 * CLEAR_SHARE) + losses * math.log(2 * (1 - CLEAR_SHARE))
    return evidence >= -math.log(FALSE_VERDICTS)


@dataclass(frozen=True)
class Tally:
    """The counts of a check's answers, and the outcome of its test."""

    wins: int
    """The number of answers that prefer the policy."""
    losses: int
    ties: int
    pairs_left: int
    by: str = PERSON

    @property
    def answers(self) -> int:
        return self.wins + self.losses + self.ties

    @property
    def outcome(self) -> CheckOutcome:
        """The test is undecided once the remaining answers could not make either side win."""
        if _has_won(self.wins, self.losses):
            return CheckOutcome.PASSED
        if _has_won(self.losses, self.wins):
            return CheckOutcome.FAILED
        left = min(MAX_ANSWERS - self.answers, self.pairs_left)
        leading = max(self.wins, self.losses)
        trailing = min(self.wins, self.losses)
        can_decide = _has_won(leading + left, trailing)
        return CheckOutcome.UNFINISHED if can_decide else CheckOutcome.UNDECIDED

    @property
    def finished(self) -> bool:
        return self.outcome is not CheckOutcome.UNFINISHED

    @property
    def has_decided(self) -> bool:
        return self.outcome in (CheckOutcome.PASSED, CheckOutcome.FAILED)

    @property
    def verdict(self) -> Verdict:
        """The verdict from this check alone."""
        return decide(self.added_to(Evidence())).verdict

    def added_to(self, evidence: Evidence) -> Evidence:
        return replace(evidence, check=self.outcome, check_summary=str(self))

    def __str__(self) -> str:
        tied = f", with {self.ties} tied" if self.ties else ""
        return (
            f"Blind check {self.outcome}: {self.by} preferred the policy to the logs in "
            f"{self.wins} of {self.answers} pairs{tied}."
        )


class _Record(TypedDict):
    format: int
    by: str
    channels: list[str]
    answers: dict[int, Answer]


@dataclass(frozen=True)
class Check:
    """A blind check: pairs of an imagined and a logged episode, and which of each was preferred.

    Attributes:
        pairs: The episodes.
        channels: The names of their readings and actions.
        by: Who answered: a person or a script.
        given: Each answer, by the number of its pair.
    """

    pairs: ImaginedLabels = field(repr=False)
    channels: tuple[str, ...] = field(repr=False)
    by: str = PERSON
    given: Mapping[int, Answer] = field(default_factory=dict)

    @property
    def tally(self) -> Tally:
        said = [*self.given.values()]
        return Tally(
            wins=said.count("policy"),
            losses=said.count("logs"),
            ties=said.count("tie"),
            pairs_left=len(self.pairs) - len(said),
            by=self.by,
        )

    @property
    def verdict(self) -> Verdict:
        """How the policy compares with the logs, by these answers alone."""
        return self.tally.verdict

    @property
    def wins(self) -> int:
        """The number of answers that prefer the policy."""
        return self.tally.wins

    @property
    def answers(self) -> int:
        """The number of answers, with ties and without skips."""
        return self.tally.answers

    @property
    def labels(self) -> ImaginedLabels:
        """The answers as labels, which `update_build` can learn from."""
        numbers = sorted(number for number, said in self.given.items() if said != "skip")
        labels = np.array([_LABELS[self.given[number]] for number in numbers], np.float32)
        return replace(self.pairs[np.array(numbers, int)], labels=labels)

    def answered(self, number: int, said: Answer) -> Self:
        return replace(self, given={**self.given, number: said})

    def without(self, number: int) -> Self:
        return replace(self, given={n: said for n, said in self.given.items() if n != number})

    def in_order_of(self, channels: tuple[str, ...]) -> Self:
        """Return the check with its columns reordered to match these channel names."""
        unnamed = are_unnamed(channels) or are_unnamed(self.channels)
        if unnamed and len(channels) == len(self.channels):
            return replace(self, channels=channels)
        if sorted(channels) != sorted(self.channels):
            raise LeaseError(
                f"The check was made on the channels {listing(self.channels, 10)}, and this build "
                f"has {listing(channels, 10)}. Use it with the build that it was made on."
            )
        steps = self.pairs.steps[..., [*map(self.channels.index, channels)]]
        return replace(self, pairs=replace(self.pairs, steps=steps), channels=channels)

    def __str__(self) -> str:
        return str(self.tally)


def _folder(run: str | PathLike[str]) -> Path:
    file = policy_file(run)
    return file.with_name(f"{file.stem}-checks")


def check_path(run: str | PathLike[str], *, scripted: bool) -> Path:
    """Return where a run's check is stored. The name hashes the weights, so more training starts a
    new one."""
    policy = read_policy(run)
    weights: Iterable[np.ndarray] = chain(*policy.layers, *(policy.correction or ()))
    if policy.integral_action is not None:
        weights = chain(weights, [policy.integral_action.gains])
    return _folder(run) / f"{fingerprint(*weights)[:12]}{'-scripted' * scripted}.json"


def write_check(path: Path, check: Check) -> None:
    path.parent.mkdir(exist_ok=True)
    arrays = {name: np.ascontiguousarray(array) for name, array in named_arrays(check.pairs)}
    write_atomically(path.with_suffix(".safetensors"), save(arrays))
    write_answers(path, check)


def write_answers(path: Path, check: Check) -> None:
    record = _Record(
        format=CHECK_FORMAT, by=check.by, channels=[*check.channels], answers={**check.given}
    )
    write_atomically(path, json.dumps(record, indent=2).encode())


def read_check(path: Path) -> Check:
    try:
        stored = json.loads(path.read_bytes())
        require_known_format(stored["format"], CHECK_FORMAT, path)
        record = adapter(_Record).validate_python(stored)
        pairs = from_named_arrays(ImaginedLabels, load_file(path.with_suffix(".safetensors")))
        if not {*record["answers"]} <= {*range(len(pairs))}:
            raise ValueError("it answers a pair that it does not have")
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        raise LeaseError(
            f"Cannot read the check {path} ({cause}). Copy its folder again, or delete the file "
            "and repeat the check."
        ) from error
    return Check(pairs, tuple(record["channels"]), record["by"], record["answers"])


def tally_of_run(run: str | PathLike[str]) -> Tally | None:
    """Return the tally for a run's present policy. One that decided takes precedence, then a
    finished one, then a person's."""
    if not _folder(run).exists():
        return None
    paths = (check_path(run, scripted=scripted) for scripted in (False, True))
    tallies = [read_check(path).tally for path in paths if path.exists()]
    return max(tallies, key=lambda tally: (tally.has_decided, tally.finished), default=None)


def is_run(path: Path) -> bool:
    file = policy_file(path)
    return file.suffix == ".safetensors" and file.is_file()


def checks_of_run(run: Path) -> list[Check]:
    """List all of a run's checks, including those of the policies that it held earlier."""
    if not (paths := sorted(_folder(run).glob("*.json"))):
        command = lease_command("label", "NAME", "--check", str(run))
        raise LeaseError(f"{run} has no check to learn from. Make one with `{command}`.")
    return [*map(read_check, paths)]
