"""Roles and problems in logs of ordinary operation."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from lease_envs import LeaseError, cli, diagnose, find_roles, load_dataset
from lease_envs.data.limits import allowed_actions
from lease_envs.data.memory import Memory
from lease_envs.feedback.pools import clip_length
from tests import exchanger, plant
from tests.exchanger import COLUMNS, PI
from tests.identify.test_roles import roles


def found(frame, **options):
    return roles(find_roles(load_dataset(frame, **COLUMNS | options)).channels)


def kinds(frame, **options):
    problems = diagnose(load_dataset(frame, **COLUMNS | options))
    return [(problem.kind, *problem.channels) for problem in problems]


@pytest.mark.parametrize("decimals", [1, 2, 6])
def test_pure_feedback_is_unexcited_however_it_was_rounded_and_set_point_moves_excite(decimals):
    assert kinds(exchanger.run(PI()).round(decimals)) == [("unexcited", "Valve")]
    assert kinds(exchanger.run(PI(), moves=0.005).round(decimals)) == []


def test_inspect_says_whether_the_logs_can_support_a_controller(capsys):
    words = [
        "inspect",
        "a.csv",
        "--observations",
        "PV",
        "SP",
        "Flow",
        "--actions",
        "Valve",
        "--episode",
        "run",
    ]
    for options, sentence in (
        ({}, "cannot support a new controller yet.\n'Valve' is not excited"),
        ({"moves": 0.01}, "Each actuator is excited"),
        ({"runs": 1}, "too short to tell"),
    ):
        exchanger.run(PI(), **options).to_csv("a.csv")
        cli.main(words)
        assert sentence in capsys.readouterr().out


def test_a_set_point_that_never_moves_is_one_and_another_constant_is_not():
    frame = exchanger.run(PI()).rename(columns={"SP": "Wanted"}).assign(Mode=7.0)
    result = found(frame, observations=["Mode", "PV", "Wanted", "Flow"])
    assert result["setpoints"] == {"PV": "Wanted"}
    assert result["exogenous"] == {"Mode", "Wanted", "Flow"}


def test_a_level_that_its_valve_holds_tightly_is_measured():
    rng = np.random.default_rng(0)
    frame = exchanger.run(PI(), moves=0.01)
    level = lfilter([1], [1, -0.2], rng.normal(size=len(frame)))  # The drain takes 80% a step.
    frame = frame.assign(Level=50 + level, Drain=40 + 8 * level)
    result = found(frame, observations=["PV", "SP", "Level"], actions=["Valve", "Drain"])
    assert result["exogenous"] == {"SP"}


def test_an_inlet_that_the_outlet_follows_by_physics_is_a_disturbance():
    rng = np.random.default_rng(0)
    inlet = rng.uniform(20, 60, 60).repeat(100)
    valve = rng.normal(0, 1, len(inlet))
    outlet = lfilter([0, 0.3], [1, -0.7], inlet + valve) + rng.normal(0, 0.05, len(inlet))
    frame = pd.DataFrame({"run": 0, "Out": outlet, "In": inlet, "Valve": valve})[50:]
    result = found(frame, observations=["Out", "In"])
    assert (result["setpoints"], result["exogenous"]) == ({}, {"In"})


def house(days=200):
    rng = np.random.default_rng(0)
    hour = np.arange(24 * days) % 24
    action = np.where((hour >= 6) & (hour < 14), 0.1, -0.05)
    charge = 0.3 + np.append(0, action.cumsum()[:-1])
    load = 1 + 0.5 * (hour > 16) + rng.normal(0, 0.1, len(hour))
    columns = {"Hour": hour, "Load": load, "Charge": charge}
    return pd.DataFrame(columns).assign(run=0, Valve=action), [*columns]


def test_what_follows_the_clock_is_exogenous_and_a_store_that_a_clock_rule_fills_is_not():
    frame, names = house()
    frame["Charge"] += np.random.default_rng(1).normal(0, 0.002, len(frame)).cumsum()
    assert found(frame, observations=names)["exogenous"] == {"Hour", "Load"}


def test_a_clip_covers_a_cycle_of_the_disturbances():
    frame = plant.logs(runs=2, steps=2000)
    frame["Price"] = np.arange(len(frame)) % 96 > 60
    columns = plant.COLUMNS | {"observations": ["PV", "Price"]}
    assert clip_length(load_dataset(frame, **columns, exogenous="Price")) == 96


def test_a_gripper_in_metres_among_joints_in_radians_is_not_idle():
    rng = np.random.default_rng(0)
    gripper = 0.04 * (np.arange(2000) % 100 < 50) + rng.normal(0, 1e-4, 2000)
    arrays = {
        "observations": np.c_[rng.normal(size=(2000, 5)), gripper],
        "actions": rng.normal(size=2000),
        "timeouts": np.arange(2000) % 100 == 99,
    }
    data = load_dataset(arrays, observation_names=[f"state.{i}" for i in range(6)])
    assert not any(channel.idle for channel in find_roles(data).channels.readings)


def test_a_stuck_sensor_is_named_with_its_place_and_a_limit_is_not_stuck():
    frame = exchanger.run(PI(), moves=0.01)
    assert kinds(frame.assign(Flow=frame["Flow"].clip(lower=0))) == []
    frame.loc[1010:1150, "Flow"] = 0.25
    (problem,) = diagnose(load_dataset(frame, **COLUMNS))
    assert (problem.kind, problem.channels, problem.blocks) == ("stuck", ("Flow",), False)
    assert "0.25 for 141 steps from episode 5, step 10" in problem.finding


def limited(channels, actions):
    return allowed_actions(Memory(channels), np.zeros((len(actions), 3), "f"), np.float32(actions))


def test_actuators_that_move_together_are_named_and_stay_linked():
    frame = exchanger.run(PI(), moves=0.01).assign(Twin=lambda f: 110 - 2 * f["Valve"])
    assert kinds(frame, actions=["Valve", "Twin"]) == [("collinear", "Valve", "Twin")]
    channels = find_roles(load_dataset(frame, **COLUMNS | {"actions": ["Valve", "Twin"]})).channels
    np.testing.assert_allclose(limited(channels, [[45, 0]]), [[45, 20]], atol=1e-3)


def test_heating_and_cooling_are_never_open_together():
    frame = exchanger.run(PI(), moves=0.01)
    frame["Heat"], frame["Cool"] = ((sign * (frame["Valve"] - 50)).clip(0, 10) for sign in (1, -1))
    channels = find_roles(load_dataset(frame, **COLUMNS | {"actions": ["Heat", "Cool"]})).channels
    np.testing.assert_allclose(limited(channels, [[7, 3], [0, 4]]), [[4, 0], [0, 4]], atol=1e-5)


def test_the_air_handler(shared):
    columns = {"observations": "*(°F)", "actions": ["*Vlv Cmd*", "*Damper Cmd*"]}
    with pytest.warns(Warning):
        data = find_roles(load_dataset(shared / "real-logs/air_handler/AHU7.csv", **columns))
    assert roles(data.channels)["setpoints"] == {"SAT (°F)": "Eff SAT Sp (°F)"}
    assert roles(data.channels)["exogenous"] == {"Eff SAT Sp (°F)", "OAT (°F)"}
    problems = {(problem.kind, *problem.channels) for problem in diagnose(data)}
    assert ("collinear", "OA Damper Cmd (%)", "RA_EA Damper Cmd (%)") in problems
    assert ("stuck", "OAT (°F)") in problems


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effect": "Valve=+"}, "not understood"),
        ({"effect": "Valve:PV=up"}, "not understood"),
        ({"effect": "Valve:Level=+"}, "Nothing matches"),
        ({"effect": ["Valve:PV=+", "Valve:P*=-"]}, "contradicts"),
        ({"effect": "Valve:Flow=+", "exogenous": "Flow"}, "contradicts"),
        ({"setpoints": "PV=1.2.3"}, "plain number"),
    ],
)
def test_a_wrong_effect_or_target_is_refused(options, message):
    with pytest.raises(LeaseError, match=message):
        load_dataset(exchanger.run(PI(), runs=2), **COLUMNS | options)
