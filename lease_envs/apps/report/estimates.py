"""What the runs' policies do in the model: estimates, and imagined episodes against logged ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lease_envs.apps.player.viewer import Clip
from lease_envs.apps.report.clips import Reel
from lease_envs.apps.report.runs import Run
from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import Build
from lease_envs.builds.contestants import as_contestant
from lease_envs.builds.evaluation import evaluate
from lease_envs.learning.judging.estimates import Estimate, Estimates, Imagined


@dataclass(frozen=True)
class Judged:
    run: Run
    estimate: Estimate | None
    problem: str = ""
    """Why there is no estimate."""
    episodes: list[list[Clip]] = field(default_factory=list)


def against_logged(build: Build, reel: Reel, episode: Imagined) -> list[Clip]:
    """An imagined episode, and the logged one that began in the same state: in the same plots,
    or side by side where a robot can be drawn."""
    start = int(build.states.episode_starts[episode.logged_episode])
    steps = np.hstack([episode.observations, episode.actions])
    imagined = reel.trimmed(reel.viewer.unlogged(f"{episode.case.capitalize()} case", steps))
    if "shapes" in imagined:
        imagined["place"] = "the policy, imagined"
        return [imagined, reel.clip("Logged", start, episode.logged_length)]
    logged = reel.trimmed(reel.viewer.plots("", start, episode.logged_length))
    imagined["place"] = logged["place"]
    imagined["rival"] = logged["values"]
    imagined["rivalLength"] = logged["length"]
    return [imagined]


def judge(build: Build, runs: Sequence[Run], reel: Reel) -> tuple[list[Judged], Estimates | None]:
    """Each run under this build's reward, whatever it was trained on. Also the baselines."""
    folders = {}
    problems = {}
    found = None
    for run in runs:
        try:
            as_contestant(str(run.folder), run.folder, build)  # It refuses other channels.
            folders[str(run.folder)] = run.folder
        except LeaseError as error:
            problems[str(run.folder)] = str(error)
    try:
        found = evaluate(build, folders) if folders else None
    except (LeaseError, OSError) as error:
        problems |= dict.fromkeys(folders, str(error))
    judged = []
    for run in runs:
        if found is None or (estimate := found.get(str(run.folder))) is None:
            judged.append(Judged(run, None, problems[str(run.folder)]))
        else:
            episodes = [against_logged(build, reel, episode) for episode in estimate.imagined]
            judged.append(Judged(run, estimate, episodes=episodes))
    return judged, found
