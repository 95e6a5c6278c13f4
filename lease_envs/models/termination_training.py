"""Learn the termination rule from the steps on which logged episodes terminated."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from lease_envs.data.transitions import Transitions, chunks
from lease_envs.models.arrays import moments, new_layers
from lease_envs.models.dynamics import Dynamics
from lease_envs.models.termination import Termination
from lease_envs.models.training import minimise, to_numpy, to_tensors

STEPS = 2000
NEAR_END = 5
"""Steps this close to an end are drawn as often as the ends: they show where the border lies."""


def fit_termination(
    data: Transitions, dynamics: Dynamics, rng: np.random.Generator
) -> tuple[Termination | None, dict[str, Any]]:
    """None if no logged episode terminates. The record scores the rule on its training data."""
    ends = np.flatnonzero(data.terminations)
    others = np.flatnonzero(~data.terminations & data.has_next)
    if not len(ends) or not len(others):
        return None, {"rule": "none"}
    finals = data.next_observations[ends]
    for part in chunks(len(ends)):  # Where the log omits the final state, predict it.
        rows = ends[part]
        change = dynamics.gaussian(data.inputs(rows))[0].mean(0)
        predicted = dynamics.advance(data.observations[rows], change)
        finals[part] = np.where(data.has_next[rows, None], finals[part], predicted)
    near = np.intersect1d(ends[:, None] - np.arange(1, NEAR_END + 1), others)
    near = near if len(near) else others
    scalers = moments(data.observations[data.spread_rows(200_000)])
    model = to_tensors(Termination(*new_layers(1, [finals.shape[1], 64, 64, 1], rng), *scalers))
    targets = (torch.arange(384) < 64).float()

    def loss() -> torch.Tensor:
        rows = np.concatenate([rng.choice(near, 64), rng.choice(others, 256)])
        states = np.concatenate([rng.choice(finals, 64), data.next_observations[rows]])
        return binary_cross_entropy_with_logits(model.logits(torch.from_numpy(states)), targets)

    minimise(loss, model, STEPS, 3e-3, "Termination rule", decay=True)
    rule = to_numpy(model)
    sample = data.next_observations[rng.choice(others, 50_000)]
    return rule, {
        "rule": "learned",
        "ends_found": float(rule(finals[:50_000]).mean()),
        "false_ends_per_step": float(rule(sample).mean()),
    }
