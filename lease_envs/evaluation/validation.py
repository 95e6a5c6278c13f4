"""Validating the judge's model on held-out episodes, before any of its estimates is believed."""

from collections.abc import Callable

import numpy as np

from lease_envs.data.transitions import Transitions
from lease_envs.dynamics.horizon_errors import TEST, errors_by_horizon
from lease_envs.dynamics.world_model import WorldModel
from lease_envs.evaluation.measures import standard_error
from lease_envs.evaluation.rollouts import Episodes, logged_episodes

MIN_HELD_OUT = 2
TOLERANCE = 0.15
"""Validation allows this relative error in return and length, beyond sampling error."""
FAILED = "The judge failed its validation"


def validate(
    world: WorldModel,
    data: Transitions,
    held_out: np.ndarray,
    logs: Episodes,
    imitate: Callable[[], Episodes],
    length: int,
) -> tuple[bool, str]:
    """Return whether the model passes, and a sentence that says how it fared.

    A model that replays its residuals reproduces any logged episode, so it has to predict without
    them. Any other has to predict how the logging policy fares, which `imitate` rolls out.
    """
    if len(held_out) < MIN_HELD_OUT:
        return False, (
            f"The judge cannot be validated on only {len(data.episode_ends)} episodes of "
            f"{len(data):,} steps in all. Log more."
        )
    rows = np.flatnonzero(np.isin(data.episode_of_row, held_out) & data.has_next)
    if not _beats_no_change(world, data, rows[:: len(rows) // 4096 + 1]):
        return False, f"{FAILED}: its model is no better than guessing that nothing changes. {TEST}"
    if world.residuals is None:
        known = logged_episodes(data, world, held_out, length)
        return _predicts_the_logging_policy(imitate(), known, logs, world.ends.reason == "unknown")
    errors = errors_by_horizon(world, data, rows)
    if errors.problem:
        return False, f"{FAILED}. {errors.problem} {TEST}"
    return True, (
        f"The judge passed its validation on {len(held_out)} held-out episodes: over "
        f"{len(errors.model)} steps its error is {errors.model.sum() / errors.still.sum():.0%} of "
        "that of guessing that nothing changes."
    )


def _beats_no_change(world: WorldModel, data: Transitions, rows: np.ndarray) -> bool:
    dynamics = world.dynamics
    change = world.stepper.memory.changes(data.observations[rows], data.next_observations[rows])
    predicted = dynamics.raw(world.gaussian(data.observations[rows], data.actions[rows])[0])
    model, still = (np.square(x / dynamics.change_std).mean() for x in (predicted - change, change))
    return bool(model < still)


def _predicts_the_logging_policy(
    imitated: Episodes, known: Episodes, logs: Episodes, is_centred: bool
) -> tuple[bool, str]:
    count = len(known.returns)
    passed = True
    comparisons = []
    for what in ("return", "length"):
        found, real, everyone = (getattr(e, f"{what}s") for e in (imitated, known, logs))
        errors = real - [found[index::count].mean() for index in range(count)]
        # A centred reward's returns are near 0, so its scale is that of a reward of 1 a step.
        scale = max(abs(everyone).mean(), everyone.std(), logs.lengths.mean() * is_centred)
        passed &= abs(errors.mean()) <= TOLERANCE * scale + 2 * standard_error(errors)
        predicted = real.mean() - errors.mean()
        comparisons.append(f"predicted {what} {predicted:,.0f}, logged {what} {real.mean():,.0f}")
    return passed, (
        f"The judge {'passed' if passed else 'failed'} its validation on {count} held-out "
        f"episodes: {'; '.join(comparisons)}."
    )
