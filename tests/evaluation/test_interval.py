"""The interval of made-up gains, against hand-computed ends."""

import numpy as np
import pytest

from lease_envs.evaluation.interval import GainInterval, ModelError
from lease_envs.evaluation.verdict import Obstacle

SWINGS = np.array([1.0, -1.0, 1.0, -1.0])
"""The standard error of their mean is 1 / sqrt(3)."""


def interval(means, episodes=0, models=0, bias=0, rewards=(0.0,), unlabelled=0):
    """`episodes` and `models` are the standard deviations that each adds to the mean gain."""
    members = np.array([[1.0], [0.0], [-1.0]])
    gains = [mean + episodes * 3**0.5 * SWINGS + models * members for mean in means]
    return GainInterval(
        gains=np.array(gains),
        starts=np.tile(np.arange(4), (3, 1)),
        sample_gains=np.array(rewards),
        model_error=ModelError(bias=bias, step_values=(0.0,) * len(means)),
        extra_length=0,
        unlabelled_gain=unlabelled,
    )


@pytest.mark.parametrize(
    ("parts", "half_width", "obstacle"),
    [
        ({"episodes": 2}, 1.96 * 2, Obstacle.SAMPLING),
        ({"models": 2}, 1.96 * 2, Obstacle.MODEL),
        ({"bias": 4}, 1.96 * 2, Obstacle.MODEL),
        ({"rewards": (-3.0, 3.0)}, 3, Obstacle.REWARD),
        ({"episodes": 4, "bias": 6}, 1.96 * 5, Obstacle.SAMPLING),
    ],
)
def test_errors_add_as_variances_and_the_one_in_the_way_is_named(parts, half_width, obstacle):
    assert interval([20], **parts).ends == pytest.approx(
        (20 - half_width, 20 + half_width), abs=0.1
    )
    short, enough = (interval([half_width + step], **parts) for step in (-0.2, 0.2))
    assert (short.sign, short.obstacle, enough.sign, enough.obstacle) == (0, obstacle, 1, None)
    assert interval([-half_width - 0.2], **parts).sign == -1


def test_a_gain_that_is_mostly_beyond_the_labels_needs_a_check():
    beyond, within = (interval([10], unlabelled=part) for part in (5.1, 4.9))
    assert (beyond.sign, beyond.obstacle, within.sign) == (0, Obstacle.UNLABELLED, 1)


def test_valuations_that_disagree_ask_for_the_reason_of_the_ends():
    for means in ([9, 1], [9, -9]):
        assert (interval(means, bias=2).sign, interval(means, bias=2).obstacle) == (
            0,
            Obstacle.ENDS,
        )
    assert interval([9, 4], bias=2).sign == 1
