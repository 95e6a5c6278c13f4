"""Learning from the logs when episodes terminate, and which terminations are failures."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from lease_envs.base.arrays import chunks, moments, new_layers
from lease_envs.base.devices import to_numpy, to_tensors
from lease_envs.base.optimisers import minimise, parameters_of
from lease_envs.data.transitions import FAILED, Transitions
from lease_envs.dynamics.termination import Classifier, Ends, TerminationRecord
from lease_envs.dynamics.world_model import WorldModel

NEAR_END = 5
"""Steps this close to a termination are oversampled, because they show where the boundary lies."""
POSITIVES = 64


def fit_ends(
    data: Transitions, world: WorldModel, steps: int, rng: np.random.Generator
) -> tuple[Ends, TerminationRecord]:
    """Return `world.ends` with learned rules, and their scores on the training data."""
    ends = np.flatnonzero(data.terminations)
    others = np.flatnonzero(~data.terminations & data.has_next)
    if not len(ends) or not len(others):
        return world.ends, {"rule": "none"}
    width = len(data.channels.readings)

    def seen(observations: np.ndarray) -> np.ndarray:
        return world.ends.features(observations[:, :width])

    finals = seen(np.concatenate([_reached(data, world, ends[part]) for part in chunks(len(ends))]))
    near = np.intersect1d(ends[:, None] - np.arange(1, NEAR_END + 1), others)
    near = near if len(near) else others
    scalers = moments(seen(data.observations[data.spread_rows(200_000)]))

    def ends_and_others() -> np.ndarray:
        rows = np.concatenate([rng.choice(near, POSITIVES), rng.choice(others, 4 * POSITIVES)])
        return np.concatenate([rng.choice(finals, POSITIVES), seen(data.next_observations[rows])])

    rule = _fit_classifier(ends_and_others, scalers, steps, rng)
    learned = replace(world.ends, rule=rule)
    if world.ends.reason == "both":
        assert data.outcomes is not None
        failed = data.outcomes[ends] == FAILED

        def failures_and_successes() -> np.ndarray:
            return np.vstack([rng.choice(finals[side], POSITIVES) for side in (failed, ~failed)])

        failure = _fit_classifier(failures_and_successes, scalers, steps // 2 + 1, rng)
        learned = replace(learned, failure=failure)
    return learned, {
        "rule": "learned",
        "ends_found": float(rule(finals[:50_000]).mean()),
        "false_ends_per_step": float(
            rule(seen(data.next_observations[rng.choice(others, 50_000)])).mean()
        ),
    }


def _reached(data: Transitions, world: WorldModel, rows: np.ndarray) -> np.ndarray:
    """Return the observations after these steps. Where the logs omit one, it is predicted."""
    observations = data.observations[rows]
    actions = data.actions[rows]
    change = world.dynamics.raw(world.gaussian(observations, actions)[0].mean(0))
    predicted = world.stepper.advance(observations, actions, change, None)
    return np.where(data.has_next[rows, None], data.next_observations[rows], predicted)


def _fit_classifier(
    draw: Callable[[], np.ndarray],
    scalers: tuple[np.ndarray, np.ndarray],
    steps: int,
    rng: np.random.Generator,
) -> Classifier:
    """Train on the batches that `draw` returns, whose first `POSITIVES` rows are the positive
    ones."""
    model = to_tensors(Classifier(*new_layers(1, [len(scalers[0]), 64, 64, 1], rng), *scalers))

    def loss() -> torch.Tensor:
        logits = model.logits(torch.from_numpy(draw()))
        return binary_cross_entropy_with_logits(
            logits, (torch.arange(len(logits)) < POSITIVES).float()
        )

    minimise(
        loss,
        parameters_of(model),
        steps=steps,
        learning_rate=3e-3,
        title="Termination rule",
        decay=True,
    )
    return to_numpy(model)
