"""The one place that decides whether a policy is better than the logs, and whether to deploy it.

Estimates, blind checks, real trials and stored runs each collect what they know as `Evidence`, and
pass it to `decide`. Nothing else sets or overrides a verdict.
"""

from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    """How a policy compares with the controller that produced the logs.

    A verdict is also its own text, so it can be printed, stored as JSON or compared with a string.

    Examples:
        >>> Verdict.BETTER == "better than the logs"
        True
        >>> print(Verdict.CANNOT_TELL)
        cannot tell
    """

    BETTER = "better than the logs"
    WORSE = "worse than the logs"
    CANNOT_TELL = "cannot tell"


class CheckOutcome(StrEnum):
    """The state of a blind check's sequential test."""

    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"
    UNFINISHED = "unfinished"


class Obstacle(StrEnum):
    """What keeps an estimated gain from being called better, and what can settle it."""

    SAMPLING = "The gain is uncertain: the episodes vary so widely that it may be chance."
    MODEL = (
        "The gain is uncertain: the model's own error could account for it. A plant test or a real "
        "trial can settle that."
    )
    REWARD = (
        "The gain is uncertain: under some rewards that fit your labels, it disappears. A blind "
        "check can settle that."
    )
    UNLABELLED = (
        "The gain is uncertain: it comes from going beyond what the labelled clips show. A blind "
        "check can settle that."
    )
    ENDS = (
        "The verdict depends on whether an episode ends in success or in failure. Build with "
        "--ends."
    )
    GOAL = "It reaches the goal less often than the logs do."
    FRAGILE = "On a mildly changed plant it does worse than the present controller."

    @property
    def is_for_a_check(self) -> bool:
        """Whether a blind check can lift it. The person sees only what the model generates."""
        return self in (Obstacle.SAMPLING, Obstacle.REWARD, Obstacle.UNLABELLED)


JUDGED_WORSE = f"The judge finds it {Verdict.WORSE}."
NOT_SHOWN = (
    "Nothing shows that it beats the present controller. `lease evaluate NAME RUN` says what "
    "would, and records an estimate, or with --trial a real trial."
)


def interval_sign(low: float, high: float) -> int:
    """Return 1 if the interval lies wholly above 0, -1 if it lies wholly below, and else 0."""
    return int(low > 0) - int(high < 0)


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Everything that bears on a policy's verdict. An empty text means that there is no problem."""

    gain_sign: int = 0
    """The `interval_sign` of the policy's gain over the logs."""
    obstacle: Obstacle | None = None
    estimate_problem: str = ""
    """Why the interval cannot be trusted, such as a model that failed its validation."""
    reward_problem: str = ""
    """Why the learned reward cannot be trusted."""
    check: CheckOutcome | None = None
    """The outcome of the policy's blind check, if one was begun."""
    check_summary: str = ""
    run_problems: tuple[str, ...] = ()
    """What is on record against the training run, such as that it was stopped early."""
    real_sign: int = 0
    """1 if a real score or trial speaks for the policy, and -1 if a trial speaks against it."""


@dataclass(frozen=True)
class Decision:
    """A verdict, with what follows from it.

    Attributes:
        verdict: How the policy compares with the logs.
        obstacle: Why a positive, trusted gain was not enough to be called better. Empty otherwise.
        doubts: The reasons not to deploy the policy. `lease deploy` refuses one that has any.
    """

    verdict: Verdict
    obstacle: str
    doubts: tuple[str, ...]

    @property
    def recommended(self) -> bool:
        """Whether the policy is better than the logs, and nothing speaks against deploying it."""
        return self.verdict is Verdict.BETTER and not self.doubts


def decide(evidence: Evidence) -> Decision:
    """Turn the evidence into a decision.

    The present controller is the baseline, so a policy needs evidence in its favour. A blind check
    can reveal the reward's errors but not the model's, because the person watches episodes that the
    model generated. So a failed check overrules the estimate, whereas a passed one only lifts the
    doubts about the reward.
    """
    trusted = not (evidence.estimate_problem or evidence.reward_problem)
    is_lasting = evidence.obstacle is not None and not evidence.obstacle.is_for_a_check
    shows_gain = trusted and evidence.gain_sign > 0 and not is_lasting
    shows_loss = trusted and evidence.gain_sign < 0
    finished = evidence.check not in (None, CheckOutcome.UNFINISHED)

    if evidence.check is CheckOutcome.FAILED:
        verdict = Verdict.WORSE
    elif evidence.check is CheckOutcome.PASSED:
        contradicted = shows_loss or evidence.estimate_problem or is_lasting
        verdict = Verdict.CANNOT_TELL if contradicted else Verdict.BETTER
    elif shows_loss:
        verdict = Verdict.WORSE
    elif shows_gain and not finished:
        verdict = Verdict.BETTER
    else:
        verdict = Verdict.CANNOT_TELL

    doubts = [*evidence.run_problems]
    if evidence.real_sign < 0:
        doubts.append(f"A real trial found it {Verdict.WORSE}.")
    if shows_loss and evidence.real_sign <= 0:
        doubts.append(JUDGED_WORSE)
    if evidence.reward_problem:
        doubts.append(evidence.reward_problem)
    if evidence.check is CheckOutcome.FAILED:
        doubts.append(evidence.check_summary)
    if not doubts and verdict is not Verdict.BETTER and not evidence.real_sign:
        doubts.append(NOT_SHOWN)

    is_open = verdict is Verdict.CANNOT_TELL and (is_lasting or (trusted and not finished))
    obstacle = str(evidence.obstacle or "") if is_open else ""
    return Decision(verdict, obstacle, tuple(dict.fromkeys(doubts)))
