"""An agent's command line: flags over a preset, or over the settings of the run being resumed."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import tyro

from lease_envs import LeaseError, RunFolder, validated


@dataclass(frozen=True, match_args=False)
class RunArgs(Protocol):
    """The fields that `Run` reads from an agent's dataclass of settings. iql.py describes them."""

    seed: int
    steps: int
    eval_env_id: str | None
    eval_every: int
    eval_episodes: int
    final_evaluations: int
    log_every: int
    wandb_project: str | None
    run_folder: Path | None
    checkpoint_every: int
    stop_after: int | None
    resume: Path | None


class Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


Args = TypeVar("Args", bound=Dataclass)
_PER_LAUNCH = ("run_folder", "resume", "stop_after")
_MAY_CHANGE = (
    "checkpoint_every log_every wandb_project compile capture device save_build minutes workers"
)


def parse(agent: str, presets: Mapping[str, Args], arguments: Sequence[str] | None = None) -> Args:
    """Parse an agent's flags, on top of their preset or of the settings of a resumed run."""
    kind = type(presets["fast"])
    args: Any = tyro.cli(kind, args=arguments)
    base = presets[getattr(args, "preset", "fast")]
    if args.resume is not None:
        base = replace(base, **RunFolder(Path(args.resume)).read_checkpoint(agent)["settings"])
    return tyro.cli(kind, args=arguments, default=base)


def checked(args: Args) -> Args:
    """Return `args` with each value validated against, and converted to, its annotation."""
    values = asdict(args)
    if values.get("control") and values["refine"]:
        raise LeaseError("--control replaces the reward that --refine refines. Add --no-refine.")
    if values.get("save_build") and not values["refine"]:
        raise LeaseError("--save-build stores a refined reward. Add --refine.")
    return validated(type(args), values)


def stored_settings(args: Dataclass) -> dict[str, object]:
    return {key: value for key, value in asdict(args).items() if key not in _PER_LAUNCH}


def check_same_run(args: Dataclass, stored: Mapping[str, object]) -> None:
    """Refuse to resume a run with settings that would change its result."""
    for key, value in stored_settings(args).items():
        if key not in _MAY_CHANGE.split() and stored.get(key, value) != value:
            raise LeaseError(
                f"The run was started with --{key.replace('_', '-')} {stored[key]} and cannot go "
                f"on with {value}. Pass --resume alone, or start a new run."
            )
