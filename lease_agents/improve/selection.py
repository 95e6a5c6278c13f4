"""Model selection for `improve`: which candidate is kept, which trains next, and when to stop.

Every choice rests on the judge's estimates alone.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from lease_agents.improve.candidates import BC, Candidate, candidates, first_round
from lease_agents.improve.workers import Job
from lease_envs import Build, Estimate, Estimates, RunFolder, Verdict, evaluator, load_policy

CLONE = "weighted clone"
MAX_EFFORT = 1.5
"""The limit on a kept policy's actuator travel, as a multiple of the logs' or the clone's."""

FIRST_EVALUATION = 3
"""A candidate is first evaluated after its steps divided by this."""
CHECKPOINTS = 15


def overworked(estimates: Estimates, build: Build) -> list[str]:
    """List the candidates with too much actuator travel, unless the reward already accounts for
    it."""
    if build.reward_sees_travel:
        return []
    usual = estimates.logs, estimates[baseline(estimates)]
    return [name for name, found in estimates.items() if min(map(found.effort, usual)) > MAX_EFFORT]


def baseline(estimates: Mapping[str, Estimate]) -> str:
    """Name the clone that suits the logs. `bc` is trained only on demonstrations."""
    return BC.name if BC.name in estimates else CLONE


def replaces_baseline(name: str, estimates: Mapping[str, Estimate]) -> bool:
    """Return whether a candidate beats the clone by more than model and reward errors could
    explain.

    The clone does not depend on the model, so it is the safer choice. A model of contacts can make
    a good clone of people look poor, so to replace `bc` a candidate must beat the logs too.
    """
    found = estimates[name]
    clone = baseline(estimates)
    needs_verdict = clone != CLONE
    if needs_verdict and found.verdict is not Verdict.BETTER:
        return False
    return found.surely_beats(estimates[clone])


def choose(estimates: Mapping[str, Estimate]) -> str:
    """Go through the candidates in order, and keep each that may replace the clone and beats the
    last kept.

    The list begins with the most reliable. Among estimates that the judge cannot tell apart, the
    highest is often just the most overestimated.
    """
    kept = baseline(estimates)
    for name, found in estimates.items():
        if replaces_baseline(name, estimates) and found.beats(estimates[kept]):
            kept = name
    return kept


def is_hopeless(name: str, kept: str, estimates: Mapping[str, Estimate]) -> bool:
    """Return whether a candidate, a third trained, has clearly less than half the kept one's gain.

    Training gains most at first, so it would not catch up.
    """
    if name in (kept, BC.name):
        return False
    halfway = (estimates[kept].returns + estimates[baseline(estimates)].returns) / 2
    return replace(estimates[kept], returns=halfway).lead(estimates[name]) > 0


def why(name: str, estimates: Estimates, chosen: str, left_out: list[str]) -> str:
    """Say why a candidate was kept, or was not."""
    clone = baseline(estimates)
    if name == chosen:
        above = "the judge finds it better than the clone, and no other clearly better still"
        return f"Kept: {'no other is clearly better' if name == clone else above}."
    if name in left_out:
        return "It works the actuators much harder than the logs do."
    if name != clone and not estimates[name].trusted:
        return "Its estimate cannot be trusted."
    if name != clone and not replaces_baseline(name, estimates):
        others = "the clone" if clone == CLONE else f"both {clone} and the logs"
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
    """

    def __init__(
        self, build: Build, folder: Path, *, patience: int, seed: int, device: str, words: list[str]
    ) -> None:
        self.build = build
        self.folder = folder / "candidates"
        self.patience = patience
        self.seed = seed
        self.device = device
        self.words = words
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
        return evaluator(self.build, device=self.device)

    @cached_property
    def estimates(self) -> Estimates:
        return self._evaluate({CLONE: self.build.guidance_on(self.device).policy})

    def _first(self, count: int) -> list[Candidate]:
        self._listed += islice(self._supply, max(count - len(self._listed), 0))
        return self._listed[:count]

    def _begun(self) -> list[str]:
        """List the candidates that have a folder, in order. There may be gaps among them."""
        names = {place.name for place in self.folder.glob("*") if place.is_dir()}
        listed = self._first(len(names) + self._first_round)
        return [candidate.name for candidate in listed if candidate.name in names]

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
                # `bc` is trusted without a verdict, so a few steps must not pass for a clone.
                least = _first_evaluation(self._totals[name]) if name == BC.name else 1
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
    def kept(self) -> str:
        left_out = overworked(self.estimates, self.build)
        return choose(
            {name: found for name, found in self.estimates.items() if name not in left_out}
        )

    def _allowed(self) -> list[Candidate]:
        if not self.steps or (kept := self.kept) == baseline(self.estimates):
            return self._first(max(self._first_round, self.patience))
        names = [candidate.name for candidate in self._listed]
        return self._first(names.index(kept) + 1 + self.patience)

    def jobs(self, running: list[str]) -> Iterator[Job]:
        """Yield the jobs that could start beside the `running` ones."""
        for candidate in self._allowed():
            place = self.folder / candidate.name
            if str(place) in running or candidate.name in self.dropped:
                continue
            done, total = progress_of(place) or (0, candidate.steps)
            if done < total:
                pauses = done < _first_evaluation(total) and candidate.name != BC.name
                words = [*self._naming(candidate), "--device", self.device]
                words += ["--stop-after", str(_first_evaluation(total))] * pauses
                yield Job(str(place), candidate.agent, words)

    def _naming(self, candidate: Candidate) -> list[str]:
        place = self.folder / candidate.name
        if RunFolder(place).has_checkpoint:
            return ["--resume", str(place)]
        return [
            *candidate.flags.split(),
            *self.words,
            *("--run-folder", str(place)),
            *("--steps", str(candidate.steps)),
            *("--seed", str(self.seed + candidate.seed)),
            *("--eval-episodes", "0"),
            *("--checkpoint-every", str(max(candidate.steps // CHECKPOINTS, 1))),
        ]


def _first_evaluation(steps: int) -> int:
    return max(steps // FIRST_EVALUATION, 1)
