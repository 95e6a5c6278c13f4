import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng

from lease_envs import LeaseError, fit_reward, load_dataset
from lease_envs.feedback.teacher import random_starts, scripted_preferences
from lease_envs.rewards.active_queries import active_preferences, information_gain
from tests import toy

ARRAYS = toy.logs()
DATA = load_dataset(ARRAYS)


def truth(pairs):
    return DATA.rewards[pairs.second].sum(axis=1) > DATA.rewards[pairs.first].sum(axis=1)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 5))
def test_starts_cover_exactly_the_segments_within_episodes(lengths, length):
    left = np.concatenate([np.arange(n, 0, -1) for n in lengths])
    data = load_dataset({"observations": left, "actions": left * 1.0, "timeouts": left == 1})
    expected = np.flatnonzero(left >= length)
    if len(expected) < 2:
        with pytest.raises(LeaseError, match=f"too short for two segments of {length}"):
            random_starts(data, 10, length, default_rng(0))
    else:
        assert set(random_starts(data, 2000, length, default_rng(0))) == set(expected)


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize(("rate", "wrong"), [(0, 0), (0.15, 30), (1, 200)])
def test_the_teacher_errs_as_often_whatever_the_reward_scale(scale, rate, wrong):
    data = load_dataset(ARRAYS | {"rewards": ARRAYS["rewards"] * scale})
    pairs = scripted_preferences(data, 200, 10, default_rng(1), mistake_rate=rate)
    assert (pairs.labels != truth(pairs)).sum() == wrong


@pytest.mark.parametrize(
    "teacher", [lambda o, a: -o[:, 1], lambda o, a: -o[:, 1].mean(dtype=float)]
)
def test_a_function_teaches_without_rewards(teacher):
    data = load_dataset(toy.without(ARRAYS, "rewards"))
    pairs = scripted_preferences(data, 50, 10, default_rng(0), teacher)
    np.testing.assert_array_equal(pairs.labels, ~truth(pairs))
    with pytest.raises(LeaseError, match="no rewards"):
        scripted_preferences(data, 50, 10, default_rng(0))


@pytest.mark.parametrize("teacher", [lambda o, a: o, lambda o, a: np.nan, lambda o, a: None])
def test_a_teacher_that_returns_no_rewards_is_refused(teacher):
    with pytest.raises(LeaseError, match="must return finite numbers"):
        scripted_preferences(DATA, 5, 10, default_rng(0), teacher)


def test_a_teacher_that_raises_is_reported_with_its_error():
    with pytest.raises(LeaseError, match="teacher failed: IndexError"):
        scripted_preferences(DATA, 5, 10, default_rng(0), lambda o, a: o[:, 9])


def test_information_is_in_disagreement_and_not_in_coin_flips():
    gain = information_gain(np.array([[0.0, 0.5, 1.0], [1.0, 0.5, 1.0]]))
    np.testing.assert_allclose(gain, [np.log(2), 0, 0], atol=1e-4)


@pytest.mark.slow
def test_active_queries_close_in_on_the_border_and_never_repeat():
    active = active_preferences(DATA, 16, 10, default_rng(0))
    random = scripted_preferences(DATA, 200, 10, default_rng(0))

    def gap(pairs):
        return np.median(abs((DATA.rewards[pairs.first] - DATA.rewards[pairs.second]).sum(axis=1)))

    np.testing.assert_array_equal(active.labels, truth(active))
    assert (
        len({frozenset(p) for p in zip(active.first[:, 0], active.second[:, 0], strict=True)}) == 16
    )
    assert gap(active[8:]) < 0.6 * gap(random)
    learned = fit_reward(DATA, active)(DATA.observations, DATA.actions)
    assert np.corrcoef(learned, DATA.rewards)[0, 1] > 0.98
