import numpy as np
import pytest
import torch
from numpy.random import default_rng

from lease_envs import LeaseError, LeaseWarning, Refiner, build
from lease_envs.algorithm import generate_pairs
from lease_envs.builds.build import load_build
from lease_envs.rewards import refinement
from lease_envs.rewards.refinement import pseudo_label, select, unlabelled, update_reward
from lease_envs.tasks.table import Selection
from tests import toy


def test_pseudo_labels_and_selection_match_hand_computed_values():
    pseudo = pseudo_label(
        np.array([[0.9, 0.0, 0.6, 0.99], [0.9, 0.1, 0.6, 0.99], [0.9, 0.2, 0.6, 0.01]])
    )
    assert pseudo.labels.tolist() == [1, 0, 1, 1]
    np.testing.assert_allclose(pseudo.confidence, [0.9, 0.9, 0.6, 1.99 / 3])
    np.testing.assert_allclose(pseudo.uncertainty, [0, 0.1, 0, 0.98 / 3**0.5], atol=1e-12)
    limits = Selection(10, 0.85, 0.09)
    assert select(pseudo, limits, "lease").tolist() == [1, 0, 0, 0]
    assert select(pseudo, limits, "surf").tolist() == [1, 1, 0, 0]
    assert select(pseudo, limits, "fresh").tolist() == [1, 1, 1, 1]


def constant(*action):
    return lambda observations: np.tile(action, (len(observations), 1))


def test_rollouts_follow_the_policy_and_drop_pairs_that_end(builds):
    stored = load_build("toy")

    def roll(act, horizon):
        return generate_pairs(
            stored.world,
            stored.data,
            act,
            starts=np.arange(0, 1400, 7),
            horizon=horizon,
            rng=default_rng(0),
        )

    pairs = roll(constant(1.5, 3.5), 5)
    assert len(pairs) > 90
    np.testing.assert_allclose(
        np.diff(pairs.first, axis=1).mean((0, 1)), [-0.1, 0.1, 0, 0], atol=0.01
    )
    assert len(roll(constant(5, 2.5), 60)) == 0
    assert len(roll(constant(np.nan, 2.5), 5)) == 0
    with pytest.raises(LeaseError, match="one action for each"):
        roll(lambda observations: np.zeros(2), 5)


def test_a_build_of_the_papers_reward_selects_pairs_and_its_reward_changes(builds, monkeypatch):
    stored = load_build("toy-paper")
    record, data = stored.manifest["results"]["refinement"], stored.data
    stored_labels, limits = stored.arrays("verdicts"), stored.settings.selection
    confident = stored_labels["confidence"] > limits.min_confidence
    certain = stored_labels["uncertainty"] < limits.max_uncertainty
    assert record["pairs_kept"] == (confident & certain).sum() > 20
    assert record["failed_confidence"] == (~confident).sum() > 0
    assert record["pairs_made"] - record["pairs_dropped"] == len(confident)
    before, after = (r(data.observations, data.actions) for r in (stored.pretrained, stored.reward))
    assert abs(before - after).max() > 1e-4
    assert min(stored.manifest["results"]["held_out"]["accuracy"].values()) > 0.9

    # The refit must follow its pseudo-labels. These pairs differ only in an action that the
    # labels say nothing of, and are pseudo-labelled first one way and then the other.
    clips = data.inputs(np.arange(0, len(data) - 10, 8)[:, None] + np.arange(10))
    low, high = clips.copy(), clips.copy()
    low[..., 2], high[..., 2] = 1, 4
    generated, labelled = unlabelled(low, high), stored.preferences.segments(data)
    found = []
    for sure in (0.0, 1.0):
        told = pseudo_label(np.full((2, len(clips)), sure))
        monkeypatch.setattr(refinement, "pseudo_label", lambda _, told=told: told)
        update = update_reward(
            stored.pretrained,
            data=data,
            labelled=labelled,
            generated=generated,
            settings=stored.settings,
        )
        found.append(update.reward.probabilities(generated).mean())
    assert found[1] - found[0] > 0.3


def test_the_ablations_keep_more_and_more_pairs(builds):
    kept = {}
    for method in ("fewer", "lease", "surf", "fresh"):
        settings = toy.TINY | {"model": "paper", "max_uncertainty": 0.005, "refinement": method}
        results = build(method, toy.logs(), **settings).manifest["results"]
        kept[method] = results["refinement"]["pairs_kept"]
    assert 0 == kept["fewer"] < kept["lease"] < kept["surf"] < kept["fresh"] == 200


def test_if_nothing_is_selected_the_reward_stays_with_a_warning(builds):
    with pytest.warns(LeaseWarning, match="pretrained reward stays"):
        stored = build("strict", toy.logs(), **toy.PAPER | {"min_confidence": 1})
    inputs = stored.data.inputs(slice(None))
    np.testing.assert_array_equal(stored.reward.of(inputs), stored.pretrained.of(inputs))


def test_a_refiner_updates_once_and_leaves_torchs_stream_alone(builds):
    refiner, state = Refiner("toy-paper", total_steps=80), torch.get_rng_state()
    before = refiner.rewards()
    with pytest.raises(LeaseError, match="before step 20"):
        refiner.save("early")
    results = [refiner.step(t, lambda o: 5 * torch.rand(len(o), 2).numpy()) for t in range(1, 81)]
    assert [t for t, result in enumerate(results, 1) if result is not None] == [20]
    assert torch.equal(state, torch.get_rng_state())
    assert not np.array_equal(before, results[19])
    refiner.save("refined")
    saved = load_build("refined")
    np.testing.assert_array_equal(
        saved.reward(saved.data.observations, saved.data.actions), results[19]
    )
    with pytest.raises(LeaseError, match="is taken"):
        refiner.save("refined")


def test_programs_that_refine_the_bayesian_reward_run_and_are_told_that_it_stays(builds):
    with pytest.warns(LeaseWarning, match="--model paper"):
        asked = build("asked", toy.logs(), **toy.QUICK | {"refinement": "lease"})
    assert asked.manifest["results"]["refinement"]["pairs_made"] == 0
    with pytest.warns(LeaseWarning, match="--model paper"):
        refiner = Refiner("toy", total_steps=80)
    results = [refiner.step(t, lambda _: pytest.fail("rolled out")) for t in range(1, 81)]
    assert [t for t, result in enumerate(results, 1) if result is not None] == [20]
    refiner.save("same")
    data = load_build("toy").data
    for rewards in (results[19], load_build("same").reward(data.observations, data.actions)):
        np.testing.assert_allclose(
            rewards, load_build("toy").reward.of(data.inputs(slice(None))), 1e-5
        )


def test_each_agent_gets_its_column_of_table_two(builds):
    assert Refiner("hop", 10, agent="iql").settings.selection == Selection(10, 0.85, 0.08)
    assert Refiner("hop", 10, agent="cql").settings.selection == Selection(100, 0.85, 0.05)
    assert Refiner("hop", 10, agent="cql", horizon=7).settings.selection == Selection(7, 0.85, 0.05)


def test_an_override_holds_even_where_it_equals_the_tasks_value():
    recipe = toy.TINY | {"task": "hopper-medium-expert", "bundled_steps": 500, "dynamics_steps": 5}
    built = build("ten", horizon=10, refinement="fewer", **recipe)
    assert built.manifest["overrides"] == ["horizon"]
    assert Refiner("ten", 10, agent="cql").settings.selection == Selection(10, 0.85, 0.05)
    with pytest.raises(LeaseError, match=r"other inputs \(--horizon\)"):
        build("ten", refinement="fewer", **recipe)
