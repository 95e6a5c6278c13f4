"""How `improve` chooses among its candidates, from the judge's estimates alone."""

from collections.abc import Mapping
from dataclasses import replace

from lease_agents.candidates import BC
from lease_envs import Build, Estimate, Estimates

CLONE = "weighted clone"
MAX_EFFORT = 1.5
"""How many times as far as in the logs, or under the clone, a kept policy's actuators travel."""


def overworked(estimates: Estimates, build: Build) -> list[str]:
    """The candidates that work the actuators much harder, unless the labels have a say in that."""
    if build.reward_sees_travel:
        return []
    usual = estimates.logs, estimates[baseline(estimates)]
    return [name for name, found in estimates.items() if min(map(found.effort, usual)) > MAX_EFFORT]


def baseline(estimates: Mapping[str, Estimate]) -> str:
    """The clone that suits the logs. `bc` is trained only on demonstrations."""
    return BC.name if BC.name in estimates else CLONE


def replaces_baseline(name: str, estimates: Mapping[str, Estimate]) -> bool:
    """A clone owes nothing to the model, so a gain that errors could give is none. A model of
    contacts can make a good clone of people look poor, so there the logs must be beaten too."""
    found = estimates[name]
    clone = baseline(estimates)
    return found.surely_beats(estimates[clone]) and (clone == CLONE or found.beats_the_logs)


def choose(estimates: Mapping[str, Estimate]) -> str:
    """The clone, or the last candidate in turn that may replace it, and beats the one kept so far.

    The list begins with the most reliable. Among estimates that the judge cannot tell apart, the
    highest is often just the most overrated.
    """
    kept = baseline(estimates)
    for name, found in estimates.items():
        if replaces_baseline(name, estimates) and found.beats(estimates[kept]):
            kept = name
    return kept


def is_hopeless(name: str, kept: str, estimates: Mapping[str, Estimate]) -> bool:
    """Whether a candidate that is a third trained lies clearly below half of the kept one's gain.
    Training gains most at first, so it would not catch up."""
    if name in (kept, BC.name):
        return False
    halfway = (estimates[kept].returns + estimates[baseline(estimates)].returns) / 2
    return replace(estimates[kept], returns=halfway).lead(estimates[name]) > 0


def why(name: str, estimates: Estimates, chosen: str, left_out: list[str]) -> str:
    """Why a candidate was kept, or was not."""
    clone = baseline(estimates)
    if name == chosen:
        above = "the judge finds it better than the clone, and no other clearly better still"
        return f"Kept: {'no other is clearly better' if name == clone else above}."
    if name in left_out:
        return "It works the actuators much harder than the logs do."
    if name != clone and not estimates[name].trusted:
        return "Its estimate cannot be trusted."
    if name != clone and not replaces_baseline(name, estimates):
        rivals = "the clone" if clone == CLONE else f"both {clone} and the logs"
        return f"It is not clearly better than {rivals}."
    if estimates[chosen].beats(estimates[name]):
        return f"The judge finds {chosen} better."
    return f"The judge cannot tell it from {chosen}, which is the more reliable."
