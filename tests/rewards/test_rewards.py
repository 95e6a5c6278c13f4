from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.random import default_rng

from lease_envs import (
    LeaseError,
    LeaseWarning,
    build,
    fit_reward,
    load_build,
    load_dataset,
    load_preferences,
)
from lease_envs.base.devices import to_tensors
from lease_envs.builds.summary import facts
from lease_envs.feedback.preferences import SegmentPairs
from lease_envs.feedback.teacher import scripted_preferences
from lease_envs.rewards import cross_validation, metrics, posterior
from lease_envs.rewards.networks import preference_logits, preference_loss, refit_loss
from lease_envs.rewards.reward import NetworkModel, Reward
from tests import toy
from tests.conftest import DOOR_CROWD

DATA = load_dataset(toy.logs())


def labels(count=100, seed=0, **options):
    return scripted_preferences(DATA, count, 10, default_rng(seed), **options)


def accuracy(reward, test, data=DATA):
    return metrics.accuracy(reward.probabilities(test.segments(data)), test.labels)


# Two members, whose rewards are tanh(x) and tanh(-x).
HAND_MODEL = NetworkModel(
    [np.float32([[[1]], [[-1]]])], [np.zeros((2, 1, 1), "f")], np.zeros(1, "f"), np.ones(1, "f")
)


def hand_pairs(first, second, lengths, labels):
    sides = (np.arctanh(np.float32(side))[..., None] for side in (first, second))
    return SegmentPairs(*sides, np.array(lengths), np.float32(labels))


def softplus(x):
    return np.log1p(np.exp(x))


def test_the_papers_losses_match_hand_computed_values():
    # The second pair is one step long, so its 0.9 is padding. Return differences: 0.8 and -0.5.
    labelled = hand_pairs([[0.1, 0.2], [0.5, 0.9]], [[0.6, 0.5], [0, 0]], [2, 1], [1, 0.5])
    selected = hand_pairs([[0.3]], [[0.0]], [1], [0])
    logits = preference_logits(to_tensors(HAND_MODEL), labelled)
    np.testing.assert_allclose(logits, [[0.8, -0.5], [-0.8, 0.5]], atol=1e-6)
    tie = (softplus(0.5) + softplus(-0.5)) / 2
    eq3 = (softplus(-0.8) + tie) / 2 + (softplus(0.8) + tie) / 2
    assert preference_loss(logits, labelled.labels).item() == pytest.approx(eq3)
    eq9 = eq3 + softplus(-0.3) + softplus(0.3)
    assert refit_loss(to_tensors(HAND_MODEL), labelled, selected).item() == pytest.approx(eq9)
    found = Reward(HAND_MODEL, scale=5).member_probabilities(labelled)
    np.testing.assert_allclose(found, logits.sigmoid(), atol=1e-6)


def small_density():
    rng = default_rng(0)
    groups = posterior.Groups(np.array([1, 2, 3]), np.array([0, 0, 1]), np.array([0.0, -1, 1]))
    differences, answers = 0.05 * rng.normal(size=(7, 6)), rng.choice([0, 0.5, 1], 7)
    return posterior.Density(differences, answers, rng.uniform(0.5, 2, 7), groups)


def test_the_posteriors_gradient_matches_finite_differences():
    density = small_density()
    x, nudges = default_rng(1).normal(size=(1, density.size)), 1e-6 * np.eye(density.size)
    numeric = (density.value(x + nudges) - density.value(x - nudges)) / 2e-6
    np.testing.assert_allclose(density.gradient(x)[0], numeric, atol=1e-6)


def test_the_sampler_agrees_with_importance_sampling(monkeypatch):
    monkeypatch.setattr(posterior, "ITERATIONS", 400)
    density, rng = small_density(), default_rng(2)
    prior = rng.normal(size=(200_000, density.size))
    likelihood = np.exp(density.value(prior) + 0.5 * (prior**2).sum(axis=1))
    drawn = density.parameters(prior)
    weights, mistakes = posterior.sample(density, rng)
    expected = np.average(np.tanh(drawn.weights @ density.transposed), 0, likelihood)
    np.testing.assert_allclose(np.tanh(weights @ density.transposed).mean(0), expected, atol=0.06)
    expected = np.average(drawn.doubled_mistakes[:, 0] / 2, weights=likelihood)
    assert mistakes.mean() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("model", ["bayesian", "paper"])
def test_both_models_recover_the_reward_reproducibly(model):
    reward, again = (fit_reward(DATA, labels(), model=model, reward_width=32) for _ in range(2))
    learned = reward(DATA.observations, DATA.actions)
    assert learned.shape == (len(DATA),)
    assert np.corrcoef(learned, DATA.rewards)[0, 1] > 0.85
    np.testing.assert_array_equal(learned, again(DATA.observations, DATA.actions))
    inputs = DATA.inputs(slice(50))
    members = to_tensors(reward.model).members(torch.from_numpy(inputs)).numpy()
    np.testing.assert_allclose(
        members.mean(0) * reward.scale + reward.offset, learned[:50], atol=1e-4
    )
    expected = members.std(0, ddof=1) * reward.scale
    np.testing.assert_allclose(reward.uncertainty(inputs), expected, atol=1e-4)


def test_the_default_survives_wrong_labels_and_estimates_their_rate():
    reward, test = fit_reward(DATA, labels(mistake_rate=0.15)), labels(1000, seed=1)
    assert accuracy(reward, test) > 0.95
    assert 0.08 < reward.model.mistake_rate.item() < 0.22
    assert fit_reward(DATA, labels()).model.mistake_rate.item() < 0.03


def test_the_default_learns_a_preference_for_the_middle_with_calibrated_probabilities():
    def teacher(observations, actions):
        return -abs(observations[:, 0] - 1000.5)

    reward, test = fit_reward(DATA, labels(teacher=teacher)), labels(2000, 1, teacher=teacher)
    probabilities = reward.probabilities(test.segments(DATA))
    assert accuracy(reward, test) > 0.93
    claimed = np.maximum(probabilities, 1 - probabilities).mean()
    assert claimed == pytest.approx(accuracy(reward, test), abs=0.03)


@pytest.mark.parametrize(
    ("transform", "span"), [("positive", [0.5, 1.5]), ("negative", [-1.5, -0.5])]
)
def test_the_transform_sets_scale_and_offset(transform, span):
    reward = fit_reward(DATA, labels(20), reward_transform=transform)
    found = np.quantile(reward(DATA.observations, DATA.actions), [0.01, 0.99])
    np.testing.assert_allclose(found, span, atol=1e-5)


@pytest.mark.parametrize("model", ["bayesian", "paper"])
def test_only_ties_are_refused_and_mostly_ties_stay_finite(model):
    ties = replace(labels(), labels=np.full(100, 0.5, "f"))
    with pytest.raises(LeaseError, match="All 100 labels are ties"):
        fit_reward(DATA, ties, model=model)
    ties.labels[0] = 1
    reward = fit_reward(DATA, ties, model=model, reward_width=8, reward_steps=20)
    assert np.isfinite(reward(DATA.observations, DATA.actions)).all()


def test_metrics_match_hand_computed_values():
    probabilities, answers = np.array([0.8, 0.4, 0.9]), np.array([1, 1, 0.5])
    assert metrics.accuracy(probabilities, answers) == 0.5
    expected = -(np.log(0.8) + np.log(0.4) + np.log(0.09) / 2) / 3
    assert metrics.log_loss(probabilities, answers) == pytest.approx(expected)
    assert cross_validation.wilson_interval(0.8, 100) == pytest.approx((0.7112, 0.8666), abs=1e-4)


@pytest.mark.slow
def test_a_build_finds_planted_mistakes_and_the_input_that_matters():
    pairs = labels(60)
    gaps = abs(DATA.rewards[pairs.first].sum(1) - DATA.rewards[pairs.second].sum(1))
    planted = np.argsort(gaps)[[30, 40, 50]]
    pairs.labels[planted] = 1 - pairs.labels[planted]
    results = build("slips", DATA, pairs, **toy.TINY | {"folds": 3}).manifest["results"]
    assert {row["index"] for row in results["suspected_mistakes"][:3]} == set(planted)
    assert results["main_inputs"][0]["input"] == "observation[1]"
    scores = results["cross_validation"]
    low, high = scores["pretrained"]["interval"]
    assert 0.5 < low < scores["pretrained"]["accuracy"] < high and low < 57 / 60 < high


def test_a_build_warns_of_labels_no_better_than_chance():
    with pytest.warns(LeaseWarning, match="no better than chance"):
        build("coin", DATA, mistake_rate=0.5, **toy.TINY | {"folds": 3, "refinement": "fewer"})


@pytest.mark.slow
def test_the_default_learns_from_the_real_door_crowd(shared):
    data = load_dataset(shared / "recorded/door-human.hdf5")
    crowd = load_preferences(shared / DOOR_CROWD, data)
    assert accuracy(fit_reward(data, crowd[:100]), crowd[500:1000], data) > 0.8


def test_a_lowered_reward_is_less_by_its_deviations_on_arrays_and_tensors():
    inputs, reward = np.arctanh(np.float32([[0.5], [-0.2]])), Reward(HAND_MODEL, 2, 1).lowered(3)
    expected = 1 - 3 * 2 * 2**0.5 * np.array([0.5, 0.2])
    np.testing.assert_allclose(reward.of(inputs), expected, rtol=1e-5)
    on_tensors = replace(reward, model=to_tensors(HAND_MODEL)).of(torch.from_numpy(inputs))
    np.testing.assert_allclose(on_tensors, expected, rtol=1e-5)
    with pytest.raises(LeaseError, match="0 or more"):
        reward.lowered(-1)


@pytest.mark.parametrize("model", ["bayesian", "paper"])
def test_discrete_actions_are_whole_numbers_for_teachers_and_stored_rewards(model):
    choices = default_rng(0).integers(3, size=len(DATA))
    data = toy.named(
        load_dataset(toy.logs() | {"actions": choices}), actions=("left", "stay", "right")
    )
    build("keys", data, teacher=lambda _, actions: actions == 2, model=model, **toy.TINY)
    reward = load_build("keys").reward
    rewards = reward(data.observations, choices)
    assert np.corrcoef(rewards, choices == 2)[0, 1] > 0.9
    np.testing.assert_array_equal(rewards, reward(data.observations, data.actions))
    assert reward(data.observations[0], int(choices[0])) == pytest.approx(rewards[0], abs=1e-4)
    with pytest.raises(LeaseError, match="3 is not one of the 3"):
        reward(data.observations[0], 3)
    assert dict(facts(load_build("keys")))["Main inputs"].startswith("the action")


def test_a_model_no_better_than_no_change_is_called_so(builds):
    built = load_build("toy")
    assert "no better" not in dict(facts(built))["Model error"]
    record = built.manifest["results"]["dynamics"]
    record["held_out_error"] = record["no_change_error"]
    assert "no better than guessing no change" in dict(facts(built))["Model error"]
