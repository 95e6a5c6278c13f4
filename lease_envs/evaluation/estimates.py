"""The results of off-policy evaluation: each policy's estimated return, and how they compare."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from typing_extensions import TypedDict

from lease_envs.base.text import aligned
from lease_envs.evaluation.interval import ModelError, reward_margin, sampling_error
from lease_envs.evaluation.measures import Measure, measure_table
from lease_envs.evaluation.robustness import ChangedResult
from lease_envs.evaluation.verdict import Decision, Evidence, Verdict, decide

ONE_SIDED_90 = 1.28
"""The number of standard errors in a one-sided 90% confidence bound."""
SELECTION_QUANTILE = 0.1
"""The posterior quantile of the gain that a choice between two policies uses. Among many reward
samples one often misses a real gain. A verdict is stricter."""


class EstimateEvidence(TypedDict):
    """The part of an estimate's evidence that is stored with a run."""

    gain_sign: int
    obstacle: str
    """The name of an `Obstacle`, or nothing."""
    problem: str


class ExampleRollout(NamedTuple):
    """One episode in the judge's model, for the report to show."""

    observations: np.ndarray
    actions: np.ndarray
    logged_episode: int
    """The logged episode that it starts from."""
    logged_length: int
    case: str
    """`typical`, `best` or `worst`, by its gain over that episode."""


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A policy's mean episode return under the learned reward, from rollouts in a learned model.

    It is never a real score.

    Attributes:
        value: The mean return.
        low: The lower end of its interval: two standard errors, plus the model's bias on the logs.
        high: The upper end of that interval.
        length: The mean length of the rollouts, in steps.
        unfamiliar: The share of their steps that are out of distribution. For the logs it is 0.01.
        error: The standard error of `value` within the model.
        measures: Figures in the user's units, by title, such as the mean set point error.
        gain: The 95% interval of its gain over the logs, over episodes, models and rewards.
        extrapolates: Whether that gain comes from going beyond what the labelled clips show.
        changed: For a plant with set points, its errors under other gains, loads and dead times.
        evidence: What the verdict is decided from.
        imagined: A typical rollout, the best one and the worst one.
        returns: [valuations, members, episodes]: every rollout's return. If the reason for
            terminations is unknown there are two valuations, as failures and as successes.
        sample_gains: [M]: the gain over the logs under each sample of the reward.
        model_error: How large a difference the model's own errors could produce.
    """

    value: float
    low: float
    high: float
    length: float
    unfamiliar: float
    error: float = 0.0
    measures: dict[str, Measure] = field(default_factory=dict)
    gain: tuple[float, float] = (0.0, 0.0)
    extrapolates: bool = False
    changed: list[ChangedResult] = field(default_factory=list, repr=False)
    evidence: Evidence = field(default_factory=Evidence)
    imagined: list[ExampleRollout] = field(default_factory=list, repr=False, compare=False)
    returns: np.ndarray = field(
        default_factory=lambda: np.zeros((1, 1, 1)), repr=False, compare=False
    )
    sample_gains: np.ndarray = field(default_factory=lambda: np.zeros(2), repr=False, compare=False)
    model_error: ModelError = field(default_factory=ModelError, repr=False, compare=False)

    @property
    def decision(self) -> Decision:
        """The verdict, together with the reasons not to deploy the policy."""
        return decide(self.evidence)

    @property
    def stored_evidence(self) -> EstimateEvidence:
        evidence = self.evidence
        obstacle = evidence.obstacle.name if evidence.obstacle else ""
        return {
            "gain_sign": evidence.gain_sign,
            "obstacle": obstacle,
            "problem": self.evidence.estimate_problem,
        }

    @property
    def verdict(self) -> Verdict:
        """How the policy compares with the logs."""
        return self.decision.verdict

    @property
    def obstacle(self) -> str:
        """Why a positive, trusted gain was not enough to be called better. Empty otherwise."""
        return self.decision.obstacle

    @property
    def reason(self) -> str:
        """Why the estimate is not to be trusted. Empty if it is."""
        return f"{self.evidence.reward_problem} {self.evidence.estimate_problem}".strip()

    @property
    def trusted(self) -> bool:
        """Whether the reward and the model passed validation, and the policy stays in the data."""
        return not self.reason

    @property
    def check(self) -> str:
        """What the run's blind check found. Empty if it has none."""
        return self.evidence.check_summary

    @property
    def worst_case(self) -> dict[str, tuple[Measure, str]]:
        """Each mean set point error on the changed plant where it is largest, with that plant."""
        titles = self.changed[0].errors if self.changed else ()
        worst = {t: max(self.changed, key=lambda c: c.errors[t].value) for t in titles}
        return {title: (found.errors[title], found.title) for title, found in worst.items()}

    def lead(self, other: "Estimate") -> float:
        """Compute a one-sided 90% lower bound on the gain over another policy.

        Rollouts are paired by start and by ensemble member, so what those contribute cancels.

        Args:
            other: An estimate from the same build and seed.

        Returns:
            The bound, under the least favourable valuation of terminations.
        """
        gains = self.returns - other.returns
        return min(float(gain.mean()) - ONE_SIDED_90 * sampling_error(gain) for gain in gains)

    def beats(self, other: "Estimate") -> bool:
        """Test whether this policy is better than another, within the model.

        Args:
            other: An estimate from the same build and seed.

        Returns:
            Whether this estimate is trusted and its `lead` is above 0.
        """
        return self.trusted and self.lead(other) > 0

    def surely_beats(self, other: "Estimate") -> bool:
        """Test whether this policy is better than another, allowing for model and reward errors.

        Args:
            other: An estimate from the same build and seed.

        Returns:
            Whether this estimate is trusted and its `lead` exceeds those two errors, which are
            independent and so add in quadrature.
        """
        from_reward = reward_margin(self.sample_gains - other.sample_gains, SELECTION_QUANTILE)
        from_model = max(self.model_error.bias, self.model_error.termination_risk)
        return self.trusted and self.lead(other) > math.hypot(from_model, from_reward)

    def effort(self, other: "Estimate") -> float:
        """Compare the actuator travel of two policies.

        Args:
            other: An estimate from the same build.

        Returns:
            This policy's travel divided by the other's, averaged over the actuators.
        """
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
    """An `Estimate` for each policy, by name. Printing it gives the table of `lease evaluate`.

    Attributes:
        logs: The logged episodes themselves, under the same reward.
        clone: A clone of the logging policy without its action noise.
        check: How the judge's model fared in validation on held-out episodes.
        model_problem: Why that model is not to be trusted. Empty if it passed.
        notes: The reasons not to deploy each of the runs.
    """

    logs: Estimate
    clone: Estimate
    check: str
    model_problem: str = ""
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        everyone = [("(the logs)", self.logs), ("(their clone)", self.clone), *self.items()]
        rows = [("POLICY", "ESTIMATED RETURN", "INTERVAL", "STEPS", "OUTSIDE THE DATA", "VERDICT")]
        for name, found in everyone:
            row = (
                name,
                f"{found.value:,.1f}",
                f"{found.low:,.1f} to {found.high:,.1f}",
                f"{found.length:.0f}",
                f"{found.unfamiliar:.0%}",
                "" if found is self.logs else found.verdict,
            )
            rows.append(row)
        table = measure_table({name: found.measures for name, found in everyone})
        worst = [
            f"{name}: on a plant with {change}, {title[0].lower()}{title[1:]} is {measure.amount}."
            for name, found in self.items()
            for title, (measure, change) in found.worst_case.items()
        ]
        table += ["The worst case among the changed plants:", *worst, ""] * bool(worst)
        remarks = [
            f"{name}: {remark}"
            for name, found in self.items()
            for remark in (found.check, found.evidence.estimate_problem, found.obstacle)
            if remark not in self.check
        ]
        note = "These are estimates of the learned reward from a learned model, not real scores."
        return "\n".join([*aligned(rows), "", *table, note, self.check, *remarks, *self.notes])
