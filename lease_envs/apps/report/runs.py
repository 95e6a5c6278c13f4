"""What the report shows of training runs: their records, estimates and imagined episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel

from lease_envs.apps.player.viewer import Playback
from lease_envs.apps.report.clips import ClipMaker
from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import Build
from lease_envs.builds.names import env_id
from lease_envs.builds.training_set import load_training_set
from lease_envs.data.channels import Channels
from lease_envs.evaluation.blind_check import is_run
from lease_envs.evaluation.estimates import Estimate, Estimates, ExampleRollout
from lease_envs.evaluation.measures import measure_titles
from lease_envs.runs.advice import describe_gains
from lease_envs.runs.folder import RunFolder
from lease_envs.runs.policy_adapters import adapt_policy

Unit = Literal["score", "return"]


PID = "pid"
CASES = {"typical": "A typical episode", "best": "Its largest gain", "worst": "Its smallest gain"}


def _measure_titles(channels: Channels, titled: Channels) -> dict[str, str]:
    return dict(zip(measure_titles(channels), measure_titles(titled), strict=True))


def _retitled(values: dict[str, Any], titles: dict[str, str]) -> dict[str, Any]:
    return {titles.get(title, title): value for title, value in values.items()}


def _with_titles(found: Estimate, titles: dict[str, str]) -> Estimate:
    changed = [
        result._replace(
            errors=_retitled(result.errors, titles),
            present_errors=_retitled(result.present_errors, titles),
        )
        for result in found.changed
    ]
    return replace(found, measures=_retitled(found.measures, titles), changed=changed)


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
    gains: list[dict[str, Any]] = field(default_factory=list)
    """Each loop's PID settings."""

    @property
    def pid(self) -> Path | None:
        """The folder of the plain PID that `improve` tried, if it kept something else."""
        folder = self.folder / "candidates" / PID
        return folder if self.chosen not in (None, PID) and is_run(folder) else None

    @property
    def gain_lines(self) -> list[str]:
        return [*describe_gains(self.gains)]

    def renamed(self, channels: Channels, titled: Channels) -> Self:
        """Give the channels in its PID settings and its candidates' measures the user's titles."""
        pairs = zip(*((*c.readings, *c.actions) for c in (channels, titled)), strict=True)
        labels = {old.name: new.label for old, new in pairs}
        gains = [
            loop
            | {part: labels.get(loop[part], loop[part]) for part in ("action", "reading")}
            | {"feedforward": _retitled(loop["feedforward"], labels)}
            for loop in self.gains
        ]
        titles = _measure_titles(channels, titled)
        parts = "measures", "worst_case"
        candidates = {
            name: found.model_copy(update={p: _retitled(getattr(found, p), titles) for p in parts})
            for name, found in self.candidates.items()
        }
        return replace(self, gains=gains, candidates=candidates)

    @property
    def has_current_estimates(self) -> bool:
        """Whether its candidates' figures are what this build's judge would give now."""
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
        gains=record.gains,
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


@dataclass(frozen=True)
class Judgement:
    runs: list[Judged]
    estimates: Estimates | None
    """The runs' estimates by folder, with the baselines. None if no run could be judged."""
    columns: dict[str, Estimate]
    """The policies to compare side by side, by title: each run, and after it any plain PID."""


def against_logged(build: Build, clip_maker: ClipMaker, episode: ExampleRollout) -> list[Playback]:
    """Make clips of an imagined episode and of the logged one with the same start.

    They share their plots, or stand side by side if a robot can be drawn.
    """
    start = int(build.states.episode_starts[episode.logged_episode])
    steps = np.hstack([episode.observations, episode.actions])
    imagined = clip_maker.trimmed(clip_maker.viewer.unlogged(CASES[episode.case], steps))
    if "shapes" in imagined:
        imagined["place"] = "the policy, imagined"
        return [imagined, clip_maker.clip("Logged", start, episode.logged_length)]
    logged = clip_maker.trimmed(clip_maker.viewer.plots("", start, episode.logged_length))
    imagined["place"] = logged["place"]
    imagined["baseline"] = logged["values"]
    imagined["baselineLength"] = logged["length"]
    return [imagined]


def judge(build: Build, runs: Sequence[Run], clip_maker: ClipMaker) -> Judgement:
    """Evaluate each run under this build's reward, whatever it was trained on, and the
    baselines."""
    from lease_envs.runs.evaluation import evaluate  # A report without runs needs no torch.

    policies = {}
    problems = {}
    found = None
    for run in runs:
        try:
            adapt_policy(str(run.folder), run.folder, build)  # It refuses other channels.
            policies[str(run.folder)] = run.folder
            policies |= {f"{run.folder}: its plain PID": run.pid} if run.pid else {}
        except LeaseError as error:
            problems[str(run.folder)] = str(error)
    try:
        found = evaluate(build, policies) if policies else None
    except (LeaseError, OSError) as error:
        problems |= dict.fromkeys(policies, str(error))
    columns = {}
    if found is not None:
        titles = _measure_titles(build.channels, clip_maker.viewer.titled)
        columns = {title: _with_titles(estimate, titles) for title, estimate in found.items()}
        found.logs = _with_titles(found.logs, titles)
        found.clear()
        found |= {name: columns[name] for run in runs if (name := str(run.folder)) in columns}
    judged = []
    for run in runs:
        if (estimate := columns.get(str(run.folder))) is None:
            judged.append(Judged(run, None, problems[str(run.folder)]))
        else:
            episodes = [against_logged(build, clip_maker, episode) for episode in estimate.imagined]
            judged.append(Judged(run, estimate, episodes=episodes))
    return Judgement(judged, found, columns)
