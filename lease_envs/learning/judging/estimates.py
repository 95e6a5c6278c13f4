"""What the judge says of policies."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lease_envs.base.text import aligned
from lease_envs.learning.judging.measures import Measure, standard_error

BETTER = "better than the logs"
WORSE = "worse than the logs"
UNKNOWN = "cannot tell"
NINE_IN_TEN = 1.28
"""Standard errors."""
OVERRULED = 0.1
"""The share of rival rewards that a choice between two policies may go against. Among many
members, one often denies a gain that is real. A verdict overrules none."""
MAX_SHOWN_TRAVELS = 4


class Imagined(NamedTuple):
    """One episode in the judge's model."""

    observations: np.ndarray
    actions: np.ndarray
    logged_episode: int
    """The one whose start it has."""
    logged_length: int
    case: str
    """`typical`, `best` or `worst`, by its gain over that one."""


def chance(returns: np.ndarray) -> float:
    """The standard error over episodes [members, episodes], or over members if that is more."""
    return max(standard_error(returns.ravel()), standard_error(returns.mean(axis=1)))


def disputed(gains: np.ndarray, overruled: float = 0) -> float:
    """The part of a gain that the least favourable of the reward's members [M] denies, once the
    share `overruled` of them is set aside.

    Their deviation would not do: they often agree that there is a gain, and not on its size.
    """
    return float(max(gains.mean() - np.quantile(gains, overruled, method="lower"), 0))


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """How large a difference the model's own errors could give."""

    miss: float = 0.0
    """How far it is off on the logs' own behaviour."""
    steps: float = 0.0
    """By how many it may misjudge an episode's length."""
    step_worths: tuple[float, ...] = (0.0,)
    """What one more step adds, under each valuation."""
    risk: float = 0.0
    """What a new policy may lose by ends that no model foresees."""

    def for_gains(self, longer_by: float) -> np.ndarray:
        """[valuations], for episodes that are longer by this many steps. For losses, negate it."""
        doubted = np.clip(longer_by, -self.steps, self.steps)
        return self.miss + np.maximum(doubted * np.array(self.step_worths), 0)


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Of an episode's mean return under the learned reward. It is never a real score."""

    value: float
    low: float
    high: float
    """`low` to `high` covers chance, the spread of the judge's members and its miss on the logs."""
    length: float
    unfamiliar: float
    """The share of steps outside the data, where the logs' own is 0.01."""
    verdict: str = ""
    reason: str = ""
    """Why it is not to be trusted."""
    obstacle: str = ""
    """What keeps a trusted gain from being called better."""
    model_trusted: bool = True
    """False if `reason` lies in the model, and not only in the reward."""
    check: str = ""
    """What the run's blind check found, if it has one."""
    error: float = 0.0
    """The standard error of `value` within the model."""
    allowance: Allowance = field(default_factory=Allowance, repr=False, compare=False)
    measures: dict[str, Measure] = field(default_factory=dict)
    imagined: list[Imagined] = field(default_factory=list, repr=False, compare=False)
    returns: np.ndarray = field(
        default_factory=lambda: np.zeros((1, 1, 1)), repr=False, compare=False
    )
    """[valuations, members, episodes]. Where nobody knows why episodes end, there are two
    valuations: with an end as a failure, and as a success."""
    rivals: np.ndarray = field(default_factory=lambda: np.zeros(2), repr=False, compare=False)
    """Its gain over the logs, under each member of the reward."""

    @property
    def trusted(self) -> bool:
        return not self.reason

    @property
    def beats_the_logs(self) -> bool:
        return self.verdict == BETTER

    def lead(self, other: "Estimate") -> float:
        """By how much this policy is above another of the same seed, with a chance of 9 in 10,
        and whatever an end of unknown reason is worth.

        Episodes are compared in pairs, so what a start or a member gives to both cancels.
        """
        gains = self.returns - other.returns
        return min(float(gain.mean()) - NINE_IN_TEN * chance(gain) for gain in gains)

    def beats(self, other: "Estimate") -> bool:
        """Whether the judge supports this policy over another."""
        return self.trusted and self.lead(other) > 0

    def surely_beats(self, other: "Estimate") -> bool:
        """`beats`, by more than the errors of the model and of the reward could give. They are
        independent, so their squares add."""
        doubt = disputed(self.rivals - other.rivals, OVERRULED)
        allowed = max(self.allowance.miss, self.allowance.risk)
        return self.trusted and self.lead(other) > math.hypot(allowed, doubt)

    def effort(self, other: "Estimate") -> float:
        """How many times as far as the other's its actuators travel, on their average."""
        ratios = [
            measure.value / other.measures[title].value
            for title, measure in self.measures.items()
            if measure.kind == "travel" and other.measures[title].value > 0
        ]
        return float(np.mean(ratios)) if ratios else 1.0

    def __str__(self) -> str:
        span = f"{self.value:,.1f} ({self.low:,.1f} to {self.high:,.1f})"
        remarks = f"{self.check} {self.reason or self.obstacle}".strip()
        return f"estimated learned return {span}: {self.verdict}. {remarks}".strip()


class Estimates(dict[str, Estimate]):
    """By policy. `logs` is the logged episodes under the same reward, `clone` is their behaviour
    without its noise, and `check` says how the judge did on what is known."""

    logs: Estimate
    clone: Estimate
    check: str
    notes: Sequence[str] = ()
    """What is known against the runs themselves."""

    def __str__(self) -> str:
        everyone = [("(the logs)", self.logs), ("(their clone)", self.clone), *self.items()]
        rows = [("POLICY", "ESTIMATED RETURN", "INTERVAL", "STEPS", "OFF THE DATA", "VERDICT")]
        for name, found in everyone:
            interval = f"{found.low:,.1f} to {found.high:,.1f}"
            off = f"{found.unfamiliar:.0%}"
            rows.append(
                (name, f"{found.value:,.1f}", interval, f"{found.length:.0f}", off, found.verdict)
            )
        table = measure_table({name: found.measures for name, found in everyone})
        remarks = [
            f"{name}: {remark}"
            for name, found in self.items()
            for remark in (found.check, found.reason, found.obstacle)
            if remark not in ("", self.check)
        ]
        note = "These are estimates of the learned reward from a learned model, not real scores."
        return "\n".join([*aligned(rows), "", *table, note, self.check, *remarks, *self.notes])


def measure_table(measures: Mapping[str, Mapping[str, Measure]]) -> list[str]:
    """Lines, with a row for each policy."""
    if not (titles := shown_titles(next(iter(measures.values())))):
        return []
    rows = [(name, *(str(own[title]) for title in titles)) for name, own in measures.items()]
    return [*aligned([("POLICY", *titles), *rows]), ""]


def shown_titles(measures: Mapping[str, Measure]) -> list[str]:
    """A robot's many joints would make a table too wide."""
    kinds = {title: measure.kind for title, measure in measures.items()}
    few = [*kinds.values()].count("travel") <= MAX_SHOWN_TRAVELS
    return [title for title, kind in kinds.items() if few or kind != "travel"]
