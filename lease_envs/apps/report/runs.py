"""What the report says of a training run, from its folder."""

import json
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import Build
from lease_envs.builds.names import env_id
from lease_envs.builds.training_set import load_training_set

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
    why: str = ""
    """Why it was kept, or was not. A run of format 1 does not say."""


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


@dataclass(frozen=True)
class Run:
    folder: Path
    title: str
    marks: list[str]
    """Why this is not simply the build's finished result."""
    evaluations: list[dict[str, float]] = field(default_factory=list)
    """In a real simulator."""
    final: dict[str, float] = field(default_factory=dict)
    """By unit. Empty for a run that was stopped or not evaluated."""
    chosen: str | None = None
    candidates: dict[str, Candidate] = field(default_factory=dict)

    @property
    def has_current_estimates(self) -> bool:
        """Whether its candidates' figures are what today's judge of this build would give."""
        return not self.marks and all(candidate.why for candidate in self.candidates.values())


def _read(folder: Path) -> _Record:
    try:
        if (folder / "result.json").exists() or not (folder / "checkpoint.pt").exists():
            return _Record.model_validate(json.loads((folder / "result.json").read_bytes()))
        import torch

        # weights_only unpickles through an allow-list of tensors and plain values.
        state = torch.load(folder / "checkpoint.pt", map_location="cpu", weights_only=True)
        return _Record.model_validate(state)
    except (OSError, ValueError, EOFError, RuntimeError, LookupError, pickle.PickleError) as error:
        raise LeaseError(
            f"Cannot read a result from {folder} ({str(error).partition(chr(10))[0]}). Pass the "
            "folder that a run printed."
        ) from error


def _other_data(record: _Record, build: Build) -> str | None:
    """What the run was trained on, unless that is this very build."""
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
    )
    if "LEASE-" in (settings.eval_env_id or ""):
        return replace(run, marks=[*marks, "Evaluated only in a learned env"])
    ended = {unit: getattr(record, unit, None) for unit in ("score", "return") if not stopped}
    final = {unit: value for unit, value in ended.items() if isinstance(value, int | float)}
    real = [point for point in record.evaluations if {"step", "return"} <= point.keys()]
    return replace(run, evaluations=real, final=final)


def common_unit(runs: Sequence[Run]) -> Unit:
    """Every evaluation has a return, and only some have a normalised score."""
    points = [point for run in runs for point in (*run.evaluations, run.final) if point]
    return "score" if all("score" in point for point in points) else "return"
