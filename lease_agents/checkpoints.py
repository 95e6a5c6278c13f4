"""A run's folder and its checkpoint."""

import io
import itertools
import pickle
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from lease_envs import LeaseError, locked, require_known_format, write_atomically

CHECKPOINT_FILE = "checkpoint.pt"
CHECKPOINT_FORMAT = 1
OUTPUTS = ("policy.safetensors", "result.json", "candidates.csv")


def quoted(folder: Path | str) -> str:
    return shlex.quote(str(folder))


@contextmanager
def claim_folder(chosen: Path | None, resume: Path | None, default_name: str) -> Iterator[Path]:
    """The run's folder, which no other process can use meanwhile. No run is ever overwritten."""
    folder = resume or chosen or _new_folder(default_name.replace("/", "-"))
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / "run", wait=False))
        except LeaseError:
            raise LeaseError(
                f"Another process is training in {folder}. Wait, or choose another --run-folder."
            ) from None
        if resume is None and (folder / CHECKPOINT_FILE).exists():
            raise LeaseError(
                f"{folder} holds a run already. Continue it with --resume {quoted(folder)}, or "
                "choose another --run-folder."
            )
        if resume is None and (own := [name for name in OUTPUTS if (folder / name).exists()]):
            raise LeaseError(
                f"{folder} holds a {own[0]}, which a run would overwrite. Move it, or choose "
                "another --run-folder."
            )
        yield folder


def _new_folder(name: str) -> Path:
    for attempt in itertools.count(1):
        folder = Path("runs") / (name + f"-{attempt}" * (attempt > 1))
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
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
