"""Model selection for `improve`: which candidate is kept, and why. It rests on the judge alone."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from lease_agents.improve.candidates import BC, PID
from lease_envs import Build, Estimate, Estimates, Verdict

CLONE = "weighted clone"
MAX_EFFORT = 1.5
"""The limit on a kept policy's actuator travel, as a multiple of the logs' or the incumbent's."""
CAP_SLACK = 1.1
"""Training meets a cap on travel in its own rollouts, so it holds only roughly in the judge's."""


def overworked(estimates: Estimates, build: Build, cap: float | None = None) -> list[str]:
    """List the candidates with too much actuator travel.

    Without the user's `cap`, there is no limit if the reward already accounts for travel.
    """
    first = incumbent(estimates)
    others = {name: found for name, found in estimates.items() if name != first}
    if cap:
        return [name for name in others if others[name].effort(estimates.logs) > CAP_SLACK * cap]
    if build.reward_sees_travel:
        return []
    usual = estimates.logs, estimates[first]
    return [name for name, found in others.items() if min(map(found.effort, usual)) > MAX_EFFORT]


def incumbent(estimates: Mapping[str, Estimate]) -> str:
    """Name the simplest candidate that suits the logs: a PID, a clone of people, or the clone."""
    return next((name for name in (PID.name, BC.name) if name in estimates), CLONE)


def replaces_incumbent(name: str, estimates: Mapping[str, Estimate]) -> bool:
    """Return whether a candidate beats the incumbent by more than model and reward errors could
    explain.

    A model of contacts can make a good clone of people look poor, and a PID is what an engineer
    can check. So to replace either, a candidate must be shown to beat the logs too.
    """
    found = estimates[name]
    first = incumbent(estimates)
    if first != CLONE and found.verdict is not Verdict.BETTER:
        return False
    return found.surely_beats(estimates[first])


def with_half_its_gain(found: Estimate, base: Estimate) -> Estimate:
    return replace(found, returns=(found.returns + base.returns) / 2)


def comparable(estimates: Mapping[str, Estimate], in_model: Collection[str]) -> dict[str, Estimate]:
    """Return the estimates by which the candidates are compared with each other.

    Where episodes terminate, those that trained `in_model` count with half their gain. They learn
    ways not to fall that work only in a model, and the judge's model shares many of those errors.
    """
    base = estimates[incumbent(estimates)]
    halved = in_model if base.model_error.termination_risk else ()
    return {n: with_half_its_gain(e, base) if n in halved else e for n, e in estimates.items()}


def choose(estimates: Mapping[str, Estimate], in_model: Collection[str] = ()) -> str:
    """Go through the candidates in order, and keep each that may replace the incumbent and beats
    the last kept. One that is shown to beat the logs also replaces one that is not, unless it loses
    to it.

    The list begins with the most reliable. Among estimates that the judge cannot tell apart, the
    highest is often just the most overestimated.
    """
    kept = incumbent(estimates)
    compared = comparable(estimates, in_model)
    for name, found in compared.items():
        held = compared[kept]
        is_shown = found.verdict is Verdict.BETTER and held.verdict is not Verdict.BETTER
        # Where episodes terminate, a policy must also outweigh falls that no model predicts.
        wins_by_verdict = (
            is_shown
            and name != CLONE
            and not held.beats(found)
            and not found.model_error.termination_risk
        )
        if wins_by_verdict or (replaces_incumbent(name, estimates) and found.beats(held)):
            kept = name
    return kept


def is_hopeless(name: str, kept: str, estimates: Mapping[str, Estimate]) -> bool:
    """Return whether a candidate, a third trained, has clearly less than half the kept one's gain.

    Training gains most at first, so it would not catch up.
    """
    if name in (kept, incumbent(estimates)):
        return False
    halfway = with_half_its_gain(estimates[kept], estimates[incumbent(estimates)])
    return halfway.lead(estimates[name]) > 0


def why(name: str, estimates: Estimates, chosen: str, left_out: Mapping[str, str]) -> str:
    """Say why a candidate was kept, or was not."""
    first = incumbent(estimates)
    title = "the clone" if first == CLONE else first
    if name == chosen:
        above = f"the judge prefers it to {title}, and finds no other clearly better still"
        return f"Kept: {'no other is clearly better' if name == first else above}."
    if name in left_out:
        return left_out[name]
    if name != first and not estimates[name].trusted:
        return "Its estimate cannot be trusted."
    if name != first and not replaces_incumbent(name, estimates):
        others = title if first == CLONE else f"both {first} and the logs"
        return f"It is not clearly better than {others}."
    if estimates[chosen].beats(estimates[name]):
        return f"The judge finds {chosen} better."
    if estimates[name].model_error.termination_risk and estimates[name].beats(estimates[chosen]):
        return f"Its gain was learned in the model, so it counts for less than that of {chosen}."
    return f"The judge cannot tell it from {chosen}, which is the more reliable."
