"""Model selection for `improve`: which candidate is kept, which trains next, and when to stop.

Every choice rests on the judge's estimates alone.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from lease_agents.improve.candidates import (
    BC,
    PID,
    PID_WITH_NETWORK,
    Candidate,
    candidates,
    first_round,
)
from lease_agents.improve.workers import Job
from lease_envs import Build, Estimate, Estimates, RunFolder, Verdict, evaluator, load_policy

CLONE = "weighted clone"
MAX_EFFORT = 1.5
"""The limit on a kept policy's actuator travel, as a multiple of the logs' or the incumbent's."""
SELECTION_SEED = 1
"""It seeds the rollouts by which candidates are chosen. The verdicts come from others."""
CAP_SLACK = 1.1
"""Training meets a cap on travel in its own rollouts, so it holds only roughly in the judge's."""
_CAP_FLAGS = {"pid": "--max-travel", "bptt": "--max-effort"}

FIRST_EVALUATION = 3
"""A candidate is first evaluated after its steps divided by this."""
CHECKPOINTS = 15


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


def choose(estimates: Mapping[str, Estimate]) -> str:
    """Go through the candidates in order, and keep each that may replace the incumbent and beats
    the last kept. One that is shown to beat the logs also replaces one that is not, unless it loses
    to it.

    The list begins with the most reliable. Among estimates that the judge cannot tell apart, the
    highest is often just the most overestimated.
    """
    kept = incumbent(estimates)
    for name, found in estimates.items():
        held = estimates[kept]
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
    halfway = (estimates[kept].returns + estimates[incumbent(estimates)].returns) / 2
    return replace(estimates[kept], returns=halfway).lead(estimates[name]) > 0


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
    return f"The judge cannot tell it from {chosen}, which is the more reliable."


def progress_of(folder: Path) -> tuple[int, int] | None:
    """Return the steps that a run has made and its total, or None if it has no result yet."""
    if (result := RunFolder(folder).read_result()) is None:
        return None
    return result["step"], result["settings"]["steps"]


class CandidateSearch:
    """Schedules and evaluates the candidates.

    All its state is in their folders, so a new search continues where another stopped.

    Args:
        build: The build that they train on.
        folder: The run's folder.
        patience: The search ends once this many candidates after the kept one have gained nothing.
            Until one replaces the clone, it tries one of each kind.
        seed: The run's seed.
        device: The torch device.
        words: Flags for every new candidate.
        max_travel: The user's cap on actuator travel, as a multiple of the logs'.
    """

    def __init__(
        self,
        build: Build,
        folder: Path,
        *,
        patience: int,
        seed: int,
        device: str,
        words: list[str],
        max_travel: float | None = None,
    ) -> None:
        self.build = build
        self.folder = folder / "candidates"
        self.patience = patience
        self.seed = seed
        self.device = device
        self.words = words
        self.max_travel = max_travel
        self.steps: dict[str, int] = {}
        """The step at which each candidate was last evaluated."""
        self.dropped: set[str] = set()
        self._totals: dict[str, int] = {}
        first = first_round(build)
        self._supply = candidates(first, ends=bool(build.data.terminations.any()))
        self._listed: list[Candidate] = []
        self._first_round = len(first)

    @cached_property
    def _evaluate(self) -> Callable[[Mapping[str, object]], Estimates]:
        """The evaluator is made on first use, so that the first candidates train meanwhile."""
        return evaluator(self.build, seed=SELECTION_SEED, device=self.device)

    @cached_property
    def estimates(self) -> Estimates:
        return self._evaluate({CLONE: self.build.guidance_on(self.device).policy})

    def _first(self, count: int) -> list[Candidate]:
        self._listed += islice(self._supply, max(count - len(self._listed), 0))
        return self._listed[:count]

    def _begun(self) -> list[str]:
        """List the candidates that have a folder, in order. Any others come last."""
        names = {place.name for place in self.folder.glob("*") if place.is_dir()}
        listed = self._first(len(names) + self._first_round)
        own = [candidate.name for candidate in listed if candidate.name in names]
        return [*own, *sorted(names - {*own})]

    def judge(self, running: list[str]) -> None:
        """Evaluate every candidate that is not running and has trained since it was last
        evaluated."""
        if not (begun := self._begun()):
            return
        estimates = self.estimates
        for name in begun:
            place = self.folder / name
            if str(place) not in running and (found := progress_of(place)):
                done, self._totals[name] = found
                # An incumbent is kept without a verdict, so a few steps must not pass for one.
                least = _first_evaluation(self._totals[name]) if name in (BC.name, PID.name) else 1
                if done >= least and done != self.steps.get(name):
                    self.steps[name] = done
                    estimates |= self._evaluate({name: load_policy(place)})
            if name in estimates:  # The choice goes by the list's order.
                estimates[name] = estimates.pop(name)
        kept = self.kept
        self.dropped = {
            name
            for name, done in self.steps.items()
            if done == _first_evaluation(self._totals[name]) < self._totals[name]
            and is_hopeless(name, kept, self.estimates)
        }

    @property
    def left_out(self) -> dict[str, str]:
        """The candidates that may not be kept, each with the reason.

        A task's policy is only ever scored in its simulator, so it may go beyond the labels.
        """
        estimates = self.estimates
        beyond = [name for name, found in estimates.items() if found.extrapolates]
        reasons = dict.fromkeys(
            () if self.build.task else {*beyond} - {incumbent(estimates)},
            "Its gain comes from going beyond the labelled clips, which needs a blind check.",
        )
        tired = overworked(estimates, self.build, self.max_travel)
        return reasons | dict.fromkeys(
            tired, "It works the actuators much harder than the logs do."
        )

    @property
    def kept(self) -> str:
        left_out = self.left_out
        estimates = self.estimates
        kept = choose({name: found for name, found in estimates.items() if name not in left_out})
        if kept != CLONE or estimates[kept].verdict is Verdict.BETTER or self.build.model_doubt:
            return kept
        # A gain that is not yet shown is worth a check or a trial, and this clone is not.
        tired = overworked(estimates, self.build, self.max_travel)
        others = {name: found for name, found in estimates.items() if name not in tired}
        if self.build.world.residuals is None:
            return choose(others)
        return max(others, key=lambda name: others[name].lead(estimates[CLONE]))

    def _allowed(self) -> list[Candidate]:
        least = self._first(max(self._first_round, self.patience))
        if not self.steps or PID_WITH_NETWORK in least:  # Repeats of it gain little.
            return least
        names = [candidate.name for candidate in self._listed]
        if (kept := self.kept) not in names or kept == incumbent(self.estimates):
            return least
        return self._first(names.index(kept) + 1 + self.patience)

    def jobs(self, running: list[str]) -> Iterator[Job]:
        """Yield the jobs that could start beside the `running` ones."""
        for candidate in self._allowed():
            place = self.folder / candidate.name
            if str(place) in running or candidate.name in self.dropped:
                continue
            done, total = progress_of(place) or (0, candidate.steps)
            if done < total:
                pauses = done < _first_evaluation(total) and candidate not in (BC, PID)
                words = [*self._naming(candidate), "--device", self.device]
                words += ["--stop-after", str(_first_evaluation(total))] * pauses
                yield Job(str(place), candidate.agent, words)

    def _naming(self, candidate: Candidate) -> list[str]:
        place = self.folder / candidate.name
        if RunFolder(place).has_checkpoint:
            return ["--resume", str(place)]
        flags = candidate.flags.split()
        if self.max_travel and (flag := _CAP_FLAGS.get(candidate.agent)) and flag not in flags:
            flags += [flag, str(self.max_travel)]
        return [
            *flags,
            *self.words,
            *("--run-folder", str(place)),
            *("--steps", str(candidate.steps)),
            *("--seed", str(self.seed + candidate.seed)),
            *("--eval-episodes", "0"),
            *("--checkpoint-every", str(max(candidate.steps // CHECKPOINTS, 1))),
        ]


def _first_evaluation(steps: int) -> int:
    return max(steps // FIRST_EVALUATION, 1)
