"""What a ranking leaves in its folder: two tables, a page, and what LeRobot's trainer reads."""

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.extras import optional_module
from lease_envs.base.files import write_atomically
from lease_envs.base.tables import write_table
from lease_envs.data.readers.lerobot import served_frames
from lease_envs.data.transitions import Transitions
from lease_envs.learning.ranking.ranking import Ranking

EPISODES = "episodes.csv"
FRAMES = "frames.parquet"
PAGE = "ranking.html"
KEPT = "keep.json"
PROGRESS = "sarm_progress.parquet"
PROGRESS_A_STEP = 0.01
"""LeRobot gives a chunk its whole weight once it has gained this much."""
_SIGN = b"<title>Episodes ranked by LEASE</title>"


def check_output(folder: Path, inputs: Sequence[Path]) -> None:
    optional_module("jinja2", "report")
    paths = [folder / name for name in (EPISODES, FRAMES, PAGE, KEPT, PROGRESS)]
    for source in map(Path.resolve, inputs):
        if any(path.resolve().is_relative_to(source) for path in paths):
            raise LeaseError(f"That would change {source}. Pass --output a folder outside it.")
    if not next(path for path in (folder, *folder.absolute().parents) if path.exists()).is_dir():
        raise LeaseError(
            f"{folder} cannot be a folder: a file is in the way. Pass another --output."
        )
    page = folder / PAGE
    is_ours = page.is_file() and _SIGN in page.read_bytes()[:2000]
    if not is_ours and (taken := [path for path in paths if path.exists()]):
        raise LeaseError(f"{taken[0]} exists and is not from a ranking. Pass another --output.")


def _places(data: Transitions, rows: np.ndarray, step: str) -> dict[str, np.ndarray]:
    episodes, steps = data.source_numbers(rows)
    files = data.numbering.files if data.numbering else None
    joined = {} if files is None else {"file": files[data.episode_of_row[rows]]}
    return {**joined, "episode": episodes, step: steps}


def episode_columns(ranking: Ranking) -> dict[str, np.ndarray]:
    places = _places(ranking.data, ranking.data.episode_starts, "start")
    starts = places.pop("start")
    return places | {
        "score": ranking.scores.round(4),
        "uncertainty": ranking.uncertainties.round(4),
        "keep": ranking.keep,
        "reason": np.array(ranking.reasons),
        "start": starts,
        "steps": ranking.data.episode_lengths,
    }


def progress_columns(ranking: Ranking, source: Path) -> dict[str, np.ndarray]:
    """LeRobot weighs a frame by what its chunk adds to the progress, so that is the running sum
    of the gains. A frame that was not read counts as the worst."""
    frames = served_frames(source)
    episodes, steps = ranking.data.source_numbers(np.arange(len(ranking.data)))
    read = zip(episodes.tolist(), steps.tolist(), strict=True)
    known = dict(zip(read, ranking.step_gains.tolist(), strict=True))
    served = zip(frames["episode_index"].tolist(), frames["frame_index"].tolist(), strict=True)
    gains = np.array([known.get(frame, -1) for frame in served])
    before = np.cumsum(gains) - gains
    _, firsts, own = np.unique(frames["episode_index"], return_index=True, return_inverse=True)
    return frames | {"progress_sparse": PROGRESS_A_STEP * (before - before[firsts][own])}


def write(ranking: Ranking, folder: Path, sources: Sequence[Path], camera: str | None) -> None:
    from lease_envs.apps.ranking.page import ranking_page  # It needs the report extra.

    data = ranking.data
    page = ranking_page(ranking, camera)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / PAGE, page)
    write_table(folder / EPISODES, episode_columns(ranking))
    frames = _places(data, np.arange(len(data)), "step")
    write_table(folder / FRAMES, frames | {"score": ranking.step_scores})
    write_atomically(folder / KEPT, json.dumps(ranking.kept, separators=(",", ":")).encode())
    (folder / PROGRESS).unlink(missing_ok=True)
    if data.format.startswith("LeRobot") and sources:
        write_table(folder / PROGRESS, progress_columns(ranking, sources[0]))


def instructions(ranking: Ranking, folder: Path) -> Iterator[str]:
    yield f"Wrote {folder / EPISODES}. {folder / PAGE} shows the worst and the best."
    if (folder / PROGRESS).exists():
        yield "For lerobot-train, to train on the kept episodes:"
        yield f'  --dataset.episodes="$(cat {shlex.quote(str(folder / KEPT))})"'
        yield "Or to weigh every frame:"
        path = shlex.quote(str(folder / PROGRESS))
        yield f"  --sample_weighting.type=rabc --sample_weighting.progress_path={path}"
    elif "LeRobot" in ranking.data.format:
        yield "LeRobot numbers each folder by itself. For its trainer, rank one folder at a time."
