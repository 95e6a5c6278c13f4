"""Dataset curation: `rank`, and the tables, the page and the LeRobot files that it writes."""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from lease_envs.apps.player.viewer import Playback, Viewer
from lease_envs.apps.report.clips import PICTURE_WIDTH, ClipMaker
from lease_envs.base.errors import LeaseError, optional_module, warn
from lease_envs.base.files import write_atomically
from lease_envs.base.tables import write_table
from lease_envs.builds.build import Build
from lease_envs.data.loading import load_dataset
from lease_envs.data.options import ReadOptions
from lease_envs.data.readers.lerobot import served_frames
from lease_envs.data.sources import DatasetLike, source_paths
from lease_envs.feedback.loading import LabelPaths, label_paths, load_preferences
from lease_envs.feedback.preferences import Preferences
from lease_envs.identify.roles import find_roles
from lease_envs.rewards.ranking.camera import watched
from lease_envs.rewards.ranking.episodes import Ranking, rank_episodes

EPISODES = "episodes.csv"
FRAMES = "frames.parquet"
PAGE = "ranking.html"
KEPT = "keep.json"
PROGRESS = "sarm_progress.parquet"
PROGRESS_A_STEP = 0.01
"""LeRobot gives an action chunk its full weight once its progress has risen by this much."""
_SIGN = b"<title>Episodes ranked by LEASE</title>"

WORST = 6
BEST = 3
PICTURES = 120


def rank(
    dataset: DatasetLike | Build,
    labels: LabelPaths | Preferences | None = None,
    output: str | PathLike[str] | None = None,
    *,
    watch: str | None = None,
    share: float | None = None,
    scale: tuple[float, float] | None = None,
    seed: int = 0,
    read: ReadOptions | None = None,
    **reading: object,
) -> Ranking:
    """Score every episode from a few labels, and say which to keep. It needs no transition model.

    Args:
        dataset: Anything that `load_dataset` takes, or a `Build`.
        labels: Label files, or `Preferences`. By default a build's own.
        output: A folder in which to write what `lease rank` does. By default nothing is written.
        watch: A camera for the reward to see too.
        share: The share of episodes to keep. By default those that would be rated well.
        scale: The worst and the best possible rating. By default those of the first of 1 to 5, 0 to
            1, 0 to 5, 1 to 10, 0 to 10 and 0 to 100 that holds all the ratings.
        seed: Seeds the fit.
        read: How to read the dataset, where its format does not say.
        **reading: Fields of `ReadOptions`, for the same purpose.

    Returns:
        Each episode's score, whether to keep it, and why.

    Raises:
        LeaseError: If there are too few episodes or labels, or `output` would overwrite other
            files.

    Examples:
        >>> rank(lease_envs.load_build("tank"), share=0.5).keep.mean().item()
        0.5
    """
    if seed < 0 or not (share is None or 0 < share <= 1):
        raise LeaseError("Pass a --share above 0 and up to 1, and a --seed of 0 or more.")
    if isinstance(dataset, Build):
        labels = dataset.preferences if labels is None else labels
        dataset = dataset.data
    if labels is None:
        raise LeaseError("Pass labels. `lease label --mode episodes` collects ratings.")
    sources = source_paths(dataset)
    folder = None if output is None else Path(output).expanduser()
    if folder is not None:
        label_files = [] if isinstance(labels, Preferences) else label_paths(labels)
        check_output(folder, [*sources, *label_files])

    data = load_dataset(dataset, read, **reading)
    given = labels.on(data) if isinstance(labels, Preferences) else load_preferences(labels, data)
    data = find_roles(data)
    ranking = replace(rank_episodes(watched(data, watch), given, seed, share, scale), data=data)
    if folder is not None:
        write(ranking, folder, sources, watch)
    if ranking.doubt:
        warn(ranking.doubt)
    return ranking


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


def episode_columns(ranking: Ranking) -> dict[str, np.ndarray]:
    places = ranking.data.source_columns(ranking.data.episode_starts)
    starts = places.pop("step")
    return places | {
        "score": ranking.scores.round(4),
        "uncertainty": ranking.uncertainties.round(4),
        "keep": ranking.keep,
        "reason": np.array(ranking.reasons),
        "start": starts,
        "steps": ranking.data.episode_lengths,
    }


def progress_columns(ranking: Ranking, source: Path) -> dict[str, np.ndarray]:
    """Compute the progress column of LeRobot's sample weighting.

    LeRobot weighs a frame by how much its chunk adds to the progress, so that is the running sum of
    the step gains. A frame that was not read counts as the worst.
    """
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
    data = ranking.data
    page = ranking_page(ranking, camera)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / PAGE, page)
    write_table(folder / EPISODES, episode_columns(ranking))
    frames = data.source_columns(np.arange(len(data)))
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
        yield "Or, for SmolVLA, Pi0, Pi0.5 or another policy whose forward() takes `reduction`:"
        path = shlex.quote(str(folder / PROGRESS))
        yield f"  --sample_weighting.type=rabc --sample_weighting.progress_path={path}"
    elif "LeRobot" in ranking.data.format:
        yield "LeRobot numbers each folder by itself. For its trainer, rank one folder at a time."


def ranking_page(ranking: Ranking, camera: str | None) -> bytes:
    from lease_envs.apps.report.standalone import render  # It needs the report extra.

    data = ranking.data
    clip_maker = ClipMaker(Viewer(data, camera=camera, width=PICTURE_WIDTH, max_pictures=PICTURES))

    def shown(episode: int) -> tuple[str, str, Playback]:
        verdict = "keep" if ranking.keep[episode] else "drop"
        score = f"{ranking.scores[episode]:+.1f} ± {ranking.uncertainties[episode]:.1f}"
        names = data.input_names
        blamed = [names.index(name) for name in ranking.blamed[episode] if name in names]
        start, length = int(data.episode_starts[episode]), int(data.episode_lengths[episode])
        clip = clip_maker.clip("", start, length, blamed)
        heading = f"Episode {data.episode_names[episode]}: {verdict} ({score})"
        return heading, ranking.reasons[episode], clip

    order = np.argsort(ranking.scores).tolist()
    half = len(order) // 2
    return render(
        "ranking.html",
        ranking=ranking,
        groups={
            "The worst": [*map(shown, order[:half][:WORST])],
            "The best": [*map(shown, order[half:][::-1][:BEST])],
        },
        note="" if camera else clip_maker.viewer.note,
        setup=clip_maker.viewer.setup(),
    )
