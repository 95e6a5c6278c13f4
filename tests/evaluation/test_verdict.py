"""The one function that decides. The expected values are the tables in docs/evaluation.md."""

import json

import pytest

from lease_envs import Verdict
from lease_envs.evaluation.verdict import (
    NOT_SHOWN,
    CheckOutcome,
    Evidence,
    Obstacle,
    decide,
    interval_sign,
)

BETTER, WORSE, CANNOT_TELL = Verdict
ESTIMATES = {
    "gain": {"gain_sign": 1},
    "unclear": {"gain_sign": 0},
    "loss": {"gain_sign": -1},
    "gain in a poor model": {"gain_sign": 1, "estimate_problem": "Poor model."},
    "gain under a poor reward": {"gain_sign": 1, "reward_problem": "Poor reward."},
    "loss under a poor reward": {"gain_sign": -1, "reward_problem": "Poor reward."},
}
WITHOUT_A_CHECK = [BETTER, CANNOT_TELL, WORSE, CANNOT_TELL, CANNOT_TELL, CANNOT_TELL]


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        (None, WITHOUT_A_CHECK),
        (CheckOutcome.UNFINISHED, WITHOUT_A_CHECK),
        (CheckOutcome.PASSED, [BETTER, BETTER, CANNOT_TELL, CANNOT_TELL, BETTER, BETTER]),
        (CheckOutcome.UNDECIDED, [CANNOT_TELL, CANNOT_TELL, WORSE, *[CANNOT_TELL] * 3]),
        (CheckOutcome.FAILED, [WORSE] * 6),
    ],
)
def test_each_estimate_under_each_check(check, expected):
    found = [decide(Evidence(check=check, **fields)).verdict for fields in ESTIMATES.values()]
    assert found == expected


def test_a_passed_check_removes_no_doubt_and_a_failed_one_adds_its_own():
    passed = Evidence(check=CheckOutcome.PASSED, reward_problem="Poor reward.")
    assert decide(passed).doubts == ("Poor reward.",) and not decide(passed).recommended
    failed = Evidence(
        gain_sign=-1, check=CheckOutcome.FAILED, check_summary="Failed.", run_problems=("Stopped.",)
    )
    assert decide(failed).doubts == ("Stopped.", f"The judge finds it {WORSE}.", "Failed.")
    assert decide(Evidence(gain_sign=1)).recommended and not decide(Evidence()).recommended


def test_only_an_open_question_has_an_obstacle():
    def obstacle(**fields):
        return decide(Evidence(obstacle=Obstacle.SAMPLING, **fields)).obstacle

    assert obstacle() == obstacle(check=CheckOutcome.UNFINISHED) == Obstacle.SAMPLING
    assert obstacle(gain_sign=1) == obstacle(reward_problem="Poor reward.") == ""
    assert obstacle(check=CheckOutcome.UNDECIDED) == ""


def test_an_interval_that_touches_zero_has_no_sign():
    intervals = [(1, 2), (0, 2), (-1, 1), (-2, 0), (-2, -1)]
    assert [interval_sign(*interval) for interval in intervals] == [1, 0, 0, 0, -1]


def test_a_verdict_is_stored_as_its_documented_text():
    assert (
        json.dumps([*Verdict]) == '["better than the logs", "worse than the logs", "cannot tell"]'
    )


@pytest.mark.parametrize("obstacle", Obstacle)
def test_a_check_vouches_for_the_reward_and_never_for_the_model(obstacle):
    found = decide(Evidence(obstacle=obstacle, check=CheckOutcome.PASSED))
    if obstacle.name in ("SAMPLING", "REWARD", "UNLABELLED"):
        assert found.recommended
    else:
        assert (found.verdict, found.obstacle, found.doubts) == (
            CANNOT_TELL,
            obstacle,
            (NOT_SHOWN,),
        )


def test_only_evidence_in_its_favour_lets_a_policy_be_deployed():
    assert decide(Evidence()).doubts == (NOT_SHOWN,)
    assert decide(Evidence(gain_sign=1, estimate_problem="Poor model.")).doubts == (NOT_SHOWN,)
    assert decide(Evidence(gain_sign=1, obstacle=Obstacle.GOAL)).doubts == (NOT_SHOWN,)
    assert not decide(Evidence(gain_sign=-1, real_sign=1)).doubts
    assert decide(Evidence(gain_sign=1, real_sign=-1)).doubts
