"""`--keep` and `--max-change`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lease_envs import LeaseError, load_dataset
from lease_envs.data.channels import Rule
from lease_envs.data.limits import allowed_actions, excesses, soft_limits
from lease_envs.data.memory import Memory


def channels_of(**options):
    rng = np.random.default_rng(0)
    arrays = {
        "observations": rng.uniform(0, 100, (50, 3)),
        "actions": rng.uniform(0, 100, (50, 3)),
        "timeouts": np.arange(50) == 49,
    }
    names = {"observation_names": ["PV", "SP", "TI-1"], "action_names": ["A", "B", "FV-2"]}
    return load_dataset(arrays, **names, action_low=0, action_high=100, **options).channels


@pytest.mark.parametrize("order", [1, -1])
def test_the_tighter_of_two_limits_holds(order):
    channels = channels_of(keep=["PV<60", "P*<90"][::order], max_change=["A=2", "*=20"][::order])
    assert channels.readings[0].high == 60
    assert [action.max_change for action in channels.actions] == [2, 20, 20]


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("PV-SP<2", Rule(((0, 1), (1, -1)), (), 2)),
        ("PV > SP - 2.5", Rule(((0, -1), (1, 1)), (), 2.5)),
        ("TI-1-FV-2 + 1e1 <= 0.5*A", Rule(((2, 1),), ((0, -0.5), (2, -1)), -10)),
    ],
)
def test_a_sum_is_parsed_with_tags_that_hold_signs(text, rule):
    assert channels_of(keep=text).rules == (rule,)


def test_a_bound_on_one_action_is_its_limit_and_one_on_readings_is_measured():
    channels = channels_of(keep=["2*A<120.2", "PV-SP<2", "10<TI-1"])
    assert 60.0999 < float(channels.action_high[0]) <= 60.1
    assert soft_limits(channels) == ["TI-1>10", "PV-SP<2"]
    assert excesses(channels, np.float32([[55, 50, 12]])).tolist() == [[-2, 3]]


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        ("PV-Sq<2", "Nothing matches 'Sq'"),
        ("A*B<2", "Nothing matches"),
        ("PV<1e999", "plain numbers"),
        ("PV-PV<2", "names no channel"),
        (["A+B<50", "A+B>60"], "no room"),
        (["A+B<50", "A>70"], "no room"),
    ],
)
def test_a_condition_that_cannot_hold_is_refused(keep, message):
    with pytest.raises(LeaseError, match=message):
        channels_of(keep=keep)


RULED = channels_of(keep=["A+B<100", "A-B<5", "FV-2-A<20"], max_change="*=10", memory=1)


@given(st.integers(0, 1000))
def test_rules_and_rate_limits_on_actions_hold_together_and_exactly(seed):
    rng = np.random.default_rng(seed)
    memory = Memory(RULED)
    observations = memory.begin(np.zeros((20, 3), "f"))
    last = None
    for _ in range(8):
        wanted = rng.uniform(0, 100, (20, 3)).astype("f")
        actions = allowed_actions(memory, observations, wanted)
        a, b, c = actions.T.astype(float)
        assert max((a + b - 100).max(), (a - b - 5).max(), (c - a - 20).max()) <= 1e-5
        assert last is None or abs(actions - last).max() <= 10
        same = allowed_actions(memory, torch.tensor(observations), torch.tensor(wanted))
        np.testing.assert_allclose(same, actions, atol=1e-3)
        last = actions
        observations = memory.advance(observations, actions, observations[:, :3])


def test_an_action_within_its_rules_is_left_alone_and_a_reading_can_bound_it():
    memory = Memory(channels_of(keep="A-PV<5"))
    found = allowed_actions(
        memory, np.float32([[40, 0, 0]] * 2), np.float32([[30, 1, 2], [90, 1, 2]])
    )
    np.testing.assert_allclose(found, [[30, 1, 2], [45, 1, 2]], atol=1e-3)
