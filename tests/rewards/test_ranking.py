"""An episode's traits, and what is made of ratings."""

from pathlib import Path

import numpy as np
import pytest

from lease_envs import LeaseError, LeaseWarning, Preferences, load_dataset, load_preferences, rank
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
        ([1, 2, 2], [0, 0, 0]),
        ([6, 7, 10], [1, 1, 1]),
        ([-2, -1, -1], [0, 0, 0]),
    ],
)
def test_a_rating_is_good_from_the_middle_of_its_scale(grades, good):
    labels = Preferences.from_grades(np.arange(3), 5, np.array(grades))
    assert ranking._good_ratings(labels, None)[1].tolist() == good


def test_poor_stars_keep_nothing_rated_unless_the_scale_says_that_they_are_good():
    stars = hands.ratings(DATA, 40, np.array([1 if hands.fault(n) else 2 for n in range(40)]))
    found = rank(DATA, stars)
    assert not found.keep[:40].any() and "a scale of 1 to 5" in found.scale_note
    assert rank(DATA, stars, scale=(1, 2)).keep[:40].tolist() == (stars.grades == 2).tolist()
    with pytest.raises(LeaseError, match="rating of 2 lies outside --scale"):
        rank(DATA, stars, scale=(0, 1))


def test_a_rating_stays_with_its_episode_when_a_gap_cuts_it_or_one_is_left_out():
    logs = hands.table([*range(12)]).assign(time=lambda table: table.groupby("take").cumcount())
    logs = logs[(logs["take"] != 3) | ~logs["time"].between(10, 19)]
    Path("stars.csv").write_text("episode,rating\n2,5\n3,1\n4,5\n5,2\n6,4\n")
    columns = {"observations": ["x", "y"], "actions": "to_*", "episode": "take", "time": "time"}
    with pytest.warns(LeaseWarning):
        found = rank(logs, "stars.csv", **columns)
    assert found.data.episode_names[~found.keep].tolist() == [3, 3, 5]
    with pytest.raises(LeaseError, match="there is no episode 3"):
        rank(logs[logs["take"] != 3], "stars.csv", **columns)


def test_files_on_different_scales_are_each_read_on_their_own():
    Path("stars.csv").write_text("episode,rating\n0,5\n1,2\n")
    Path("percent.csv").write_text("episode,rating\n2,25\n3,100\n")
    with pytest.warns(LeaseWarning, match="0 to 100 in percent.csv"):
        both = load_preferences(["stars.csv", "percent.csv"], DATA)
    stars, percent = (load_preferences(name, DATA) for name in ("stars.csv", "percent.csv"))
    assert ranking._good_ratings(both, None)[1].tolist() == [1, 0, 0, 1]
    assert ranking._good_ratings(both, (0, 100))[1].tolist() == [0, 0, 0, 1]
    assert stars.merged(percent) == both
