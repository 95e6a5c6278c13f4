"""A run's folder and its checkpoint."""

import io
import itertools
import pickle
from pathlib import Path
from typing import Any

import torch

from lease_envs import LeaseError, require_known_format, write_atomically

CHECKPOINT_FILE = "checkpoint.pt"
CHECKPOINT_FORMAT = 1


def new_run_folder(chosen: Path | None, default_name: str) -> Path:
    """Create the folder. An earlier run is never overwritten."""
    if chosen is not None:
        if (chosen / CHECKPOINT_FILE).exists():
            raise LeaseError(
                f"{chosen} holds a run already. Continue it with --resume {chosen}, or choose "
                "another --run-folder."
            )
        chosen.mkdir(parents=True, exist_ok=True)
        return chosen
    for attempt in itertools.count(1):
        folder = Path("runs") / (default_name + f"-{attempt}" * (attempt > 1))
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return folder


def write_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    content = io.BytesIO()
    torch.save({"format": CHECKPOINT_FORMAT, **state}, content)
    write_atomically(folder / CHECKPOINT_FILE, content.getvalue())


def read_checkpoint(folder: Path, agent: str) -> dict[str, Any]:
    path = folder / CHECKPOINT_FILE
    try:
        # weights_only unpickles through an allow-list of tensors and plain values.
        state = torch.load(path, map_location="cpu", weights_only=True)
        require_known_format(state["format"], CHECKPOINT_FORMAT, path)
    except (OSError, EOFError, RuntimeError, KeyError, IndexError, pickle.PickleError) as error:
        raise LeaseError(
            f"{path} is missing, damaged or not a checkpoint of ours. Pass --resume the folder "
            "that a run printed."
        ) from error
    if state["agent"] != agent:
        raise LeaseError(f"{folder} holds a run of {state['agent']}. Resume it with that agent.")
    return state
