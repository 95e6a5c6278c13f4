"""What the runs' policies do in the model: estimates, and imagined episodes beside logged ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lease_envs.apps.player.viewer import Clip, Viewer
from lease_envs.apps.report.clips import Reel
from lease_envs.apps.report.runs import Run
from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import Build
from lease_envs.builds.contestants import as_contestant
from lease_envs.builds.evaluation import evaluate
from lease_envs.learning.judging.episodes import MAX_EPISODE_STEPS
from lease_envs.learning.judging.estimates import Estimate, Estimates, Imagined
from lease_envs.learning.policies.policy import Policy, load_policy

EPISODES = 2


@dataclass(frozen=True)
class Judged:
    run: Run
    estimate: Estimate | None
    problem: str = ""
    """Why there is no estimate."""
    episodes: list[list[Clip]] = field(default_factory=list)


def _policy(run: Run, build: Build) -> Policy:
    policy = load_policy(run.folder)
    as_contestant(run.title, policy, build)  # It refuses a policy of other channels.
    return policy


def side_by_side(build: Build, reel: Reel, episode: Imagined) -> list[Clip]:
    """An imagined episode, and the logged one that began in the same state."""
    data = build.states
    steps = len(episode.actions)
    last = np.arange(steps) == steps - 1
    imagined = replace(
        data,
        observations=episode.observations,
        actions=episode.actions,
        next_observations=episode.observations,
        terminations=np.zeros(steps, bool),
        truncations=last,
        has_next=~last,
        outcomes=None,
        file=None,
        numbering=None,
        videos={},
    )
    viewer = Viewer(imagined, build.task)
    clip = viewer.clip(
        f"Imagined: {build.reward(episode.observations, episode.actions).mean():.2f} a step",
        0,
        steps,
    )
    clip["place"] = f"{steps} steps in the model"
    if reel.viewer.has_pictures and not viewer.has_pictures:
        clip["missing"] = "The model imagines channels, not pictures."
    start = int(data.episode_starts[episode.logged_episode])
    length = min(
        int(data.episode_lengths[episode.logged_episode]),
        build.max_episode_steps,
        MAX_EPISODE_STEPS,
    )
    reward = build.reward.of(data.inputs(slice(start, start + length))).mean()
    return [reel.trimmed(clip), reel.clip(f"Logged: {reward:.2f} a step", start, length)]


def judge(build: Build, runs: Sequence[Run], reel: Reel) -> tuple[list[Judged], Estimates | None]:
    """Each run under this build's reward, whatever it was trained on. Also the baselines."""
    policies = {}
    problems = {}
    found = None
    for run in runs:
        try:
            policies[str(run.folder)] = _policy(run, build)
        except LeaseError as error:
            problems[str(run.folder)] = str(error)
    try:
        found = evaluate(build, policies) if policies else None
    except (LeaseError, OSError) as error:
        problems |= dict.fromkeys(policies, str(error))
    judged = []
    for run in runs:
        if found is None or (estimate := found.get(str(run.folder))) is None:
            judged.append(Judged(run, None, problems[str(run.folder)]))
        else:
            episodes = [side_by_side(build, reel, e) for e in estimate.imagined[:EPISODES]]
            judged.append(Judged(run, estimate, episodes=episodes))
    return judged, found
