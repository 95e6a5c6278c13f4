from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from numpy.random import default_rng

from lease_envs import Preferences, Settings, load_dataset, load_preferences
from lease_envs.data.features import Features
from lease_envs.feedback.teacher import scripted_preferences
from lease_envs.rewards import cross_validation
from lease_envs.rewards.reward import Reward
from tests import toy

DATA = load_dataset(toy.logs())
SETTINGS = Settings().for_task(None)


def validated(data, labels):
    features = Features.plain(data.channels)
    found = cross_validation.cross_validate(data, labels, features=features, settings=SETTINGS)
    return found.score


class Memory:
    """A model that learns by heart which episodes won, and so fits any noise."""

    def __init__(self, data, train):
        self.wins = dict.fromkeys(data.observations[:, 0].tolist(), 0.0)
        episodes = dict(zip(self.wins, np.arange(len(data)) // 40, strict=False))
        wins = default_rng(0).normal(0, 0.01, 40)
        for first, second, label in zip(*train.comparisons(), strict=True):
            wins[episodes[train.first[first, 0, 0].item()]] -= 2 * label - 1
            wins[episodes[train.second[second, 0, 0].item()]] += 2 * label - 1
        self.wins = {value: wins[episode] for value, episode in episodes.items()}

    def members(self, inputs):
        return np.array([[self.wins[value] for value in inputs[:, 0].tolist()]])


def noise(form, rng):
    if form == "tripled":
        pairs = scripted_preferences(DATA, 40, 1, rng)
        return replace(pairs, labels=np.float32(rng.integers(2, size=40)))[np.arange(120) % 40]
    stars = rng.integers(5, size=20)
    if form == "ratings":
        return Preferences.from_grades(40 * np.arange(20), 1, stars)
    pairs = np.array([*combinations(range(20), 2)]).T
    labels = (np.sign(stars[pairs[1]] - stars[pairs[0]]) + 1) / 2
    return Preferences.from_starts(*(40 * pairs + rng.integers(40, size=pairs.shape)), 1, labels)


@pytest.mark.parametrize("form", ["tripled", "expanded", "ratings"])
def test_noise_does_not_pass_even_with_a_model_that_learns_by_heart(monkeypatch, form):
    data = replace(DATA, observations=np.float32(np.arange(3200).reshape(-1, 2)))
    monkeypatch.setattr(
        cross_validation, "pretrain", lambda data, train, *_: Reward(Memory(data, train))
    )
    draws = (replace(noise(form, default_rng(i)), clip_fingerprints=None) for i in range(60))
    scores = [validated(data, d) for d in draws]
    assert sum(score["better_than_chance"] for score in scores) <= 3
    assert np.mean([score["accuracy"] for score in scores]) == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("shape", [(12, 100), (1, 1500)], ids=["few episodes", "one episode"])
@pytest.mark.slow
def test_exact_labels_pass_with_few_episodes(shape):
    data = load_dataset(toy.logs(*shape))
    labels = scripted_preferences(data, 100, 10, default_rng(0))
    score = validated(data, labels)
    assert score["better_than_chance"] and score["independent"] < score["decided"] <= 100


def test_folds_keep_separate_pairs_whole_and_share_out_rare_successes():
    def dealt(labels):
        return cross_validation.assign_folds(
            labels, cross_validation.clip_units(labels, DATA), 5, default_rng(0)
        )

    starts = 40 * np.arange(40)
    first, second = dealt(Preferences.from_starts(starts[:20], starts[20:], 5, np.ones(20)))
    assert (first == second).all() and np.bincount(first).tolist() == [4] * 5
    flags = dealt(Preferences.from_grades(starts, 5, np.arange(40) < 5))[0]
    assert sorted(flags[:5]) == [0, 1, 2, 3, 4]


def test_independent_counts_match_known_variances():
    def count(pairs):
        ones = np.ones(len(pairs))
        return cross_validation.independent_count(np.transpose(pairs), ones, ones)

    assert count([(0, 1), (2, 3), (4, 5)]) == count([(0, 1), (2, 3), (4, 5)] * 3) == 3
    n = 6  # Kendall's tau has the variance 2 (2n + 5) / (9 n (n - 1)).
    assert count([*combinations(range(n), 2)]) == pytest.approx(9 * n * (n - 1) / (4 * n + 10))
    m = 3  # Twice the area under the ROC curve has the variance (m + n + 1) / (3 m n).
    across = [(i, m + j) for i in range(m) for j in range(n)]
    assert count(across) == pytest.approx(3 * m * n / (m + n + 1))


def test_answers_are_scored_with_the_rate_of_mistakes(monkeypatch):
    class Sure(Reward):
        mistake_rate = 0.15

        def probabilities(self, labelled):
            return np.ones(len(labelled))

    monkeypatch.setattr(cross_validation, "pretrain", lambda *_: Sure(None))
    starts = 40 * np.arange(40)
    labels = Preferences.from_starts(starts[:20], starts[20:], 5, np.arange(20) >= 3)
    score = validated(DATA, labels)
    assert score["log_loss"] == pytest.approx(-0.15 * np.log(0.15) - 0.85 * np.log(0.85))
    assert score["interval"] == pytest.approx(cross_validation.wilson_interval(0.85, 10))


def test_all_suspects_are_listed_by_their_line_in_the_file(tmp_path):
    rows = [f"{e},0,{e + 1},0,5,{'skip' if e % 2 else 'first'}" for e in range(30)]
    (tmp_path / "mine.csv").write_text("\n".join(["A title", toy.HEADER, "", *rows]))
    labels = load_preferences(tmp_path / "mine.csv", DATA)
    suspects = cross_validation.suspected_mistakes(np.full((2, 15), 0.9), labels, DATA)
    found = [(row["file"], row["line"], row["first_episode"]) for row in suspects]
    assert found == [("mine.csv", e + 4, e) for e in range(0, 30, 2)]


def test_pairs_across_folds_are_tested_by_fits_that_saw_neither_episode():
    data = load_dataset(toy.logs(100, 12))
    labels = scripted_preferences(data, 100, 10, default_rng(0), mistake_rate=0.15)
    score = validated(data, labels)
    assert score["better_than_chance"] and score["decided"] > 90
    units = cross_validation.clip_units(labels, data)
    held = [*cross_validation.further_folds(units, np.ones(100, bool))]
    assert min((~fold[units].any(axis=0)).sum() for fold in held) >= 60
