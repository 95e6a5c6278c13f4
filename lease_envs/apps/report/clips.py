"""The clips that a report plays: the reward's best and worst, and those of suspected mistakes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lease_envs.apps.player.viewer import Playback, Viewer, spread_steps
from lease_envs.builds.build import Build
from lease_envs.builds.summary import can_flag_mistakes
from lease_envs.feedback.pools import MAX_SEGMENT_LENGTH
from lease_envs.feedback.teacher import random_starts

CLIPS_OF_A_KIND = 3
PICTURE_BYTES = 40_000_000
LEFT_OUT = "No picture: the report holds as many as a browser opens with ease."
PICTURE_WIDTH = 400
OVERVIEW_VALUES = 15_000
"""A clip holds at most this many values of the channels that only its overview shows at first."""


class ClipMaker:
    """Makes a report's clips, with pictures while there is room."""

    def __init__(self, viewer: Viewer) -> None:
        self.viewer = viewer
        shown = (panel for panel in self.viewer.panels if panel.shown)
        self._plotted = {column for panel in shown for column in panel.columns}
        self._room = PICTURE_BYTES

    def trimmed(self, clip: Playback) -> Playback:
        """Round a clip's values, and thin the channels that are not plotted at first."""
        plotted = {*self._plotted, *clip.get("opened", ())}
        most = max(OVERVIEW_VALUES // max(len(clip["values"]) - len(plotted), 1), 2)

        def kept(column: int, values: list[float]) -> list[float]:
            steps = spread_steps(len(values), len(values) if column in plotted else most)
            return [float(f"{values[step]:.8g}") for step in steps]

        clip["values"] = [kept(*each) for each in enumerate(clip["values"])]
        self._room -= len(json.dumps(clip))
        return clip

    def clip(self, title: str, start: int, length: int, opened: Sequence[int] = ()) -> Playback:
        if self._room > 0 or not self.viewer.has_pictures:
            clip = self.viewer.clip(title, start, length)
        else:
            clip = self.viewer.plots(title, start, length)
            clip["missing"] = LEFT_OUT
        if opened:
            clip["opened"] = [*opened]
        return self.trimmed(clip)


def extreme_clips(build: Build) -> dict[str, list[slice]]:
    """Find the best and the worst of a thousand random clips, each from a different episode."""
    data = build.states
    length = min(
        int(build.preferences.lengths.max()),
        MAX_SEGMENT_LENGTH,
        max(data.episode_lengths.max() - 1, 1),
    )
    starts = random_starts(data, 1000, length, np.random.default_rng(0))
    rows = starts[:, None] + np.arange(length)
    ranked = starts[build.reward(data.observations[rows], data.actions[rows]).sum(1).argsort()]
    clips = {}
    for word, order in (("Best", ranked[::-1]), ("Worst", ranked)):
        _, firsts = np.unique([data.locate(start)[0] for start in order], return_index=True)
        chosen = order[np.sort(firsts)[:CLIPS_OF_A_KIND]]
        clips[word] = [slice(start, start + int(length)) for start in chosen.tolist()]
    return clips


def extremes(build: Build, clip_maker: ClipMaker) -> list[list[Playback]]:
    def shown(word: str, rows: slice) -> Playback:
        title = f"{word}: {build.reward.of(build.states.inputs(rows)).mean():.2f} a step"
        return clip_maker.clip(title, rows.start, rows.stop - rows.start)

    return [[shown(word, rows) for rows in found] for word, found in extreme_clips(build).items()]


@dataclass(frozen=True)
class SuspectLabel:
    where: str
    said: str
    clips: list[Playback]


def suspects(build: Build, clip_maker: ClipMaker) -> list[SuspectLabel]:
    if not can_flag_mistakes(build):
        return []
    labels = build.preferences
    results = build.manifest["results"]

    def suspect(index: int, said: str, titles: list[str]) -> SuspectLabel:
        at = labels.place(index)
        lengths = labels.side_lengths[:, index].tolist()
        where = f"{at[0]}, line {at[1]}" if at else f"Label {index + 1} of the build"
        starts = int(labels.first[index, 0]), int(labels.second[index, 0])
        return SuspectLabel(where, said, [*map(clip_maker.clip, titles, starts, lengths)])

    found = []
    for pair in results.get("suspected_mistakes", []):
        said = (
            f"prefers the {pair['preferred']}; the other labels give that answer a "
            f"probability of {pair['probability']:.0%}"
        )
        found.append(suspect(pair["index"], said, ["First", "Second"]))
    for grade in results.get("suspected_grades", []):
        others = "worse" if grade["too"] == "high" else "better"
        said = f"says {grade['kind']} {grade['given']:g}; the others find the clip {others}"
        found.append(suspect(grade["index"], said, ["Clip"]))
    return found
