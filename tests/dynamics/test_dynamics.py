from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.random import default_rng

from lease_envs import LeaseWarning, load_dataset
from lease_envs.base.devices import to_tensors
from lease_envs.builds.build import load_build
from lease_envs.dynamics.ensemble import dynamics_loss, split_rows
from lease_envs.dynamics.termination_training import fit_ends
from lease_envs.dynamics.training import fit_dynamics, row_sampler
from lease_envs.settings import PRESETS, Settings
from tests import toy


def test_the_loss_is_the_gaussian_likelihood():
    mean, target = torch.tensor([[[1.0, 0.0]], [[3.0, 2.0]]]), torch.tensor([[3.0, 1.0]])
    log_variance = torch.tensor([[[4.0, 1.0]], [[1.0, 0.5]]]).log()
    first, second = (4 / 4 + np.log(4) + 1) / 4, (0 + 1 / 0.5 + np.log(0.5)) / 4
    assert dynamics_loss(mean, log_variance, target).item() == pytest.approx(first + second)
    weighted = (2 * (4 / 4 + np.log(4)) + 1 + 0.5**0.5 * (1 / 0.5 + np.log(0.5))) / 4
    assert dynamics_loss(mean, log_variance, target, True).item() == pytest.approx(weighted)


def test_a_model_no_better_than_no_change_warns():
    arrays = toy.logs(10)
    settings = Settings().updated(
        **toy.TINY
        | {"dynamics_steps": 1, "dynamics_learning_rate": 0.5, "dynamics_training": "paper"}
    )
    with pytest.warns(LeaseWarning, match="no better than guessing"):
        fit_dynamics(load_dataset(arrays), settings.dynamics, 0)


def test_the_papers_preset_has_table_ones_sizes():
    s = SimpleNamespace(**PRESETS["paper"].for_channels(load_dataset(toy.logs(2)).channels).flat())
    assert (s.dynamics_members, s.dynamics_elites, s.dynamics_depth) == (7, 5, 4)
    assert (s.dynamics_width, s.dynamics_batch_size, s.dynamics_learning_rate) == (200, 256, 1e-3)
    assert (s.reward_members, s.reward_depth, s.reward_width) == (3, 3, 256)
    assert (s.reward_batch_size, s.refit_batch_size, s.reward_learning_rate) == (64, 256, 3e-4)


@pytest.mark.parametrize(("count", "width"), [(8, 80), (9, 128), (24, 128), (25, 200)])
def test_the_default_model_is_as_wide_as_its_channels_need(count, width):
    values = default_rng(0).normal(size=(20, count))
    data = load_dataset({"observations": values, "actions": values, "timeouts": np.arange(20) > 18})
    assert Settings().for_channels(data.channels).dynamics.dynamics_width == width


def test_the_judges_members_share_the_pass_but_no_rows_or_weights_with_the_envs():
    data = load_dataset(toy.logs())
    settings = Settings().updated(**toy.TINY | {"dynamics_steps": 40}).dynamics
    three = replace(settings, dynamics_members=3, dynamics_elites=3)
    both = fit_dynamics(
        data, replace(settings, dynamics_precision="float32"), 0, evaluation_ensemble=(3, 7)
    )
    own = fit_dynamics(data, replace(settings, dynamics_precision="float32"), 0).dynamics
    judges = fit_dynamics(data, replace(three, dynamics_precision="float32"), 7).dynamics
    inputs = data.inputs(slice(100))
    for shared, alone in ((both.dynamics, own), (both.evaluation_ensemble, judges)):
        means = (np.sort(model.gaussian(inputs)[0], axis=0) for model in (shared, alone))
        np.testing.assert_allclose(*means, atol=0.02)


def test_whole_episodes_are_held_out_and_no_target_spans_two():
    data = load_dataset(toy.without(toy.logs(20, 10), "next_observations"))
    train, held_out = split_rows(data, default_rng(0))
    assert (len(train), len(held_out)) == (18 * 9, 2 * 9)
    assert not set(train // 10) & set(held_out // 10)
    assert 9 not in {*train % 10, *held_out % 10}


@pytest.mark.parametrize(
    ("lengths", "share"),
    [([300] * 9, 0.25 + 0.75 * 0.1), ([3000] * 3, 0.1 + 0.9 * 0.01), ([5, 20, 7, 30], 1)],
)
def test_first_steps_are_drawn_more_often_and_held_out_ones_never(lengths, share):
    times = np.concatenate([np.arange(length) for length in lengths])
    ends = np.append(times[1:] == 0, True)
    data = load_dataset({"observations": 1.0 * times, "actions": 1.0 * times, "timeouts": ends})
    rows = np.arange(lengths[0], len(times) - lengths[-1])
    drawn = row_sampler(data, rows, (3, 10_000), default_rng(0))()
    assert drawn.shape == (3, 10_000) and np.isin(drawn, rows).all()
    assert (times[drawn] < 30).mean(axis=1) == pytest.approx([share] * 3, abs=0.01)


def test_the_ensemble_learns_the_toy_and_runs_alike_on_arrays_and_tensors(builds):
    build, fresh = load_build("toy-paper"), load_dataset(toy.logs(5, seed=9))
    dynamics, inputs = build.dynamics, fresh.inputs(slice(None))
    mean, log_variance = dynamics.gaussian(inputs)
    error = np.square(fresh.observations + dynamics.raw(mean) - fresh.next_observations).sum(-1)
    record = build.manifest["results"]["dynamics"]
    assert dynamics.size == len(record["elites"]) == 5
    assert max(error.mean(), record["held_out_error"]) < 0.02 * record["no_change_error"]
    tensors = to_tensors(dynamics).gaussian(torch.from_numpy(inputs))
    np.testing.assert_allclose(tensors, [mean, log_variance], atol=1e-4)


def test_training_stops_when_the_held_out_error_stops_falling():
    noise = default_rng(0).normal(size=(400, 2))
    data = load_dataset(
        {"observations": noise, "actions": noise, "timeouts": np.arange(400) % 20 == 19}
    )
    small = {"dynamics_members": 1, "dynamics_elites": 1, "dynamics_depth": 1}
    settings = Settings().updated(**toy.TINY | {"dynamics_steps": 100_000, **small})
    # Each gain by chance renews the patience, so the step varies twofold with the draws.
    assert fit_dynamics(data, settings.dynamics, 0)[1]["steps"] < 20_000
    plain = replace(settings.dynamics, dynamics_training="paper")
    assert fit_dynamics(data, plain, 0)[1]["steps"] < 3000


@pytest.mark.filterwarnings("ignore::lease_envs.LeaseWarning")
def test_a_freak_held_out_episode_neither_ends_training_nor_picks_the_checkpoint():
    """Its steps go against all others, so its error grows as the model learns."""
    rng, settings = default_rng(0), Settings().updated(**toy.TINY | {"dynamics_steps": 800})
    states, actions = rng.normal(size=(2, 2000, 1))
    arrays = {"observations": states, "actions": actions, "timeouts": np.arange(2000) % 40 == 39}
    arrays["next_observations"] = states + (change := np.sin(3 * actions))
    train, held_out = split_rows(load_dataset(arrays), settings.stream("dynamics"))
    arrays["next_observations"][held_out[:40]] -= 9 * change[held_out[:40]]
    data, misses = load_dataset(arrays), {}
    for training in ("tuned", "paper"):
        model = fit_dynamics(data, replace(settings.dynamics, dynamics_training=training), 0)[0]
        predicted = model.raw(model.gaussian(data.inputs(train))[0])
        misses[training] = np.median(abs(predicted - change[train]))
    assert misses["tuned"] < 0.03 < misses["paper"]


@pytest.mark.parametrize("missing", [(), ("next_observations",)])
def test_termination_is_learned_even_without_final_states(builds, missing):
    data = load_dataset(toy.without(toy.logs(cliff=toy.CLIFF), *missing))
    ends, record = fit_ends(data, load_build("toy").world, 2000, default_rng(0))
    states = np.float32([[1000, 1000], [1002.6, 1000], [1003.2, 1000], [1003.5, 1001]])
    assert ends.terminated(states).tolist() == [False, False, True, True]
    assert record["ends_found"] > 0.8


@pytest.mark.parametrize("name", ["toy", "toy-paper", "hop"])
@pytest.mark.parametrize("caution", [0, 2])
def test_a_lone_row_steps_as_the_unfolded_models_do(builds, name, caution):
    build, rng = load_build(name), default_rng(0)
    world = replace(build.world, noise=3.0, reward=build.reward.lowered(caution))
    for seed, row in enumerate(rng.integers(len(build.data), size=20)):
        state = build.data.observations[row, None]
        action = build.data.actions[row, None] + rng.normal(0, 2, world.action_low.shape).astype(
            "f"
        )
        found = world.step(state, action, default_rng(seed))
        expected = world.step(state, action, default_rng(seed), every_elite=True)
        np.testing.assert_allclose(found.observations, expected.observations, rtol=2e-7, atol=2e-5)
        unfolded = world.reward.of(np.hstack([state, found.transition.actions]))
        np.testing.assert_allclose(found.rewards, unfolded, atol=2e-5)
        assert found.observations.dtype == np.float32
