"""The page of a ranking's worst and best episodes."""

from pathlib import Path

import numpy as np

from lease_envs.apps.player.viewer import Clip, Viewer
from lease_envs.apps.report.clips import PICTURE_WIDTH, Reel
from lease_envs.apps.report.standalone import render
from lease_envs.learning.ranking.ranking import Ranking

WORST = 6
BEST = 3
PICTURES = 120


def ranking_page(ranking: Ranking, camera: str | None) -> bytes:
    data = ranking.data
    reel = Reel(Viewer(data, camera=camera, width=PICTURE_WIDTH, max_pictures=PICTURES))

    def shown(episode: int) -> tuple[str, str, Clip]:
        verdict = "keep" if ranking.keep[episode] else "drop"
        score = f"{ranking.scores[episode]:+.1f} ± {ranking.uncertainties[episode]:.1f}"
        clip = reel.clip("", int(data.episode_starts[episode]), int(data.episode_lengths[episode]))
        heading = f"Episode {data.episode_names[episode]}: {verdict} ({score})"
        return heading, ranking.reasons[episode], clip

    order = np.argsort(ranking.scores).tolist()
    half = len(order) // 2
    return render(
        Path(__file__).with_name("ranking.html"),
        ranking=ranking,
        groups={
            "The worst": [*map(shown, order[:half][:WORST])],
            "The best": [*map(shown, order[half:][::-1][:BEST])],
        },
        note="" if camera else reel.viewer.note,
        setup=reel.viewer.setup(),
    )
