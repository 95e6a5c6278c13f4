"""A build's guide: a clone of its good episodes, which a guided agent corrects."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lease_envs.builds.derived import Arrays
from lease_envs.data.transitions import Transitions
from lease_envs.learning.policy import Policy
from lease_envs.learning.settings import Settings
from lease_envs.learning.weighting import episode_weights
from lease_envs.learning.world import WorldModel

REACH = 2.0
"""A correction of 1 moves an action by this many deviations of the logged ones from the clone."""
STARTS, FIRST_STARTS = 15_000, 5_000
"""A real episode begins at a first state and must get going, so many imagined do."""


def train_guide(
    data: Transitions, world: WorldModel, settings: Settings, device: str | None
) -> Arrays:
    """The clone's layers and reach, states to start from, and the logs' usual disagreement."""
    from lease_envs.learning.cloning import ROWS, clone_policy  # Using a guide needs no torch.
    from lease_envs.learning.devices import choose_device

    rng, rewards = settings.stream("guide"), world.reward(data.observations, data.actions)
    weights = episode_weights(rewards, data, transform=settings.reward.reward_transform)
    weights = np.repeat(weights, data.episode_lengths)
    rows = rng.choice(len(data), ROWS, p=weights / weights.sum())
    clone = clone_policy(
        data, rows, 2 * settings.refining.cloning_steps, rng, choose_device(device)
    )
    usual = world.dynamics.gaussian(data.inputs(data.spread_rows(8192)))[0]
    assert clone.reach is not None
    return {
        **{
            f"{kind}.{i}": a
            for i, layer in enumerate(clone.layers)
            for kind, a in zip("wb", layer, strict=True)
        },
        "reach": REACH * clone.reach,
        "starts": data.observations[rows[:STARTS]],
        "disagreement": np.array(
            [max(np.quantile(world.dynamics.disagreement(usual), 0.99), 1e-6)], np.float32
        ),
    }


@dataclass(frozen=True)
class Guidance:
    policy: Policy
    starts: np.ndarray
    """Logged states, drawn as an agent draws its batches."""
    usual_disagreement: float
    """The 99th percentile on the logs."""

    @classmethod
    def of(cls, arrays: Arrays, data: Transitions) -> Self:
        """From what `train_guide` made."""
        layers = [(arrays[f"w.{i}"], arrays[f"b.{i}"]) for i in range(3)]
        policy = replace(Policy.from_layers(layers, data), reach=arrays["reach"])
        firsts = data.observations[np.resize(data.episode_starts, FIRST_STARTS)]
        return cls(policy, np.vstack([arrays["starts"], firsts]), arrays["disagreement"].item())

    def reaching(self, deviations: float) -> Policy:
        assert self.policy.reach is not None
        return replace(self.policy, reach=self.policy.reach * (deviations / REACH))
