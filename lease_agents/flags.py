"""An agent's command line: flags over a preset, or over the settings of the run being resumed."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import tyro

from lease_agents.checkpoints import read_checkpoint
from lease_envs import LeaseError
from lease_envs.base.options import check_fields, flag

Args = TypeVar("Args", bound=Any)

_PER_LAUNCH = ("run_folder", "resume", "stop_after")
_MAY_CHANGE = (
    "checkpoint_every",
    "log_every",
    "wandb_project",
    "compile",
    "capture",
    "device",
    "save_build",
)
_RANGES = {
    "seed": (0, 2**32 - 1),
    "eval_episodes": (0, 1000),
    "discount": (0, 1),
    "target_rate": (0, 1),
    "expectile": (0, 1),
    "inverse_temperature": (0, 1000),
    "cql_weight": (0, 1e6),
    "cloning_weight": (0, 1e6),
    "min_confidence": (0, 1),
    "max_uncertainty": (0, 1),
}


def parse(agent: str, presets: Mapping[str, Args], arguments: Sequence[str] | None = None) -> Args:
    kind: Any = type(presets["fast"])
    args = tyro.cli(kind, args=arguments)
    base = presets[args.preset]
    if args.resume is not None:
        base = replace(base, **read_checkpoint(Path(args.resume), agent)["settings"])
    return tyro.cli(kind, args=arguments, default=base)


def check(args: Any) -> None:
    check_fields(args, _RANGES)
    if args.control and args.refine:
        raise LeaseError("--control replaces the reward that --refine refines. Add --no-refine.")
    if args.save_build and not args.refine:
        raise LeaseError("--save-build stores a refined reward. Add --refine.")


def stored_settings(args: Any) -> dict[str, Any]:
    return {key: value for key, value in asdict(args).items() if key not in _PER_LAUNCH}


def check_same_run(args: Any, stored: Mapping[str, Any]) -> None:
    for key, value in stored_settings(args).items():
        if key not in _MAY_CHANGE and stored.get(key, value) != value:
            raise LeaseError(
                f"The run was started with {flag(key)} {stored[key]} and cannot go on with "
                f"{value}. Pass --resume alone, or start a new run."
            )
