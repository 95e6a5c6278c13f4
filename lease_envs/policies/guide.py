"""A build's guide: a clone of its good episodes, and the base policy for residual RL."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lease_envs.base.arrays import Arrays
from lease_envs.data.memory import Memory
from lease_envs.data.transitions import Transitions
from lease_envs.dynamics.world_model import WorldModel
from lease_envs.policies.episode_weighting import episode_weights
from lease_envs.policies.policy import Policy
from lease_envs.settings import Settings

REACH = 2.0
"""A correction of 1 moves an action by this many standard deviations of the clone's residuals."""
GUIDED_SCALE = 0.15
"""The guided env's observations have this standard deviation. At 1, the critics of stock agents
overfit the few thousand steps that they have seen, and their actors follow them."""
STARTS = 15_000
FIRST_STARTS = 5_000
"""This many further starts are episodes' first states, because a real episode must start up from
one. Like a deployed policy, they begin without a history."""


def guide_recipe(settings: Settings) -> dict[str, float]:
    assert settings.refining.cloning_steps
    return {"steps": 2 * settings.refining.cloning_steps, "reach": REACH, "starts": STARTS}


def train_guide(
    data: Transitions, world: WorldModel, settings: Settings, device: str | None
) -> Arrays:
    """Train the clone, draw the guided env's starts, and measure the ensemble's usual
    disagreement."""
    from lease_envs.base.devices import choose_device  # Using a guide needs no torch.
    from lease_envs.policies.cloning import ROWS, clone_policy

    rng = settings.stream("guide")
    transform = settings.reward.reward_transform
    weights = episode_weights(world.logged_rewards(data), data, transform=transform)[
        data.episode_of_row
    ]
    rows = rng.choice(len(data), ROWS, p=weights / weights.sum())
    clone = clone_policy(
        data, rows, int(guide_recipe(settings)["steps"]), rng, choose_device(device)
    )
    usual = data.spread_rows(8192)
    means, _ = world.gaussian(data.observations[usual], data.actions[usual])
    disagreement = max(np.quantile(world.dynamics.disagreement(means), 0.99), 1e-6)
    assert clone.reach is not None
    return {
        **{f"w.{depth}": weight for depth, (weight, _) in enumerate(clone.layers)},
        **{f"b.{depth}": bias for depth, (_, bias) in enumerate(clone.layers)},
        "reach": REACH * clone.reach,
        "start_rows": rows[:STARTS],
        "disagreement": np.array([disagreement], np.float32),
    }


@dataclass(frozen=True)
class Guidance:
    """Everything that the guided env needs."""

    policy: Policy
    starts: np.ndarray
    """Logged observations, drawn with the episode weights."""
    start_rows: np.ndarray
    usual_disagreement: float
    """The 99th percentile of the ensemble's disagreement on the logs."""

    @classmethod
    def of(cls, arrays: Arrays, data: Transitions, starts: np.ndarray, rows: np.ndarray) -> Self:
        """Assemble it from the arrays of `train_guide`, and from the starts with their rows."""
        layers = [(arrays[f"w.{depth}"], arrays[f"b.{depth}"]) for depth in range(3)]

        firsts = np.resize(data.episode_starts, FIRST_STARTS)
        return cls(
            policy=replace(Policy.from_layers(layers, data, derived=True), reach=arrays["reach"]),
            starts=np.vstack([starts, Memory(data.channels).begin(data.readings[firsts])]),
            start_rows=np.concatenate([rows, firsts]),
            usual_disagreement=arrays["disagreement"].item(),
        )

    def reaching(self, deviations: float) -> Policy:
        """Return a guided env's guide, whose corrections reach this many standard deviations."""
        assert self.policy.reach is not None
        reach = self.policy.reach * (deviations / REACH)
        return replace(self.policy, reach=reach, guided_scale=GUIDED_SCALE)
