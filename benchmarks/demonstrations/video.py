"""PushT drawn as video, with the block's pose hidden from the channels: what does `--watch` give?

    python -m benchmarks.demonstrations.video

Each episode has a cluttered background of its own, a camera that has been knocked, and shadows that
drift. There are 100 scripted pairs, 15 of them wrong, and accuracy is on 1,000 fresh exact pairs.
"""

import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import tyro
from PIL import Image, ImageDraw

import lease_envs
from benchmarks.demonstrations.encoder import patch_tokens
from benchmarks.field import job
from benchmarks.field.robots import PUSHT
from benchmarks.field.sets import Arrays
from benchmarks.records import RESULTS, Results, Row, read_entries
from lease_envs import Transitions
from lease_envs.rewards.ranking.camera import watched

SIZE = 224
WORLD = 512
CLUTTER = 12
KNOCK = 4
"""By how many pixels the camera may have moved."""
TEE = np.array([(-60, 0), (60, 0), (60, 30), (15, 30), (15, 120), (-15, 120), (-15, 30), (-60, 30)])
GOAL = np.array([256, 256, np.pi / 4])


def _tee(pose: np.ndarray) -> list[float]:
    cos, sin = np.cos(pose[2]), np.sin(pose[2])
    return ((TEE @ [[cos, sin], [-sin, cos]] + pose[:2]) * SIZE / WORLD).ravel().tolist()


def _background(rng: np.random.Generator) -> Image.Image:
    patches = rng.integers(130, 256, (3, 3, 3), np.uint8)
    image = Image.fromarray(patches).resize((SIZE, SIZE), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    for corner in rng.uniform(-20, SIZE, (CLUTTER, 2)):
        colour = tuple(rng.integers(60, 256, 3).tolist())
        pen.rectangle([*corner, *corner + rng.uniform(8, 50, 2)], fill=colour)
    return image


def picture(state: np.ndarray, episode: int, step: int) -> np.ndarray:
    rng = np.random.default_rng(episode)
    image = _background(rng)
    pen = ImageDraw.Draw(image)
    pen.polygon(_tee(GOAL), fill=(90, 200, 90))
    pen.polygon(_tee(state[2:]), fill=(70, 80, 100))
    pen.circle(tuple(state[:2] * SIZE / WORLD), 15 * SIZE / WORLD, fill=(50, 90, 225))
    image = image.rotate(0, translate=tuple(rng.uniform(-KNOCK, KNOCK, 2).tolist()))
    places = np.linspace(0, 3, SIZE)[:, None, None]
    phases = rng.uniform(0, 7, 3) + step / rng.uniform(10, 30, 3)
    shadows = np.sin(places + phases[0]) + np.sin(places.swapaxes(0, 1) + phases[1])
    light = rng.uniform(0.6, 0.9) + 0.08 * shadows + 0.1 * np.sin(phases[2])
    return (np.asarray(image) * light).clip(0, 255).astype(np.uint8)


def frames(data: Transitions, rows: np.ndarray) -> np.ndarray:
    return np.stack([picture(data.observations[row], *data.locate(row)) for row in rows])


def views(logs: Arrays) -> tuple[Transitions, Transitions]:
    """Return the logs twice: with the whole state, and with the pusher's position and a camera."""
    unrewarded = {key: values for key, values in logs.items() if key != "rewards"}
    whole = lease_envs.load_dataset(unrewarded)
    blind = lease_envs.load_dataset(unrewarded | {"observations": logs["observations"][:, :2]})
    return whole, replace(blind, videos={"top": partial(frames, whole)})


def accuracy(data: Transitions, watch: str | None, logs: Arrays, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        job.write_labels(
            path := Path(folder, "labels.csv"), PUSHT, logs, np.random.default_rng(seed)
        )
        with warnings.catch_warnings(action="ignore", category=lease_envs.LeaseWarning):
            ranking = lease_envs.rank(data, path, watch=watch, seed=seed)
    return job.accuracy_of(ranking.step_scores, logs, PUSHT.segment_length)


def watching() -> Iterator[Row]:
    yield "The reward sees", "Pair accuracy, by seed", "Mean"
    found = defaultdict(list)
    for key, entry in read_entries("video").items():
        found[key.split("/")[0]].append(entry["accuracy"])
    for title, values in found.items():
        yield title, ", ".join(f"{value:.2f}" for value in values), f"{fmean(values):.3f}"


def main(seeds: tuple[int, ...] = (21, 22, 23), output: Path = RESULTS) -> None:
    results = Results("video", output)
    logs = PUSHT.logs()
    whole, blind = views(logs)
    arms = {
        "The whole state": (whole, None),
        "The pusher alone": (blind, None),
        "The pusher and `--watch`": (blind, "top"),
        "... with DINOv2-small in place of small pictures": (
            watched(blind, "top", patch_tokens),
            None,
        ),
    }
    for title, (data, watch) in arms.items():
        for seed in seeds:
            if (key := f"{title}/{seed}") not in results:
                results.add(key, accuracy=accuracy(data, watch, logs, seed))


if __name__ == "__main__":
    tyro.cli(main)
