"""The step responses that a report draws."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lease_envs.base.text import with_unit
from lease_envs.builds.build import Build
from lease_envs.feedback.pools import clip_length
from lease_envs.learning.world.responses import step_responses

ROBOT_STEPS = 10
"""With its actions held, a robot soon does what no log shows."""
MAX_PLOTS = 9
"""Beyond that, each actuator shows only the channel that it moves most."""


class Drawn(NamedTuple):
    caption: str
    changes: np.ndarray
    """[starts, steps + 1]"""


def responses(build: Build) -> Iterator[Drawn]:
    """Those of the loops' measurements, or else of the channel that each actuator moves most."""
    channels = build.channels
    data = build.states
    steps = ROBOT_STEPS
    if channels.setpoints or channels.memory:
        steps = max(clip_length(data), 2 * (channels.memory or 0))
    loops = [place for place, c in enumerate(channels.measured) if c in channels.setpoints]
    deviations = data.observation_moments[1][channels.measured]
    for action, size, changes in step_responses(build.world, data, steps):
        effects = abs(np.median(changes, axis=0)).mean(axis=0) / deviations
        places = loops or [*range(len(effects))]
        if not loops or len(loops) * len(channels.actions) > MAX_PLOTS:
            places = [max(places, key=effects.__getitem__)]
        actuator = channels.actions[action]
        cause = f"{actuator.name} is chosen in place of {channels.actions[0].name}"
        if size is not None:
            cause = f"{actuator.name} steps up by {with_unit(f'{size:.3g}', actuator.unit)}"
        for place in places:
            reading = channels.readings[channels.measured[place]]
            yield Drawn(f"{reading.name} after {cause}", changes[..., place])
