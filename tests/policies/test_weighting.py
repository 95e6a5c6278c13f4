import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lease_envs import build, effective_episodes, episode_weights, load_dataset, load_training_set
from tests import toy


def episodes(*rows):
    """Each row is an episode's length, its reward a step, and whether it terminated."""
    lengths, rewards, ended = map(np.array, zip(*rows, strict=True))
    last = np.isin(np.arange(lengths.sum()), lengths.cumsum() - 1)
    flags = {"terminals": last & ended.repeat(lengths), "timeouts": last & ~ended.repeat(lengths)}
    values = np.arange(len(last), dtype=float)
    return rewards.repeat(lengths), load_dataset(
        {"observations": values, "actions": values, **flags}
    )


def test_without_terminations_weights_follow_the_reward_and_ignore_its_offset():
    rewards, data = episodes((2, 3.0, False), (6, 1.0, False), (3, 2.0, False))
    # Less the mean of 18/11, the returns are 30/11, -42/11 and 12/11.
    for offset in (0, 100):
        found = episode_weights(rewards + offset, data)
        np.testing.assert_allclose(np.log(found), [0, -10, -2.5], atol=1e-9)
    assert episode_weights(-rewards, data).argmax() == 1
    assert episode_weights(np.full(11, 0.3), data).tolist() == [1, 1, 1]


def test_the_transform_decides_whether_ending_is_good():
    rewards, data = episodes((10, 0.9, False), (10, 1.0, False), (4, 1.5, True))
    # The returns are 9, 10 and 6; less 2 a step, they are -11, -10 and -2.
    np.testing.assert_allclose(np.log(episode_weights(rewards, data)), [-2.5, 0, -10])
    np.testing.assert_allclose(np.log(episode_weights(rewards - 2, data)), [-10, -80 / 9, 0])
    raw = episode_weights(rewards - 2, data, transform="raw")  # Made positive: 5, 20 / 3 and 6.
    np.testing.assert_allclose(np.log(raw), [-10, 0, -5])  # The fall is held at 35 / 6.


@given(st.lists(st.tuples(st.integers(2, 9), st.floats(0.5, 1.5), st.booleans()), min_size=1))
def test_falls_never_gain_a_share_and_a_floor_of_episodes_remains(rows):
    rewards, data = episodes(*rows)
    weights, lengths = episode_weights(rewards, data), data.episode_lengths
    fell = np.array([row[2] for row in rows])
    assert np.average(fell, weights=weights * lengths) <= np.average(fell, weights=lengths) + 1e-9
    assert effective_episodes(weights, lengths) >= min(20, effective_episodes(1, lengths) / 3)


def test_one_outstanding_episode_does_not_take_all_the_weight():
    rewards, data = episodes((5, 2.0, False), *[(5, 1.0, False)] * 99)
    assert 20 <= effective_episodes(episode_weights(rewards, data), data.episode_lengths) < 26
    assert effective_episodes(np.array([2, 1, 0]), np.array([1, 2, 5])) == 2


@pytest.mark.parametrize(("transform", "sign"), [("positive", 1), ("negative", -1)])
def test_controls_have_the_builds_sign(transform, sign):
    build("signed", toy.logs(8), reward_transform=transform, **toy.TINY | {"refinement": "fewer"})
    found = load_training_set("LEASE-signed")
    assert {*found.rewards("constant")} == {*np.sign(found.rewards("random"))} == {sign}


def test_a_mean_reward_that_only_mirrors_length_weighs_nothing_where_ends_are_unknown():
    lengths = np.arange(10, 200, 3)
    steps = np.arange(lengths.sum(), dtype=float)
    ends = np.isin(steps, lengths.cumsum() - 1)
    data = load_dataset({"observations": steps, "actions": 0 * steps, "terminals": ends})
    noise = np.random.default_rng(0).normal(0, 1e-4, len(steps))
    weights = episode_weights(np.repeat(1 / lengths, lengths) + noise, data, transform="centred")
    assert weights.min() > 0.95 * weights.max()
