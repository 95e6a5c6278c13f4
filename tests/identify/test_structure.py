"""The search for memory and relations, on logs near the limits of size."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lease_envs import load_dataset
from lease_envs.data import transitions
from lease_envs.feedback.teacher import scripted_preferences
from lease_envs.identify.memory_length import memory_length, residuals_by_length
from lease_envs.rewards.fitting import choose_features, thinned
from lease_envs.settings import Settings


def noise(rows, width, length):
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(rows, width))
    return load_dataset(
        {
            "observations": observations,
            "actions": rng.normal(size=(rows, 1)),
            "rewards": observations[:, 0],
            "timeouts": np.arange(rows) % length == length - 1,
        }
    )


def test_logs_too_wide_for_a_past_get_a_reward_without_one():
    data = noise(200, 256, 50)
    labels = scripted_preferences(data, 6, 5, np.random.default_rng(0))
    features = choose_features(data, labels, Settings().for_task(None))
    assert len(features) == 257
    assert not features.needs_past


def test_no_memory_is_tried_that_the_logs_are_too_long_for(monkeypatch):
    data = noise(3000, 1, 100)
    # With two steps of past an observation has 6 values, and a row 13.
    monkeypatch.setattr(transitions, "MAX_VALUES", 13 * 3000)
    assert [*residuals_by_length(data)] == [0, 1, 2]


@settings(max_examples=20)
@given(st.integers(0, 1000), st.sampled_from([50, 1500, 12_000]))
def test_thinned_logs_hold_the_labelled_clips_with_their_past_and_invent_no_change(seed, length):
    data = noise(12_000, 1, length)
    labels = scripted_preferences(data, 5, 20, np.random.default_rng(seed))
    part, moved = thinned(data, labels, rows=3000)
    assert 3000 <= len(part) <= 3000 + 10 * 21
    whole = data.with_past(1)
    states = part.with_past(1)
    assert moved.segments(states) == labels.segments(whole)
    with_past = states.observations[states.ages > 0]
    assert {*map(bytes, with_past)} <= {*map(bytes, whole.observations)}


@pytest.mark.parametrize(("lagging", "has_memory"), [(slice(None), True), (slice(200), False)])
def test_a_gain_from_one_stretch_of_the_logs_gives_no_memory(lagging, has_memory):
    rng = np.random.default_rng(0)
    actions, noises, weather = rng.normal(size=(3, 4000))
    # The action lags slightly throughout, or greatly in one twentieth of the logs.
    sizes = np.zeros(4000)
    sizes[lagging] = 0.4 if has_memory else 20
    readings = np.roll(noises + actions + sizes * np.roll(actions, 1), 1)
    logs = {"observations": np.c_[readings, weather], "actions": actions}
    data = load_dataset(logs, episode_length=200, exogenous="observation[1]")
    assert bool(memory_length(data)) == has_memory
