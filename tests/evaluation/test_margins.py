"""Verdicts on made-up gains."""

import numpy as np
import pytest

from lease_envs.evaluation import margins
from lease_envs.evaluation.margins import ModelError
from lease_envs.evaluation.verdict import Evidence, Verdict, decide

SWINGS = np.array([[1.0, -1.0], [-1.0, 1.0]])
"""Two standard errors of their mean are 2 / sqrt(3), or 1.15."""


def judged(means, swing=0, bias=1, reward=1, unlabelled=1):
    found = margins.GainInterval(
        gains=np.array([mean + swing * SWINGS for mean in means]),
        starts=np.arange(4),
        model_error=ModelError(bias=bias, step_values=(0.0,) * len(means)),
        extra_length=0,
        reward_margin=reward,
        unlabelled_gain=unlabelled,
    )
    decision = decide(Evidence(gain_sign=found.sign, largest_margin=found.largest_margin))
    return decision.verdict, decision.obstacle


@pytest.mark.parametrize(
    ("part", "needed", "obstacle"),
    [
        ({"swing": 3**0.5}, 5, margins.SAMPLING),
        ({"bias": 2}, 4, margins.MODEL),
        ({"reward": 2}, 4, margins.REWARD),
        ({"unlabelled": 2}, 4, margins.UNLABELLED),
    ],
)
def test_a_gain_must_exceed_all_margins_and_the_largest_is_named(part, needed, obstacle):
    assert judged([needed - 0.01], **part) == (Verdict.CANNOT_TELL, obstacle)
    assert judged([needed + 0.01], **part) == (Verdict.BETTER, "")


def test_a_loss_has_no_obstacle_and_need_not_clear_the_rewards_doubts():
    assert judged([-0.99]) == (Verdict.CANNOT_TELL, "")
    assert judged([-1.01]) == (Verdict.WORSE, "")


def test_valuations_that_disagree_ask_for_the_reason_of_the_ends():
    assert judged([9, 1]) == judged([9, -9]) == (Verdict.CANNOT_TELL, margins.ENDS)
    assert judged([9, 4]) == (Verdict.BETTER, "")
