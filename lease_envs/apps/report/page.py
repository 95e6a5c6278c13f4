"""Gather a build's facts, plots and clips into one self-contained HTML file."""

import base64
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import write_atomically
from lease_envs.builds.build import Build, load_build
from lease_envs.builds.summary import facts
from lease_envs.feedback.teacher import random_starts
from lease_envs.tasks.clips import channels, robot_frames
from lease_envs.tasks.pictures import Shape, paint

try:
    import jinja2
    import matplotlib
    from matplotlib.figure import Figure

    from lease_envs.apps.report import plots
except ImportError as error:
    raise LeaseError(
        'The report needs the report extra. In the lease-rl folder, run: pip install ".[report]"'
    ) from error

CLIPS_OF_A_KIND = 3


def _address(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def _plot(figure: Figure | None) -> str | None:
    if figure is None:
        return None
    figure.savefig(content := io.BytesIO(), format="png", metadata={"Software": None})
    return _address("png", content)


def _animation(frames: list[list[Shape]]) -> str:
    first, *rest = (Image.fromarray(paint(shapes)).resize((320, 240)) for shapes in frames)
    first.save(
        content := io.BytesIO(), "WEBP", save_all=True, append_images=rest, duration=40, loop=0
    )
    return _address("webp", content)


def extreme_clips(build: Build) -> dict[str, list[slice]]:
    """The best and the worst of a thousand random segments, each from an episode of its own."""
    data = build.data
    length = min(int(build.preferences.lengths.max()), 100, max(data.episode_lengths.max() - 1, 1))
    starts = random_starts(data, 1000, length, np.random.default_rng(0))
    rows = starts[:, None] + np.arange(length)
    ranked = starts[build.reward(data.observations[rows], data.actions[rows]).sum(1).argsort()]
    clips = {}
    for word, order in (("Best", ranked[::-1]), ("Worst", ranked)):
        _, firsts = np.unique([data.locate(start)[0] for start in order], return_index=True)
        chosen = order[np.sort(firsts)[:CLIPS_OF_A_KIND]]
        clips[word] = [slice(start, start + length) for start in chosen.tolist()]
    return clips


def _read_run(folder: Path) -> dict[str, Any]:
    try:
        result = json.loads((folder / "result.json").read_bytes())
        title = f"{folder.resolve().name} ({result['agent']} on {result['dataset']})"
        return {"title": title, **{key: result[key] for key in ("evaluations", "score", "return")}}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LeaseError(
            f"Cannot read a result from {folder} ({error}). Pass the folder of a run that has "
            "finished or was stopped with --stop-after."
        ) from error


def write_report(
    name: str, path: Path, run_folders: Sequence[Path] = (), chosen_channels: Sequence[str] = ()
) -> None:
    build, runs = load_build(name), [_read_run(folder) for folder in run_folders]
    if not path.parent.is_dir() or path.is_dir():
        raise LeaseError(f"Cannot write {path}. Pass --output a file in a folder that exists.")
    data, results = build.data, build.manifest["results"]
    listed, frames = channels(data, chosen_channels), robot_frames(data, build.task)
    main = [row["input"] for row in results["main_inputs"][:3]]
    shown = [channel.key for channel in listed if channel.shown] or main
    titles = {i: channel.title for i, channel in enumerate(listed) if channel.key in shown}
    clips = extreme_clips(build)
    with matplotlib.rc_context(plots.STYLE):
        figures = {
            "reward": _plot(plots.learned_against_true(build)),
            "selection": _plot(plots.selection(build)),
            "horizon": _plot(plots.model_error(build)),
            "channels": _plot(plots.clip_channels(build, clips, titles)),
            "curves": _plot(plots.learning_curves([(r["title"], r["evaluations"]) for r in runs])),
        }
    described = [
        {
            "word": word,
            "place": data.locate(rows.start),
            "reward": float(build.reward.of(data.inputs(rows)).mean()),
            "animation": _animation(frames(rows)) if frames else None,
        }
        for word, found in clips.items()
        for rows in found
    ]
    template = Path(__file__).with_name("template.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        name=name, facts=list(facts(build)), figures=figures, clips=described, runs=runs,
        channels=list(titles.values()), suspects=results.get("suspected_mistakes"),
    )  # fmt: skip
    write_atomically(path, page.encode(errors="replace"))
