"""What the runs' policies do in the model: estimates, and imagined episodes beside logged ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lease_envs.apps.player.viewer import Clip, Viewer
from lease_envs.apps.report.clips import Reel
from lease_envs.apps.report.runs import Run
from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import Build
from lease_envs.builds.evaluation import evaluate
from lease_envs.learning.episodes import MAX_HORIZON
from lease_envs.learning.evaluation import Estimate, Estimates, Imagined
from lease_envs.learning.policy import Policy, load_policy

EPISODES = 2


@dataclass(frozen=True)
class Judged:
    run: Run
    estimate: Estimate | None
    problem: str = ""
    """Why there is no estimate."""
    episodes: list[list[Clip]] = field(default_factory=list)


def _policy(run: Run, build: Build) -> Policy:
    policy, data = load_policy(run.folder), build.data
    sizes = len(policy.observation_mean), len(policy.action_low)
    if sizes != (data.observations.shape[1], data.actions.shape[1]):
        raise LeaseError("Its observations or actions are not those of this build.")
    return policy


def side_by_side(build: Build, reel: Reel, episode: Imagined) -> list[Clip]:
    """An imagined episode, and the logged one that began in the same state."""
    data, steps = build.data, len(episode.actions)
    last = np.arange(steps) == steps - 1
    imagined = replace(
        data, observations=episode.observations, actions=episode.actions,
        next_observations=episode.observations, terminations=np.zeros(steps, bool),
        truncations=last, has_next=~last, file=None, numbering=None, videos={},
    )  # fmt: skip
    viewer = Viewer(imagined, build.task)
    clip = viewer.clip(f"Imagined: {build.reward(*episode).mean():.2f} a step", 0, steps)
    clip["place"] = f"{steps} steps in the model"
    if reel.viewer.has_pictures and not viewer.has_pictures:
        clip["missing"] = "The model imagines channels, not pictures."
    nearest = abs(data.observations[data.episode_starts] - episode.observations[0]).sum(1).argmin()
    start = int(data.episode_starts[nearest])
    length = min(int(data.episode_lengths[nearest]), build.max_episode_steps, MAX_HORIZON)
    reward = build.reward.of(data.inputs(slice(start, start + length))).mean()
    return [reel.trimmed(clip), reel.clip(f"Logged: {reward:.2f} a step", start, length)]


def judge(build: Build, runs: Sequence[Run], reel: Reel) -> tuple[list[Judged], Estimates | None]:
    """Each run under this build's reward, whatever it was trained on. Also the baselines."""
    policies, problems, found = {}, {}, None
    for run in runs:
        try:
            policies[str(run.folder)] = _policy(run, build)
        except LeaseError as error:
            problems[str(run.folder)] = str(error)
    try:
        found = evaluate(build.name, policies) if policies else None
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
