"""An episode's traits, and what is made of ratings."""

import numpy as np
import pytest

from lease_envs import LeaseWarning, Preferences, load_dataset, rank
from lease_envs.rewards.ranking import episodes as ranking
from lease_envs.rewards.ranking import traits
from tests import hands

DATA = load_dataset(hands.arrays(60))


@pytest.fixture(scope="module")
def ranked():
    return rank(DATA, hands.ratings(DATA, 40))


def test_every_kind_of_fault_is_dropped_and_named(ranked):
    assert ranked.keep.tolist() == [not hands.fault(episode) for episode in range(60)]
    words = {
        "stall": "stalls|stands still",
        "shake": "shake|jump",
        "wander": "wanders|way round",
        "slow": "slowly|long",
        "short": "short|ends unlike",
    }
    for episode in range(40, 60, 4):
        assert any(w in ranked.reasons[episode] for w in words[hands.fault(episode)].split("|"))
    assert ranked.reasons[0].endswith("You rated it poorly.") and not ranked.doubt
    assert (ranked.scores.mean(), ranked.scores.std()) == pytest.approx((0, 1), abs=1e-3)


def test_a_stall_is_laid_on_its_own_steps(ranked):
    gains = ranked.step_gains[DATA.episode_of_row == 40]
    assert (gains[hands.STALL][4:-2] == -1).all()
    assert np.median(gains[hands.STALL.stop + 2 :]) > -0.3


def test_the_ratings_decide_what_is_a_fault():
    slow = np.array([hands.fault(episode) == "slow" for episode in range(60)])
    found = rank(DATA, hands.ratings(DATA, 40, np.where(slow[:40], 5, 2)), share=0.05)
    assert found.kept == [12, 32, 52]


def test_random_ratings_drop_only_what_they_rate_poorly():
    stars = np.random.default_rng(0).integers(1, 6, 30)
    with pytest.warns(LeaseWarning, match="Do not trust"):
        found = rank(DATA, hands.ratings(DATA, 30, stars))
    assert found.keep.tolist() == [*(stars >= 3), *[1] * 30]


def test_no_trait_looks_across_the_end_of_an_episode_or_minds_units():
    arrays = hands.arrays(12)
    ends = np.flatnonzero(arrays["timeouts"])[:-1] + 1
    backwards = {key: np.concatenate(np.split(x, ends)[::-1]) for key, x in arrays.items()}
    backwards["observations"] *= [1000, 0.01]
    first, second = (traits.Traits.of(load_dataset(logs)) for logs in (arrays, backwards))
    np.testing.assert_allclose(first.excesses, second.excesses[::-1], atol=2e-3)


@pytest.mark.parametrize(
    ("good", "threshold"),
    [([0, 0, 1, 1], 1.75), ([0, 1, 0, 1], 2.25), ([0, 1, 1, 1], 0.75), ([1, 1, 1, 1], -np.inf)],
)
def test_the_threshold_parts_the_ratings_best(good, threshold):
    assert ranking._between(np.arange(4.0), np.array(good, bool)) == threshold


@pytest.mark.parametrize(
    ("grades", "good"),
    [
        ([4, 5, 4], [1, 1, 1]),
        ([2, 3, 5], [0, 1, 1]),
        ([10, 40, 90], [0, 0, 1]),
        ([0, 1, 1], [0, 1, 1]),
    ],
)
def test_a_rating_is_good_from_the_middle_of_its_scale(grades, good):
    labels = Preferences.from_grades(np.arange(3), 5, np.array(grades))
    assert ranking._good_ratings(labels)[1].tolist() == good
