"""Verdicts on made-up gains."""

import numpy as np
import pytest

from lease_envs.learning.judging import hurdles
from lease_envs.learning.judging.estimates import BETTER, UNKNOWN, WORSE, Allowance

SWINGS = np.array([[1.0, -1.0], [-1.0, 1.0]])
"""Two standard errors of their mean are 2 / sqrt(3), or 1.15."""


def judged(means, swing=0, miss=1, disputed=1, unlabelled=1):
    found = hurdles.Hurdles(
        gains=np.array([mean + swing * SWINGS for mean in means]),
        starts=np.arange(4),
        allowance=Allowance(miss=miss, step_worths=(0.0,) * len(means)),
        longer_by=0,
        disputed=disputed,
        unlabelled=unlabelled,
    )
    return found.verdict, found.obstacle


@pytest.mark.parametrize(
    ("part", "needed", "obstacle"),
    [
        ({"swing": 3**0.5}, 5, hurdles.CHANCE),
        ({"miss": 2}, 4, hurdles.MODEL),
        ({"disputed": 2}, 4, hurdles.RIVALS),
        ({"unlabelled": 2}, 4, hurdles.UNLABELLED),
    ],
)
def test_a_gain_must_clear_all_hurdles_and_the_highest_is_named(part, needed, obstacle):
    assert judged([needed - 0.01], **part) == (UNKNOWN, obstacle)
    assert judged([needed + 0.01], **part) == (BETTER, "")


def test_a_loss_has_no_obstacle_and_need_not_clear_the_rewards_doubts():
    assert judged([-0.99]) == (UNKNOWN, "")
    assert judged([-1.01]) == (WORSE, "")


def test_valuations_that_disagree_ask_for_the_reason_of_the_ends():
    assert judged([9, 1]) == judged([9, -9]) == (UNKNOWN, hurdles.ENDS)
    assert judged([9, 4]) == (BETTER, "")
