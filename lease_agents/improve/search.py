"""How `improve` spends its time: which candidate trains next, for how long, and when to stop.

It is successive halving. One candidate of each kind trains first. Then the best two that are still
gaining are trained afresh for longer, again and again, for as long as the time allows.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from math import inf
from pathlib import Path

from lease_agents.improve.candidates import BC, PID, REBRAC, Candidate, first_round
from lease_agents.improve.selection import (
    CLONE,
    choose,
    comparable,
    incumbent,
    is_hopeless,
    overworked,
    replaces_incumbent,
)
from lease_agents.improve.workers import Job
from lease_envs import Build, Estimates, RunFolder, Verdict, evaluator, load_policy

SELECTION_SEED = 1
"""It seeds the rollouts by which candidates are chosen. The verdicts come from others."""
FIRST_EVALUATION = 3
"""A candidate is first evaluated after its steps divided by this."""
CHECKPOINTS = 15
FINALISTS = 2
GROWTH = (1.5, 4)
"""A stage has between these multiples of the last one's steps: as many as fit in the time left."""
SPARE_TIME = 0.15
"""The share of the time left that a stage leaves unplanned, in case it runs more slowly."""
LEAST_PROGRESS = 0.02
"""A kind is still gaining if its latest stage raised its gain by at least this share."""
_CAP_FLAGS = {"pid": "--max-travel", "bptt": "--max-effort"}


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
        seed: int,
        device: str,
        words: list[str],
        max_travel: float | None = None,
    ) -> None:
        self.build = build
        self.folder = folder / "candidates"
        self.seed = seed
        self.device = device
        self.words = words
        self.max_travel = max_travel
        self.steps: dict[str, int] = {}
        """The step at which each candidate was last evaluated."""
        self.dropped: set[str] = set()
        self._totals: dict[str, int] = {}
        self._kinds = first_round(build)
        self._started: dict[str, tuple[float, int]] = {}
        """When each candidate's latest job began, and at which step."""
        self._seconds_a_step: dict[str, float] = {}

    @cached_property
    def _evaluate(self) -> Callable[[Mapping[str, object]], Estimates]:
        """The evaluator is made on first use, so that the first candidates train meanwhile."""
        return evaluator(self.build, seed=SELECTION_SEED, device=self.device)

    @cached_property
    def estimates(self) -> Estimates:
        return self._evaluate({CLONE: self.build.guidance_on(self.device).policy})

    def _stages(self, kind: Candidate) -> list[Candidate]:
        """List a kind's first stage, and the later ones that have a folder."""
        stages = [kind]
        while (self.folder / (later := stages[-1].next_stage(0)).folder_name).is_dir():
            _, total = progress_of(self.folder / later.folder_name) or (0, 0)
            stages.append(replace(later, steps=total or int(GROWTH[0] * stages[-1].steps)))
        return stages

    def _listed(self) -> list[Candidate]:
        stages = (stage for kind in self._kinds for stage in self._stages(kind))
        return sorted(stages, key=lambda candidate: candidate.stage)

    def _begun(self) -> list[str]:
        """List the candidates that have a folder, in order. Any others come last."""
        names = {place.name for place in self.folder.glob("*") if place.is_dir()}
        own = [c.folder_name for c in self._listed() if c.folder_name in names]
        return [*own, *sorted(names - {*own})]

    def judge(self, running: list[str]) -> None:
        """Evaluate every candidate that is not running and has trained since it was last
        evaluated."""
        if not (begun := self._begun()):
            return
        now = time.monotonic()
        estimates = self.estimates
        for name in begun:
            place = self.folder / name
            if str(place) not in running and (found := progress_of(place)):
                done, self._totals[name] = found
                began, first = self._started.pop(name, (now, done))
                if done > first:
                    self._seconds_a_step[name] = (now - began) / (done - first)
                # An incumbent is kept without a verdict, so a few steps must not pass for one.
                least = _first_evaluation(self._totals[name]) if name in (BC.name, PID.name) else 1
                if done >= least and done != self.steps.get(name):
                    self.steps[name] = done
                    estimates |= self._evaluate({name: load_policy(place)})
            if name in estimates:  # The choice goes by the list's order.
                estimates[name] = estimates.pop(name)
        kept = self.kept
        droppable = {kind.name for kind in self._kinds if _may_be_dropped(kind)}
        self.dropped = {
            name
            for name, done in self.steps.items()
            if name in droppable
            and done == _first_evaluation(self._totals[name]) < self._totals[name]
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
    def _in_model(self) -> list[str]:
        return [candidate.folder_name for candidate in self._listed() if candidate.trains_in_model]

    @property
    def kept(self) -> str:
        left_out = self.left_out
        estimates = self.estimates
        kept = choose(
            {name: found for name, found in estimates.items() if name not in left_out},
            self._in_model,
        )
        if kept != CLONE or estimates[kept].verdict is Verdict.BETTER or self.build.model_doubt:
            return kept
        # A gain that is not yet shown is worth a check or a trial, and this clone is not.
        tired = overworked(estimates, self.build, self.max_travel)
        others = {name: found for name, found in estimates.items() if name not in tired}
        if self.build.world.residuals is None:
            return choose(others, self._in_model)
        return max(others, key=lambda name: others[name].lead(estimates[CLONE]))

    def _is_gaining(self, stages: list[Candidate]) -> bool:
        """Return whether a kind's latest stage has finished, and has gained on the one before."""
        *earlier, name = (stage.folder_name for stage in stages)
        estimates = self.estimates
        if self.steps.get(name, 0) < self._totals.get(name, 1) or name in self.left_out:
            return False
        if not replaces_incumbent(name, estimates) or is_hopeless(name, self.kept, estimates):
            return False
        if not earlier:
            return True
        before = estimates[earlier[-1]]
        gain = before.value - estimates[incumbent(estimates)].value
        return estimates[name].lead(before) > LEAST_PROGRESS * gain

    def _may_grow(self, kind: Candidate) -> bool:
        """A PID or a clone has settled. Where episodes end, more time in a model is exploited."""
        ends = self.build.data.terminations.any()
        return kind.agent not in ("pid", "bc") and not (ends and kind.trains_in_model)

    def _next_stages(self, seconds: float) -> Iterator[Candidate]:
        """Yield a longer stage of each finalist that is still gaining, if one fits in the time."""
        if not self.steps:
            return
        compared = comparable(self.estimates, self._in_model)

        def best(stages: list[Candidate]) -> float:
            names = (stage.folder_name for stage in stages if stage.folder_name in compared)
            return max((float(compared[name].returns.mean()) for name in names), default=-inf)

        for stages in sorted(map(self._stages, self._kinds), key=best, reverse=True)[:FINALISTS]:
            last = stages[-1]
            if self._may_grow(last) and self._is_gaining(stages):
                made = self._totals[last.folder_name]
                pace = self._seconds_a_step.get(last.folder_name)
                fitting = (1 - SPARE_TIME) * seconds / pace if pace else GROWTH[0] * made
                if fitting >= GROWTH[0] * made:
                    yield last.next_stage(int(min(fitting, GROWTH[1] * made)))

    def jobs(self, running: list[str], seconds: float) -> Iterator[Job]:
        """Yield the jobs that could start beside the `running` ones, with `seconds` left."""
        for candidate in (*self._listed(), *self._next_stages(seconds)):
            name = candidate.folder_name
            place = self.folder / name
            if str(place) in running or name in self.dropped:
                continue
            done, total = progress_of(place) or (0, candidate.steps)
            if done < total:
                pauses = _may_be_dropped(candidate) and done < _first_evaluation(total)
                words = [*self._naming(candidate), "--device", self.device]
                words += ["--stop-after", str(_first_evaluation(total))] * pauses
                self._started[name] = time.monotonic(), done
                yield Job(str(place), candidate.agent, words)

    def _naming(self, candidate: Candidate) -> list[str]:
        place = self.folder / candidate.folder_name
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
            *("--seed", str(self.seed + 1000 * (candidate.stage - 1))),
            *("--eval-episodes", "0"),
            *("--checkpoint-every", str(max(candidate.steps // CHECKPOINTS, 1))),
        ]


def _first_evaluation(steps: int) -> int:
    return max(steps // FIRST_EVALUATION, 1)


def _may_be_dropped(candidate: Candidate) -> bool:
    """ReBRAC gains only late, and an incumbent is needed whatever it gains."""
    return candidate.stage == 1 and candidate not in (BC, PID, REBRAC)
