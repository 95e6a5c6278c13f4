"""When to stop labelling: once the reward follows the person, and labels no longer change it."""

from typing import NamedTuple

import numpy as np

MIN_LABELS = 30
MIN_CHECKS = 15
STEADY = 0.95
"""The share of pairs that the reward must order as it did with a quarter fewer labels."""
SURE = 3.3
HOPEFUL = 1.65
"""In standard deviations above chance. The first is high, as it is tried after every answer."""


class Checks(NamedTuple):
    """How the reward's guesses on random questions compare with the answers that followed."""

    made: int
    above_chance: float
    """In standard deviations."""
    text: str


class Advice(NamedTuple):
    stop: bool
    advice: str
    evidence: str


def agreement(before: np.ndarray, now: np.ndarray) -> float:
    """The share of pairs of clips that two lists of returns put in the same order."""
    first, second = np.triu_indices(len(now), 1)
    return float(np.mean((before[first] > before[second]) == (now[first] > now[second])))


def advise(labels: int, steadiness: float | None, checks: Checks) -> Advice:
    """A person who errs holds the checks down for ever, so those only have to rule out chance."""
    if labels < MIN_LABELS or steadiness is None:
        return Advice(False, "Keep going: it is too early to tell", checks.text)
    evidence = f"{checks.text} The latest labels reordered {1 - steadiness:.0%} of pairs."
    if checks.made >= MIN_CHECKS and checks.above_chance < HOPEFUL:
        cause = "If they are consistent, the logs may lack a channel that you judge by."
        return Advice(False, "The reward cannot predict your answers", f"{cause} {checks.text}")
    if steadiness < STEADY:
        return Advice(False, "More labels will help: the reward is still changing", evidence)
    if checks.above_chance < SURE:
        return Advice(False, "Keep going: the reward needs more checks", evidence)
    return Advice(True, "You can stop: the reward has settled", evidence)
