"""The plants and baselines of ordinary operation that need no optional package."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.field import baselines, loops
from benchmarks.field.sets import Change, OnePerEpisode, Tuning


def quiet(plant, **change):
    env = plant(Change(**change))
    env.reset(seed=0)
    for drift in vars(env).values():
        if isinstance(drift, loops.Drift):
            drift.advance = lambda: None
    return env


def values(env, action, steps):
    return [env.step([action]) and env.value for _ in range(steps)]


def test_the_exchanger_answers_after_its_dead_time_and_settles_where_its_equation_says():
    for change, delay, settled in (
        ({}, 8, 100),
        ({"gain": 0.75}, 8, 81.25),
        ({"dead_time": 1.5}, 12, 100),
        ({"load": -0.1}, 8, 25 + 75 * 0.9**0.8),
    ):
        found = values(quiet(loops.Exchanger, **change), 100, 300)
        assert np.argmax(np.diff([65, *found]) > 0.1) == delay
        assert found[-1] == pytest.approx(settled, abs=1e-3)


def test_the_sticky_valve_ignores_a_small_move_and_stops_short_of_a_large_one():
    assert values(quiet(loops.StickyValve), 53.9, 200)[-1] == pytest.approx(5)
    assert values(quiet(loops.StickyValve), 56, 200)[-1] == pytest.approx(5.5)


def test_the_doser_acts_in_rare_pulses():
    actions = loops.DOSING.logs()["actions"]
    assert {*actions.ravel()} == {0, 80} and (actions > 0).mean() < 0.06


def test_the_pid_has_the_standard_form_and_does_not_wind_up():
    pid = baselines.PID(gain=2, reset_time=4, derivative_time=10, limits=(0, 100), integral=50)
    assert pid(10, 12) == 50 + 1 + 4
    assert pid(11, 12) == 51 + 0.5 + 2 * (1 - 10 * 0.5)
    assert [pid(11, 1000) for _ in range(50)][-1] == 100 == pid.integral


def test_every_controller_meets_the_same_disturbances():
    flows = []
    for action in (20, 80):
        env = loops.Exchanger(setpoint_interval=20)
        env.reset(seed=3)
        flows.append([env.step([action])[0][1:] for _ in range(100)])
    np.testing.assert_array_equal(*flows)


def test_the_search_beats_the_present_tuning_on_episodes_that_it_did_not_see(monkeypatch):
    monkeypatch.setattr(baselines, "GENERATIONS", 3)
    usual = loops.STEADY_EXCHANGER.baselines
    small = replace(usual, tuning=Tuning(usual.tuning.controller, usual.tuning.bounds, episodes=3))
    chosen = replace(loops.STEADY_EXCHANGER, baselines=small, episodes=10)
    present = OnePerEpisode(usual.present, 0)
    found = baselines.compare(chosen, baselines.tune(chosen), present, seed=7)
    assert found["logs"] == pytest.approx(-0.92, abs=0.15) and found["pid"] > found["logs"]
    assert found["changed"]["unchanged"]["kept"] == found["logs"]
    assert found["changed"]["gain -25%"]["logs"] < found["logs"]
