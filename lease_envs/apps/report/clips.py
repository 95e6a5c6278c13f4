"""The clips that a report plays: the reward's best and worst, and those of suspected mistakes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lease_envs.apps.player.channels import main_inputs
from lease_envs.apps.player.viewer import Clip, Viewer
from lease_envs.builds.build import Build
from lease_envs.feedback.pairs import PAIR, RATING, SUCCESS
from lease_envs.feedback.teacher import random_starts

CLIPS_OF_A_KIND, PLOTS = 3, 3
PICTURE_BYTES = 40_000_000
LEFT_OUT = "No picture: the report holds as many as a browser opens with ease."


class Reel:
    """Makes a report's clips, with only the plotted channels, and pictures while there is room."""

    def __init__(self, build: Build, chosen_channels: Sequence[str], camera: str | None) -> None:
        main = list(main_inputs(build))
        self.viewer = Viewer(
            build.data, build.task, chosen_channels, main=main, camera=camera, width=400
        )
        chosen = [i for i, channel in enumerate(self.viewer.channels) if channel.shown]
        self._plotted, self._room = chosen or self.viewer.main[:PLOTS], PICTURE_BYTES

    def setup(self) -> dict[str, object]:
        channels = enumerate(self.viewer.channels)
        listed = [vars(channel) | {"shown": i in self._plotted} for i, channel in channels]
        return self.viewer.setup() | {"channels": listed}

    def trimmed(self, clip: Clip) -> Clip:
        clip["values"] = [
            [float(f"{value:.8g}") for value in values] if column in self._plotted else []
            for column, values in enumerate(clip["values"])
        ]
        self._room -= len(json.dumps(clip))
        return clip

    def clip(self, title: str, start: int, length: int) -> Clip:
        if self._room > 0 or not self.viewer.has_pictures:
            return self.trimmed(self.viewer.clip(title, start, length))
        clip = self.viewer.plots(title, start, length)
        clip["missing"] = LEFT_OUT
        return self.trimmed(clip)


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
        clips[word] = [slice(start, start + int(length)) for start in chosen.tolist()]
    return clips


def extremes(build: Build, reel: Reel) -> list[list[Clip]]:
    def shown(word: str, rows: slice) -> Clip:
        title = f"{word}: {build.reward.of(build.data.inputs(rows)).mean():.2f} a step"
        return reel.clip(title, rows.start, rows.stop - rows.start)

    return [[shown(word, rows) for rows in found] for word, found in extreme_clips(build).items()]


@dataclass(frozen=True)
class Doubted:
    where: str
    said: str
    probability: float
    clips: list[Clip]


def suspects(build: Build, reel: Reel) -> list[Doubted]:
    labels, found = build.preferences, []
    for row in build.manifest["results"].get("suspected_mistakes", []):
        index, lengths = row["index"], labels.side_lengths[:, row["index"]].tolist()
        starts, scale = (
            (labels.first[index, 0], labels.second[index, 0]),
            labels.label_scales[index],
        )
        titles, said = ["First", "Second"], f"says that the {row['preferred']} is better"
        if scale != PAIR and labels.grades is not None:
            grade, titles = labels.grades[index], ["Clip"]
            words = {
                RATING: f"rates it {grade:g}",
                SUCCESS: "says success" if grade else "says failure",
            }
            said = words.get(scale, f"ranks it {-grade:g}")
        at = labels.place(index)
        where = f"{at[0]}, line {at[1]}" if at else f"Label {index + 1} of the build"
        clips = [*map(reel.clip, titles, map(int, starts), lengths)]
        found.append(Doubted(where, said, row["probability"], clips))
    return found
