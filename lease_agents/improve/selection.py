"""How `improve` chooses among its candidates, from the judge's estimates alone."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from lease_agents.improve.candidates import BC, Candidate, candidates, first_lap
from lease_agents.improve.workers import Job
from lease_envs import Build, Estimate, Estimates, RunFolder, Verdict, evaluator, load_policy

CLONE = "weighted clone"
MAX_EFFORT = 1.5
"""How many times as far as in the logs, or under the clone, a kept policy's actuators travel."""

TRIAL_SHARE = 3
"""A candidate is first judged after one in this many of its steps."""
CHECKPOINTS = 15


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
    needs_verdict = clone != CLONE
    if needs_verdict and found.verdict is not Verdict.BETTER:
        return False
    return found.surely_beats(estimates[clone])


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


def progress_of(folder: Path) -> tuple[int, int] | None:
    """The steps that a run has made, and those that it was started for."""
    if (result := RunFolder(folder).read_result()) is None:
        return None
    return result["step"], result["settings"]["steps"]


class CandidateSearch:
    """All its state is in the candidates' folders, so a new one goes on where another stopped.

    Args:
        patience: It ends once this many candidates after the kept one have gained nothing. Until
            one replaces the clone, it tries one of each kind.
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
        """At which each candidate was last judged."""
        self.dropped: set[str] = set()
        self._totals: dict[str, int] = {}
        first = first_lap(build)
        self._supply = candidates(first, ends=bool(build.data.terminations.any()))
        self._listed: list[Candidate] = []
        self._first_lap = len(first)

    @cached_property
    def _evaluate(self) -> Callable[[Mapping[str, object]], Estimates]:
        """Made on first use, so that the first candidates train meanwhile."""
        return evaluator(self.build, device=self.device)

    @cached_property
    def estimates(self) -> Estimates:
        return self._evaluate({CLONE: self.build.guidance_on(self.device).policy})

    def _first(self, count: int) -> list[Candidate]:
        self._listed += islice(self._supply, max(count - len(self._listed), 0))
        return self._listed[:count]

    def _begun(self) -> list[str]:
        """In the list's order. An older release may have skipped some of a lap."""
        names = {place.name for place in self.folder.glob("*") if place.is_dir()}
        listed = self._first(len(names) + self._first_lap)
        return [candidate.name for candidate in listed if candidate.name in names]

    def judge(self, running: list[str]) -> None:
        """Every candidate at rest that has trained since it was last judged."""
        if not (begun := self._begun()):
            return
        estimates = self.estimates
        for name in begun:
            place = self.folder / name
            if str(place) not in running and (found := progress_of(place)):
                done, self._totals[name] = found
                # `bc` is trusted without a verdict, so a few steps must not pass for a clone.
                least = _trial(self._totals[name]) if name == BC.name else 1
                if done >= least and done != self.steps.get(name):
                    self.steps[name] = done
                    estimates |= self._evaluate({name: load_policy(place)})
            if name in estimates:  # The choice goes by the list's order.
                estimates[name] = estimates.pop(name)
        kept = self.kept
        self.dropped = {
            name
            for name, done in self.steps.items()
            if done == _trial(self._totals[name]) < self._totals[name]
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
            return self._first(max(self._first_lap, self.patience))
        names = [candidate.name for candidate in self._listed]
        return self._first(names.index(kept) + 1 + self.patience)

    def jobs(self, running: list[str]) -> Iterator[Job]:
        """What there is to do, beside the `running` jobs."""
        for candidate in self._allowed():
            place = self.folder / candidate.name
            if str(place) in running or candidate.name in self.dropped:
                continue
            done, total = progress_of(place) or (0, candidate.steps)
            if done < total:
                pauses = done < _trial(total) and candidate.name != BC.name
                words = [*self._naming(candidate), "--device", self.device]
                words += ["--stop-after", str(_trial(total))] * pauses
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


def _trial(steps: int) -> int:
    return max(steps // TRIAL_SHARE, 1)
