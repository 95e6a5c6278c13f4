"""What `lease evaluate` has found of a run's policy since it was trained. `deploy` reads it."""

import json
from os import PathLike
from pathlib import Path

from typing_extensions import TypedDict

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import locked, require_known_format, write_atomically
from lease_envs.base.options import adapter
from lease_envs.evaluation.blind_check import check_path
from lease_envs.evaluation.estimates import EstimateEvidence
from lease_envs.evaluation.verdict import Verdict

FINDINGS_FORMAT = 1


class Findings(TypedDict, total=False):
    estimate: EstimateEvidence
    """The latest estimate."""
    trial: Verdict
    """The verdict of the latest real trial that had one."""


def _path(run: str | PathLike[str]) -> Path:
    """Like a check, findings hold for the policy's present weights alone."""
    return check_path(run, scripted=False).with_suffix(".findings")


def read_findings(run: str | PathLike[str]) -> Findings:
    if not (path := _path(run)).exists():
        return {}
    try:
        stored = json.loads(path.read_bytes())
        require_known_format(stored["format"], FINDINGS_FORMAT, path)
        return adapter(Findings).validate_python(stored)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LeaseError(
            f"Cannot read the findings {path}. Delete the file, and repeat `lease evaluate`."
        ) from error


def add_findings(run: str | PathLike[str], findings: Findings) -> None:
    path = _path(run)
    path.parent.mkdir(exist_ok=True)
    with locked(path):
        record = {"format": FINDINGS_FORMAT, **read_findings(run), **findings}
        write_atomically(path, json.dumps(record, indent=2).encode())
