"""The linear floor of the transition model, against plants whose truth is known."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from lease_envs import WorldModel, find_roles, load_dataset
from lease_envs.data.features import Features
from lease_envs.data.stepping import Stepper
from lease_envs.dynamics.step_responses import process_models, step_responses
from lease_envs.dynamics.termination import Ends
from lease_envs.dynamics.training import fit_dynamics
from lease_envs.settings import Settings
from tests import exchanger, plant, toy
from tests.exchanger import COLUMNS, PI


def fitted(data, **settings):
    small = toy.TINY | {"dynamics_steps": 20} | settings
    dynamics, record, _ = fit_dynamics(data, Settings().updated(**small).dynamics, 0)
    world = WorldModel(
        stepper=Stepper.of(data),
        dynamics=dynamics,
        reward=SimpleNamespace(model=None, caution=1),  # No step is scored.
        ends=Ends(Features.of_readings(data.channels), reason="none", longest=100),
        action_low=data.action_low,
        action_high=data.action_high,
    )
    return world.with_dynamics(dynamics, data), record


def response(world, data, steps=30):
    (found,) = step_responses(world, data, steps)
    return found.changes[..., 0].mean(axis=0) / found.size


@pytest.mark.parametrize("feedforward", [0, 1])
def test_the_step_response_is_unbiased_under_feedback_and_an_unlogged_load(feedforward):
    frame = exchanger.run(PI(feedforward=feedforward), runs=60, moves=0.005)
    data = find_roles(load_dataset(frame, **COLUMNS, memory=8)).with_past()
    world, _ = fitted(data)
    np.testing.assert_allclose(response(world, data), exchanger.step_response(30), atol=0.08)
    (model,) = process_models(world, data)
    assert model.dead_time == 3 and model.gain == pytest.approx(0.8, abs=0.1)
    assert model.time_constant == pytest.approx(7.5, abs=1.5)


def test_the_logged_actions_reproduce_the_logged_episode_in_every_member():
    data = find_roles(load_dataset(exchanger.run(PI(), moves=0.01), **COLUMNS, memory=8))
    data = data.with_past()
    world, _ = fitted(data)
    for count in (1, 7):  # A single row takes another path.
        starts = data.episode_starts[:count]
        rows = starts[:, None] + np.arange(150)
        actions = iter(data.actions[rows.T])
        rng = np.random.default_rng(0)
        found = world.rollout(
            data.observations[starts], lambda _, a=actions: next(a), 150, rng, starts
        )
        np.testing.assert_allclose(
            found.observations[:, 1:], data.next_observations[rows], atol=0.01
        )


@pytest.mark.parametrize("runs", [1, 40])
def test_an_episode_that_is_started_by_hand_is_predicted_from_its_first_step(runs):
    data = load_dataset(plant.logs(runs=runs, steps=4000 // runs, delay=3), **plant.COLUMNS)
    data = find_roles(data).with_past(4)
    world = replace(fitted(data)[0], noise=0.0)
    valve = np.float32([[50]])
    found = world.rollout(np.float32([[50, 50]]), lambda _: valve, 20, np.random.default_rng(0))
    np.testing.assert_allclose(found.observations[0, :, 0], 50, atol=0.6)


@pytest.mark.parametrize("options", [{}, {"memory": 1}], ids=["a robot", "a plant"])
def test_a_network_is_used_only_for_the_channel_that_needs_it(options):
    rng = np.random.default_rng(0)
    states, actions = rng.normal(size=(2, 4000, 2))
    changes = np.c_[np.sin(2 * actions[:, 0]), actions[:, 1] + rng.normal(0, 0.1, 4000)]
    arrays = {"observations": states, "actions": actions, "next_observations": states + changes}
    data = load_dataset(arrays | {"timeouts": np.ones(4000)}, **options).with_past()
    world, record = fitted(data, dynamics_steps=400)
    assert record["held_out_error"] < 0.03  # The noise alone gives 0.01, and a line 0.4.
    sizes = abs(world.dynamics.weights[-1]).max(axis=(0, 1))
    assert sizes[1] < 0.05 * sizes[0]


def test_a_network_that_cannot_train_leaves_least_squares():
    _, record = fitted(load_dataset(toy.logs(10)), dynamics_steps=1, dynamics_learning_rate=0.01)
    assert record["held_out_error"] < 0.01 * record["no_change_error"]


def test_a_stated_sign_holds_where_an_unlogged_load_reverses_it():
    rng = np.random.default_rng(0)
    load = rng.normal(0, 1, 3000)
    cooling = load + rng.normal(0, 0.1, 3000)  # It is opened just as the load comes.
    supply = np.zeros(3001)
    for step in range(3000):
        supply[step + 1] = 0.8 * supply[step] + load[step] - 0.5 * cooling[step]
    frame = pd.DataFrame({"SAT": supply[:-1], "Cooling": cooling, "run": np.arange(3000) // 100})
    options = {"observations": "SAT", "actions": "Cooling", "episode": "run", "memory": 2}
    free, signed = (
        load_dataset(frame, **options, effect=effect).with_past()
        for effect in ((), "Cooling:SAT=-")
    )
    assert response(fitted(free)[0], free)[-1] > 1
    found = response(fitted(signed)[0], signed)
    assert found.max() < 1e-4 and found[-1] < 0


def test_a_switch_stays_a_switch_and_a_counter_counts():
    frame = plant.logs()
    frame["High"] = 1.0 * (frame["PV"] > 50)
    frame["Count"] = (frame["Valve"] > 55).groupby(frame["run"]).transform(lambda x: x.cumsum() - x)
    columns = plant.COLUMNS | {"observations": ["PV", "SP", "High", "Count"]}
    data = load_dataset(frame, **columns, setpoints="PV=SP", exogenous="none")
    world, _ = fitted(data, dynamics_steps=200)
    rng = np.random.default_rng(0)
    starts = data.episode_starts
    for rows in (starts, None):
        found = world.rollout(
            data.observations[starts], lambda x: rng.uniform(20, 80, (len(x), 1)), 50, rng, rows
        )
        assert {*found.observations[..., 2].ravel()} == {0, 1} and found.in_bounds.all()
        assert {*np.diff(found.observations[..., 3]).ravel()} == {0, 1}


def test_a_robot_keeps_its_networks_where_a_line_would_amplify_their_errors():
    # The third reading is nearly the sum of the others, and the rest of it foretells the second.
    # So a line wins the second by a huge gain on that rest, which the networks' errors then swamp.
    rng = np.random.default_rng(0)
    actions, pushes = rng.uniform(-1, 1, (2, 4000))
    swing, drift = np.zeros((2, 4000))
    for t in range(3999):
        swing[t + 1] = 0.5 * swing[t] + 3 * np.cos(3 * actions[t])
        drift[t + 1] = 0.9 * drift[t] + 0.3 * pushes[t]
    logs = {
        "observations": np.c_[swing, drift, swing + drift + 0.01 * pushes],
        "actions": actions[:, None],
        "timeouts": np.arange(4000) % 100 == 99,
    }
    data = load_dataset(logs)
    world, _ = fitted(data, dynamics_steps=300)
    rows = data.episode_starts[:, None] + np.arange(20, 30)
    logged = iter(data.actions[rows.T])
    found = world.rollout(data.observations[rows[:, 0]], lambda _: next(logged), 10, rng)
    assert found.in_bounds.all()
    errors = abs(found.observations[:, :, 0] - swing[rows[:, -1:] + 1]).mean(axis=0)
    assert errors[-1] < errors[0]  # It ends nearer to the truth than a guess that nothing changes.


def test_a_plant_whose_position_follows_from_its_speed_has_stable_rollouts():
    # What the speed leaves of the position's change foretells the next gust, at a gain of 1,000.
    rng = np.random.default_rng(0)
    pushes = rng.uniform(-1, 1, (100, 60))
    gusts = rng.normal(0, 0.1, (100, 61))
    states = rng.normal(size=(100, 61, 2))
    for t in range(60):
        position, speed = states[:, t].T
        speed = 0.9 * speed - 0.1 * position + 0.3 * np.sin(3 * pushes[:, t]) + gusts[:, t]
        states[:, t + 1] = np.c_[position + 0.1 * speed + 2e-4 * gusts[:, t + 1], speed]
    logs = {
        "observations": states[:, :-1].reshape(-1, 2),
        "next_observations": states[:, 1:].reshape(-1, 2),
        "actions": pushes.reshape(-1, 1),
    }
    data = load_dataset(logs, episode_length=60, memory=1).with_past()
    world, _ = fitted(data, dynamics_steps=300)
    logged = iter(pushes.T[:, :, None])
    found = world.rollout(states[:, 0], lambda _: next(logged), 60, rng)
    assert found.in_bounds.all()
    errors = found.observations[:, -1, :2] - states[:, -1]
    assert errors.std() < states[:, -1].std()
