"""What the report shows of training runs: their records, estimates and imagined episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from lease_envs.apps.player.viewer import Playback
from lease_envs.apps.report.clips import ClipMaker
from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import Build
from lease_envs.builds.names import env_id
from lease_envs.builds.training_set import load_training_set
from lease_envs.evaluation.estimates import Estimate, Estimates, ExampleRollout
from lease_envs.runs.advice import describe_gains
from lease_envs.runs.folder import RunFolder
from lease_envs.runs.policy_adapters import adapt_policy

Unit = Literal["score", "return"]


class _Settings(BaseModel):
    steps: int | None = None
    control: str | None = None
    env_id: str | None = None
    dataset_id: str | None = None
    eval_env_id: str | None = None


class _Provenance(BaseModel):
    build: str
    fingerprint: str


class Candidate(BaseModel):
    value: float
    low: float
    high: float
    verdict: str
    measures: dict[str, float] = {}
    worst_case: dict[str, float] = {}
    why: str = ""
    """Why it was kept, or was not. Empty if the run did not record that."""


class _Record(BaseModel, extra="allow"):
    """The part of a result or a checkpoint that every agent writes."""

    agent: str
    step: int
    settings: _Settings
    evaluations: list[dict[str, float]]
    dataset: str | None = None
    build: _Provenance | None = None
    chosen: str | None = None
    """The candidate that `improve` ended with."""
    candidates: dict[str, Candidate] = {}
    gains: list[dict[str, Any]] = []


@dataclass(frozen=True)
class Run:
    folder: Path
    title: str
    marks: list[str]
    """The caveats: why this is not simply a finished run on this build."""
    evaluations: list[dict[str, float]] = field(default_factory=list)
    """The evaluations in a real simulator."""
    final: dict[str, float] = field(default_factory=dict)
    """The final score and return. Empty for a run that was stopped or not evaluated."""
    chosen: str | None = None
    candidates: dict[str, Candidate] = field(default_factory=dict)
    gains: list[str] = field(default_factory=list)
    """The lines that give its PID settings."""

    @property
    def has_current_estimates(self) -> bool:
        """Whether its candidates' figures are what today's judge of this build would give."""
        return not self.marks and all(candidate.why for candidate in self.candidates.values())


def _read(folder: Path) -> _Record:
    """A run that has not written its result yet is described by its checkpoint."""
    run = RunFolder(folder)
    stored = run.read_result() or (run.read_checkpoint() if run.has_checkpoint else None)
    try:
        return _Record.model_validate(stored)
    except ValueError as error:
        cause = "it has no valid result.json"
        raise LeaseError(
            f"Cannot read a result from {folder}: {cause}. Pass the folder that a run printed."
        ) from error


def _other_data(record: _Record, build: Build) -> str | None:
    """Say what the run was trained on, unless that is this very build."""
    if record.dataset is None:  # A checkpoint knows only the fingerprint of its training set.
        try:
            own = load_training_set(env_id(build.name))
        except LeaseError:
            return f"Not known to be of this build: run `lease export {build.name}` to check"
        same = own.has_fingerprint(getattr(record, "data", None))
        return None if same else "Not of this build: it was trained on other data or rewards"
    if record.build is None:
        return f"Not of this build: it was trained on {record.dataset}"
    if record.build.fingerprint == build.fingerprint:
        return None
    if record.build.build == build.name:
        return f"Not of this build: {build.name} has been replaced since"
    return f"Not of this build: it was trained on the build {record.build.build}"


def read_run(folder: Path, build: Build) -> Run:
    record = _read(folder)
    settings = record.settings
    marks = [*filter(None, [_other_data(record, build)])]
    if settings.control:
        marks.append(f"Control run on the {settings.control} reward, not the learned one")
    stopped = record.dataset is None or record.step < (settings.steps or 0)
    if not (record.step or settings.steps or record.chosen):
        marks.append("Stopped before it chose a policy")
    elif stopped:
        total = f" of {settings.steps:,}" if settings.steps else ""
        marks.append(f"Stopped at step {record.step:,}{total}")
    source = record.dataset or settings.env_id or settings.dataset_id
    run = Run(
        folder=folder,
        title=f"{folder} ({record.agent} on {source})",
        marks=marks,
        chosen=record.chosen,
        candidates=record.candidates,
        gains=[*describe_gains(record.gains)] if record.gains else [],
    )
    if "LEASE-" in (settings.eval_env_id or ""):
        return replace(run, marks=[*marks, "Evaluated only in a learned env"])
    ended = {unit: getattr(record, unit, None) for unit in ("score", "return") if not stopped}
    final = {unit: value for unit, value in ended.items() if isinstance(value, int | float)}
    real = [point for point in record.evaluations if {"step", "return"} <= point.keys()]
    return replace(run, evaluations=real, final=final)


def common_unit(runs: Sequence[Run]) -> Unit:
    """Choose the normalised score if every evaluation has one, and else the return."""
    points = [point for run in runs for point in (*run.evaluations, run.final) if point]
    return "score" if all("score" in point for point in points) else "return"


@dataclass(frozen=True)
class Judged:
    run: Run
    estimate: Estimate | None
    problem: str = ""
    """Why there is no estimate."""
    episodes: list[list[Playback]] = field(default_factory=list)


def against_logged(build: Build, clip_maker: ClipMaker, episode: ExampleRollout) -> list[Playback]:
    """Make clips of an imagined episode and of the logged one with the same start.

    They share their plots, or stand side by side if a robot can be drawn.
    """
    start = int(build.states.episode_starts[episode.logged_episode])
    steps = np.hstack([episode.observations, episode.actions])
    imagined = clip_maker.trimmed(
        clip_maker.viewer.unlogged(f"{episode.case.capitalize()} case", steps)
    )
    if "shapes" in imagined:
        imagined["place"] = "the policy, imagined"
        return [imagined, clip_maker.clip("Logged", start, episode.logged_length)]
    logged = clip_maker.trimmed(clip_maker.viewer.plots("", start, episode.logged_length))
    imagined["place"] = logged["place"]
    imagined["baseline"] = logged["values"]
    imagined["baselineLength"] = logged["length"]
    return [imagined]


def judge(
    build: Build, runs: Sequence[Run], clip_maker: ClipMaker
) -> tuple[list[Judged], Estimates | None]:
    """Evaluate each run under this build's reward, whatever it was trained on, and the
    baselines."""
    from lease_envs.runs.evaluation import evaluate  # A report without runs needs no torch.

    folders = {}
    problems = {}
    found = None
    for run in runs:
        try:
            adapt_policy(str(run.folder), run.folder, build)  # It refuses other channels.
            folders[str(run.folder)] = run.folder
        except LeaseError as error:
            problems[str(run.folder)] = str(error)
    try:
        found = evaluate(build, folders) if folders else None
    except (LeaseError, OSError) as error:
        problems |= dict.fromkeys(folders, str(error))
    judged = []
    for run in runs:
        if found is None or (estimate := found.get(str(run.folder))) is None:
            judged.append(Judged(run, None, problems[str(run.folder)]))
        else:
            episodes = [against_logged(build, clip_maker, episode) for episode in estimate.imagined]
            judged.append(Judged(run, estimate, episodes=episodes))
    return judged, found
