"""Ratings, success flags, rankings and clips of unequal length, from their files to a reward."""

from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from numpy.random import default_rng

from lease_envs import (
    LeaseError,
    LeaseWarning,
    Preferences,
    build,
    cli,
    fit_reward,
    load_build,
    load_dataset,
    load_preferences,
    update_build,
)
from lease_envs.base.arrays import sigmoid
from lease_envs.feedback.pools import Pool
from lease_envs.feedback.preferences import RANKING, SUCCESS
from lease_envs.rewards import likelihoods, posterior
from lease_envs.rewards.active_queries import ActiveSampler
from lease_envs.rewards.reward import Reward
from tests import toy

DATA = load_dataset(toy.logs())
MEANS = DATA.rewards.reshape(40, 40).mean(axis=1)
RANKS = MEANS.argsort().argsort()
SMALL = {"reward_width": 16, "reward_learning_rate": 3e-3, "reward_steps": 60}
each_model = pytest.mark.parametrize("model", ["bayesian", "paper"])


def write(header, rows, name="labels.csv"):
    Path(name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return name


def load(text, data=DATA):
    Path("labels.csv").write_text(text)
    return load_preferences("labels.csv", data)


def test_rs_na_is_no_rating():
    rated = '"episode","rating"\n0,1\n2,5\n3,2\n'
    assert load(rated.replace("\n2,", "\n1,NA\n2,")) == load(rated)


def word(first, second):
    return "first" if first > second else "second"


FILES = {
    "ratings": ("episode,rating", [(e, RANKS[e] // 8 + 1) for e in range(30)]),
    "success": ("episode,success", [(e, RANKS[e] >= 20) for e in range(40)]),
    "rankings": ("ranking,episode,rank", [(e // 5, e, 40 - RANKS[e]) for e in range(38)]),
    "unequal": (
        f"{toy.HEADER},second_length",
        [
            (e, 0, e + 1, 0, 40, word(MEANS[e], DATA.rewards[40 * e + 40 :][: e + 1].mean()), e + 1)
            for e in range(39)
        ],
    ),
}


def test_each_kind_is_told_by_its_header():
    rated = load("Episode;Rating;Start;Length\n2;4,5;3;10\n1;skip;;\n3;;;\n5;2;;")
    assert (rated.first[:, 0].tolist(), rated.lengths.tolist()) == ([83, 200], [10, 40])
    assert (rated.grades.tolist(), rated.place(1)) == ([4.5, 2], ("labels.csv", 5))
    flags = load("episode,success\n0,TRUE\n1,no\n2,1.0")
    assert (flags.grades.tolist(), flags.scales.tolist()) == ([1, 0, 1], [SUCCESS] * 3)
    ranked = load("ranking,episode,rank\nb,0,2\na,1,1\nB,2,1\na,3,2")
    first, second, labels = ranked.comparisons()
    assert {
        *zip(np.where(labels, second, first), np.where(labels, first, second), strict=True)
    } == {(2, 0), (1, 3)}
    whole = load("first_episode,second_episode,preferred\n1,2,second")
    assert whole == load(f"{toy.HEADER}\n1,0,2,0,40,second")
    unequal = load(f"{toy.HEADER},second_length\n1,0,2,5,2,first,3")
    assert (unequal.first.tolist(), unequal.second.tolist()) == ([[40, 41, 41]], [[85, 86, 87]])


@pytest.mark.parametrize("delimiter", [",", " "])
def test_files_that_numpy_saved_are_read(delimiter):
    np.savetxt(
        "saved.csv", [[3, 1], [5, 4.5]], delimiter=delimiter, header=f"episode{delimiter}rating"
    )
    assert load_preferences("saved.csv", DATA) == load("episode,rating\n3,1\n5,4.5")
    header = toy.HEADER.replace(",", delimiter)
    np.savetxt("saved.csv", [[1, 0, 2, 3, 5, "tie"]], "%s", delimiter, header=header)
    assert load_preferences("saved.csv", DATA) == load(f"{toy.HEADER}\n1,0,2,3,5,tie")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("episode,rating\n1,good", "line 2: rating is 'good'"),
        ("episode,rating\n1,4,5", "line 2: .*not 4,5"),
        ("episode;rating\n1;1.000", "thousands or a decimal"),
        ('episode,rating,note\n1,4,"a\n2,3,b"', "never closed"),
        ("episode,success\n1,2", "line 2: success is '2'"),
        ("episode,rating,start\n1,2,3", "lacks length"),
        ("episode,rating,start,length\n1,2,3,", "length is ''"),
        ("episode,rating,from_step,to_step\n1,2,3,9", "from_step seems to mark a part"),
        ("episode,rating,success\n1,2,1", "both rating and success"),
        ("episode,stars\n1,2", "episode,rating or episode,success"),
        ("episode,rank\n1,1\n2,2\n1,1", "line 4: this clip is in its ranking twice"),
        ("episode,rank\n" + "".join(f"{e},{e}\n" for e in range(31)), "limit of 30 clips"),
        ("ranking,episode,rank\n1,1,1\n,2,2", "line 3: ranking is empty"),
        ("ranking,episode,rank\n1,1,1\n2,2,2", "line 2: the ranking '1' has one clip"),
    ],
    ids=lambda value: value[:24],
)
def test_an_unclear_file_is_refused(text, message):
    with pytest.raises(LeaseError, match=message):
        load(text)


def test_equal_grades_teach_nothing_and_are_refused():
    with pytest.raises(LeaseError, match="puts one clip above another"):
        fit_reward(DATA, load("episode,success\n1,yes\n2,yes"))


def test_files_join_without_mixing_rankings_and_unlike_scales_warn():
    a, b = (write("episode,rank", [(e, 1), (e + 1, 2)], f"{e}.csv") for e in (0, 2))
    pairs = write(toy.HEADER, [(0, 0, 1, 0, 5, "tie")], "pairs.csv")
    joined = load_preferences([a, pairs, b, a], DATA)
    assert joined.scales.tolist() == [RANKING, RANKING, 0, RANKING + 1, RANKING + 1]
    assert [joined.place(i) for i in (2, 4)] == [("pairs.csv", 2), ("2.csv", 3)]
    assert joined[2:3] == load_preferences(pairs, DATA) and joined[3:] == load_preferences(b, DATA)
    five, ten = (write("episode,rating", [(0, 1), (1, top)], f"{top}.csv") for top in (5, 10))
    with pytest.warns(LeaseWarning, match="1 to 5 in 5.csv, 1 to 10 in 10.csv"):
        load_preferences([five, ten], DATA)


def test_merging_keeps_each_label_once_and_the_newer_answer():
    old = load(f"{toy.HEADER}\n0,0,1,0,5,first\n2,0,3,0,5,tie")
    new = load(f"{toy.HEADER}\n0,0,1,0,6,tie\n1,0,0,0,5,first")
    assert old.merged(new) == load(f"{toy.HEADER}\n1,0,0,0,5,first\n2,0,3,0,5,tie\n0,0,1,0,6,tie")
    rated = load("episode,rating\n1,2\n2,3").merged(load("episode,rating\n1,5"))
    assert rated == load("episode,rating\n1,5\n2,3")
    ranked = load("ranking,episode,rank\na,1,1\na,2,2\nb,1,1\nb,3,2")
    everything = old.merged(rated).merged(ranked).merged(load("episode,success\n1,no"))
    assert len(everything) == 9
    for part in (old, rated, ranked, everything, old[:0]):
        assert everything.merged(part) == everything


def chance(likelihood, scores, doubled=0.0):
    own = np.zeros((1, likelihood.size))
    return np.exp(likelihood.fit(np.array([scores], float), own, np.array([[doubled]])).value[0])


def test_the_likelihoods_match_hand_computed_values():
    def ranking(*grades):
        return likelihoods.Rankings(np.arange(len(grades))[None], np.array([grades]))

    assert chance(ranking(3, 2, 1), np.log([5, 3, 2])) == pytest.approx(5 / 10 * 3 / 5)
    assert chance(ranking(1, 2), [0, 1], 0.2) == pytest.approx(0.1 + 0.8 * sigmoid(np.ones(1))[0])
    assert chance(ranking(1, 1), np.log([1, 3])) == pytest.approx((1 / 4 * 3 / 4) ** 0.5)
    orders = [chance(ranking(*order), [0.3, -1, 2], 0.2) for order in permutations(range(3))]
    assert sum(orders) == pytest.approx(1)
    # The cutoffs lie at 1 and 3, so the levels' logits are 0, score - 1 and 2 x score - 4.
    scores = np.array([0, 2, 4]) / np.exp(likelihoods.LOG_PRECISION[0])
    odds = np.exp([[0, -1, -4], [0, 1, 0], [0, 3, 4]])
    ratings = likelihoods.Ratings(np.arange(3), np.array([1, 2, 50]))
    assert chance(ratings, scores) == pytest.approx(np.prod(np.diag(odds) / odds.sum(axis=1)))
    flags = likelihoods.Ratings(np.arange(2), np.array([0, 1]))
    assert chance(flags, scores[:2], 0.2) == pytest.approx((0.1 + 0.8 / (1 + np.exp(-1))) ** 2)


def test_the_gradient_with_every_kind_matches_finite_differences():
    rng = default_rng(0)
    groups = posterior.Groups(np.array([1, 2, 3]), np.array([0, 0, 1]), np.zeros(3))
    terms = [
        likelihoods.Ratings(np.arange(8), np.array([1, 1, 2, 5, 5, 3, 3, 3])),
        likelihoods.Rankings(np.arange(8).reshape(2, 4), np.array([[1, 2, 2, 3], [4, 1, 0, 0]])),
        likelihoods.Ratings(np.arange(8), np.arange(8) % 2),
    ]
    graded = [(term, 0.02 * rng.normal(size=(8, 6))) for term in terms]
    pairs = 0.05 * rng.normal(size=(3, 6)), np.array([0, 1, 1.0]), np.ones(3)
    density = posterior.Density(*pairs, groups, graded)
    x, nudges = rng.normal(size=(1, density.size)), 1e-6 * np.eye(density.size)
    numeric = (density.value(x + nudges) - density.value(x - nudges)) / 2e-6
    np.testing.assert_allclose(density.gradient(x)[0], numeric, atol=1e-5)


@each_model
@pytest.mark.parametrize("kind", FILES)
def test_both_models_learn_from_each_kind(kind, model):
    reward = fit_reward(DATA, load_preferences(write(*FILES[kind]), DATA), model=model, **SMALL)
    assert np.corrcoef(reward(DATA.observations, DATA.actions), DATA.rewards)[0, 1] > 0.8


def test_a_constant_added_to_the_reward_changes_no_comparison_of_unequal_clips():
    class Height:
        def __init__(self, bonus):
            self.members = lambda inputs: inputs[None, :, 1] - 1000 + bonus

    pair = load(f"{toy.HEADER},second_length\n1,0,2,0,2,first,30").segments(DATA)
    expected = sigmoid(2 * (DATA.rewards[80:110].mean(keepdims=True) - DATA.rewards[40:42].mean()))
    for bonus in (0, 7):
        assert Reward(Height(bonus)).probabilities(pair) == pytest.approx(expected, abs=1e-4)


@each_model
def test_a_liking_for_long_clips_does_not_leak_into_the_reward(model):
    """Clips are longer where observation 0 is higher, and the rater likes length and height."""
    rng, along = default_rng(0), DATA.observations[:, 0] - 1000
    starts = 40 * rng.integers(40, size=120) + rng.integers(15, 21, 120)
    lengths = np.clip(8 * np.exp(0.25 * along[starts] + rng.normal(0, 0.15, 120)), 2, 20).astype(
        int
    )
    heights = np.array(
        [DATA.rewards[s : s + n].mean() for s, n in zip(starts, lengths, strict=True)]
    )
    liking = heights + 6 * np.log(lengths)
    rated = Preferences.from_grades(starts, lengths, liking.argsort().argsort() // 24)
    learned = fit_reward(DATA, rated, model=model, **SMALL)(DATA.observations, DATA.actions)
    inputs = np.column_stack([along, DATA.rewards, np.ones(len(DATA))])
    by_along, by_height, _ = np.linalg.lstsq(inputs, learned)[0]
    assert abs(by_along) < 0.35 * by_height  # The rater's liking rises 1.5 times as fast along.


def test_active_queries_learn_from_ratings():
    rng = default_rng(1)
    sampler = ActiveSampler(DATA, Pool.of_clips(DATA, 10, rng), rng)
    learned = sampler.learn(load_preferences(write(*FILES["ratings"]), DATA), rng)
    pairs = [sampler.propose(None, set(), rng) for _ in range(40)]
    truth = [DATA.rewards[b : b + 10].sum() > DATA.rewards[a : a + 10].sum() for a, b in pairs]
    guesses = [sampler.probability(learned, pair) > 0.5 for pair in pairs]
    assert np.mean(np.equal(truth, guesses)) > 0.85


@each_model
@pytest.mark.slow
def test_a_build_refines_validates_and_stores_several_files(model, capsys):
    best = int(MEANS[:30].argmax())
    ratings = [(e, 1 if e == best else stars) for e, stars in FILES["ratings"][1]]
    files = [
        write(*FILES["rankings"], "ranks.csv"),
        write("episode,rating", [(39, "skip"), *ratings], "stars.csv"),
        write(*FILES["unequal"], "pairs.csv"),
    ]
    settings = (
        toy.TINY
        | SMALL
        | {"model": model, "folds": 3, "min_confidence": 0.6, "max_uncertainty": 0.3}
    )
    built = build("mixed", DATA, files, test_labels=4, **settings)
    results = built.manifest["results"]
    assert built.preferences == load_preferences(files, DATA)[:-4]
    assert (results["refinement"]["pairs_kept"] > 20) == (model == "paper")
    assert np.corrcoef(built.reward(DATA.observations, DATA.actions), DATA.rewards)[0, 1] > 0.8
    assert results["cross_validation"]["pretrained"]["better_than_chance"]
    suspect = results["suspected_grades"][0]
    assert [suspect[key] for key in ("file", "line", "too")] == ["stars.csv", best + 3, "low"]
    cli.main(["show", "mixed"])
    shown = capsys.readouterr().out
    assert f"stars.csv line {best + 3}" in shown and "35 pairs" in shown and "30 ratings" in shown


def test_low_marks_out_of_ten_are_never_ranked_against_the_earlier_ones_as_stars():
    earlier = load("episode,rating\n0,9\n1,6\n2,7")
    later = load("episode,rating\n3,5\n4,2")
    for both in (earlier.merged(later), later.merged(earlier)):
        assert sorted(both.grades) == [2, 5, 6, 7, 9]
        first, second, labels = both.comparisons()
        better, worse = np.where(labels == 1, (second, first), (first, second))
        found = {*zip(both.grades[better], both.grades[worse], strict=True)}
        assert found == {(9, 7), (9, 6), (7, 6), (5, 2)}
        assert sorted(len(each.members) for each in likelihoods.likelihoods(both)) == [2, 3]

    everything = load("episode,rating\n0,9\n1,6\n2,7\n3,5\n4,2")
    assert earlier.merged(later).merged(everything) == everything
    assert earlier.merged(later)[3:] == later
    assert earlier.merged(later).merged(load("episode,rating\n5,4")).scales[3:].tolist() == [-1] * 3


@pytest.mark.slow
def test_an_update_keeps_and_stores_ratings_of_another_scale_apart(capsys):
    marks = [(episode, 2 * stars) for episode, stars in FILES["ratings"][1]]
    build("marks", DATA, write("episode,rating", marks), **toy.TINY | SMALL)
    with pytest.warns(LeaseWarning, match="1 to 10 in the build, 1 to 5 in the new labels"):
        update_build("marks", write("episode,rating", [(35, 5), (36, 2)], "later.csv"))
    stored = load_build("marks").preferences
    assert stored.grades.tolist() == [*(mark for _, mark in marks), 5, 2]
    assert [len(members) for members in stored.by_scale().values()] == [2, len(marks)]
    cli.main(["show", "marks"])
    assert f"{len(marks) + 2} ratings" in capsys.readouterr().out
