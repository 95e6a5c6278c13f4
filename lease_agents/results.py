"""What a run's result.json holds, and the lines that end its output."""

import platform
import shlex
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch

from lease_agents import flags
from lease_envs import Estimate, Estimates, TrainingSet

EVALUATION_SEED = 1_000_000


class EstimateRecord(TypedDict):
    value: float
    low: float
    high: float
    unfamiliar: float
    trusted: bool
    verdict: str
    reason: str
    obstacle: NotRequired[str]
    logs: float
    """The logged episodes' mean return under the same reward."""
    measures: dict[str, float]
    """Figures in the user's own units, such as the mean distance from a set point."""
    worst_case: NotRequired[dict[str, float]]
    """Each of those distances on the changed plant where it is largest."""
    evidence: NotRequired[Mapping[str, Any]]
    """What the verdict was decided from."""
    why: NotRequired[str]
    """Why `improve` kept this candidate, or did not."""


Result = TypedDict(
    "Result",
    {
        "agent": str,
        "folder": str,
        "settings": dict[str, Any],
        "dataset": str,
        "build": Mapping[str, Any] | None,
        "refinement": Mapping[str, Any] | None,
        "versions": dict[str, str],
        "machine": str,
        "step": int,
        "evaluations": list[dict[str, float]],
        "return": float | None,
        "score": float | None,
        "logged_return": NotRequired[float | None],
        "gains": NotRequired[list[dict[str, Any]]],
        "estimate": EstimateRecord | None,
        "chosen": NotRequired[str],
        "candidates": NotRequired[dict[str, EstimateRecord]],
    },
)


def new_result(
    agent: str, folder: Path, args: flags.Dataclass, training_set: TrainingSet, device: torch.device
) -> Result:
    return {
        "agent": agent,
        "folder": str(folder),
        "settings": flags.stored_settings(args),
        "dataset": training_set.dataset.id,
        "build": training_set.provenance,
        "refinement": None,
        "versions": {name: version(name) for name in ("lease-rl", "torch")},
        "machine": f"{platform.machine()}, {device}",
        "step": 0,
        "evaluations": [],
        "return": None,
        "score": None,
        "estimate": None,
    }


def estimate_record(found: Estimate, among: Estimates) -> EstimateRecord:
    return EstimateRecord(
        value=found.value,
        low=found.low,
        high=found.high,
        unfamiliar=found.unfamiliar,
        trusted=found.trusted,
        verdict=found.verdict,
        reason=found.reason,
        obstacle=found.obstacle,
        logs=among.logs.value,
        measures={title: measure.value for title, measure in found.measures.items()},
        worst_case={title: measure.value for title, (measure, _) in found.worst_case.items()},
        evidence=found.stored_evidence,
    )


def closing_lines(result: Result, done: bool) -> Iterator[str]:
    if control := result["settings"].get("control"):
        yield f"This was a control run on the {control} reward, not the dataset's."
    if record := result["refinement"]:
        yield f"Refinement kept {record['pairs_kept']:,} of {record['pairs_made']:,} pairs."
    yield f"Policy: lease_envs.load_policy({result['folder']!r})"
    if not done:
        folder = shlex.quote(result["folder"])
        yield f"Stopped after step {result['step']}. Go on with --resume {folder}"
    elif result["return"] is not None:
        yield f"Mean return: {result['return']:.1f}"
        if result["score"] is not None:
            yield f"Normalised score: {result['score']:.1f}"
    elif found := result["estimate"]:
        remark = found["reason"] or found.get("obstacle", "")
        yield (
            f"Estimate from the model, not a real score: learned return {found['value']:,.1f} "
            f"({found['low']:,.1f} to {found['high']:,.1f}) against the logs' "
            f"{found['logs']:,.1f}: {found['verdict']}. {remark}"
        ).rstrip()
    else:
        yield "Not evaluated: no simulator was run. --eval-env-id names one."
