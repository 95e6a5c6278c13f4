"""From a tuned loop's logs, through a plant test, to a controller that can go on the plant."""

import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import lease_envs
from lease_agents import improve, pid
from lease_envs import LeaseError, cli
from lease_envs.builds import names
from lease_envs.integrations.onnx import to_onnx, write_onnx
from tests import exchanger, plant, toy
from tests.conftest import use_store
from tests.exchanger import COLUMNS, PI

SETTINGS = plant.SMALL | {"dynamics_steps": 20, "action_low": 0, "action_high": 100}
QUICK = {"env_id": "LEASE-loop", "num_envs": 48, "rollout_steps": 30}


def build(name, frame, **options):
    return lease_envs.build(
        name, frame, **{"teacher": plant.near_setpoint} | COLUMNS | SETTINGS | options
    )


@pytest.fixture(scope="module")
def _stored(tmp_path_factory, offline):
    folder = tmp_path_factory.mktemp("ordinary")
    with pytest.MonkeyPatch.context() as patch:
        use_store(patch, folder)
        build("steady", exchanger.run(PI()))
        build("loop", exchanger.run(PI(), moves=0.01), max_change="Valve=8")
        pid.train(pid.Args(**QUICK, steps=25, run_folder=folder / "pid"))
    return folder


@pytest.fixture
def stored(_stored, tmp_path):
    shutil.copytree(_stored, tmp_path, dirs_exist_ok=True)
    names.register_all()


pytestmark = pytest.mark.usefixtures("stored")


class Deployed:
    def __init__(self, policy):
        self.session = onnxruntime.InferenceSession(to_onnx(policy).SerializeToString())
        self.size = policy.state_size
        self.reset()

    def reset(self):
        self.state = None
        self.familiarities = []

    def __call__(self, readings, applied=None):
        state = np.zeros((len(readings), self.size), "f") if self.state is None else self.state
        inputs = {"observations": np.float32(readings), "state": state}
        inputs |= {} if applied is None else {"applied": np.float32(applied)}
        actions, familiarity, self.state = self.session.run(None, inputs)
        self.familiarities.append(familiarity)
        return actions


@pytest.fixture
def policy():
    return lease_envs.load_policy("pid")


def test_unexcited_logs_give_no_verdict_even_after_a_check_and_the_advice_is_a_test(capsys):
    folder = pid.train(pid.Args(**QUICK | {"env_id": "LEASE-steady"}, steps=2))["folder"]
    scores = count()  # The policy's episode is scored second, so it always wins.
    lease_envs.check("steady", folder, teacher=lambda *_: next(scores))
    found = lease_envs.evaluate("steady", {"run": folder})["run"]
    assert (
        "passed" in found.check and found.verdict == "cannot tell" and "not excited" in found.reason
    )
    with pytest.raises(LeaseError, match="Nothing shows"):
        write_onnx(lease_envs.load_policy(folder), "policy.onnx")
    cli.main(["report", "steady", "--runs", folder])
    printed = capsys.readouterr().out
    assert "Keep the present controller" in printed and "plan-test steady --size Valve=5" in printed
    assert "No settings are given" in printed and "reset time" not in printed
    assert not lease_envs.load_build("steady").holds_demonstrations


def test_a_planned_test_is_bounded_says_its_cost_and_teaches_the_model(capsys):
    cli.main(["plan-test", "steady", "--size", "Valve=3", "--steps", "1000", "--output", "t.csv"])
    printed = capsys.readouterr().out
    assert "1,000 steps" in printed and "PV is estimated to stray by up to" in printed
    offsets = pd.read_csv("t.csv")["Valve"].to_numpy()
    assert {*offsets} == {-3, 3} and abs(offsets.mean()) < 0.1
    np.testing.assert_array_equal(lease_envs.plan_test("steady", {"Valve": 3}, 1000)[:, 0], offsets)
    updated = lease_envs.update_build("steady", dataset=exchanger.run(PI(offsets), 5, seed=1))
    (model,) = updated.process_models
    assert not updated.problems and model.dead_time == 3
    assert model.gain / model.time_constant == pytest.approx(0.1, rel=0.25)
    assert abs(np.diff(lease_envs.plan_test("loop", {"Valve": 10})[:, 0])).max() == 8


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Give the size"),
        ("--size Valv=2", "Did you mean 'Valve'"),
        ("--size Valve=two", "needs a number"),
        ("--size Valve=51", "half the range"),
        ("--size Valve=2 --steps 0", "--steps"),
        ("--size Valve=2 --output mine.csv", "not a test's plan"),
    ],
)
def test_a_bad_plan_is_refused(words, message):
    Path("mine.csv").write_text("precious")
    with pytest.raises(SystemExit, match=message):
        cli.main(["plan-test", "steady", *words.split()])
    assert Path("mine.csv").read_text() == "precious"


def test_the_printed_gains_are_the_policy_and_the_present_ones_are_recovered(policy):
    (loop,) = lease_envs.RunFolder(Path("pid")).read_result()["gains"]
    assert loop["present"] == pytest.approx([1, 10, 0], abs=1e-2)
    gain, reset_time, derivative_time = loop["tuned"]
    readings = np.float32([40, 40, 0]) + np.random.default_rng(0).normal(0, 0.1, (30, 3)).astype(
        "f"
    )
    slope, integral, expected = 0, 0, []
    for now, before in zip(readings, [readings[0], *readings], strict=False):
        slope += (now[0] - before[0] - slope) / (1 + derivative_time / 10)
        integral += (error := now[1] - now[0]) / reset_time
        feedforward = loop["feedforward"]["Flow"] * now[2]
        expected.append(gain * (error + integral - derivative_time * slope) + feedforward)
    actions = [policy(now).item() for now in readings]
    np.testing.assert_allclose(np.diff(actions), np.diff(expected), atol=0.01)


def test_the_tuned_loop_is_better_as_estimated_and_also_on_changed_plants(policy):
    found = lease_envs.evaluate("loop", {"pid": "pid", "shut": lambda x: 0 * x[:, :1] + 50})
    real, present = (plant.error(exchanger.run(c, moves=0.01, seed=5)) for c in (policy, PI()))
    assert found["pid"].verdict == "better than the logs" and real < 0.9 * present
    (title,) = found["pid"].worst_case
    assert found["pid"].measures[title].value == pytest.approx(real, rel=0.2)
    assert "worst case" in str(found) and found["shut"].verdict == "worse than the logs"
    cli.main(["deploy", "pid", "policy.onnx"])
    cli.main(["report", "loop", "--runs", "pid"])
    assert "reset time" in Path("loop-report.html").read_text()


def test_a_controller_that_a_higher_gain_destabilises_is_not_better(policy):
    """It compensates the exact plant, and is thrown off by any other."""
    found = lease_envs.evaluate("loop", {"open loop": lambda x: (x[:, 1:2] + x[:, 2:]) / 0.8})
    assert any(result.is_worse for result in found["open loop"].changed)
    assert found["open loop"].verdict != "better than the logs"


@pytest.mark.parametrize("hidden_units", [0, 8])
def test_no_offset_is_left_on_a_fouled_plant_and_onnx_agrees(hidden_units):
    args = pid.Args(**QUICK, steps=6, loop_steps=2, hidden_units=hidden_units, eval_episodes=0)
    policy = lease_envs.load_policy(pid.train(args)["folder"])
    ours, theirs = (exchanger.run(c, 3, 400, gain=0.6, drift=0) for c in (policy, Deployed(policy)))
    np.testing.assert_allclose(ours["Valve"], theirs["Valve"], atol=0.02)
    assert ours["PV"][-100:].mean() == pytest.approx(40, abs=0.03)


def test_a_start_from_manual_is_bumpless_and_a_long_saturation_winds_nothing_up(policy):
    for controller in (policy, Deployed(policy)):
        assert controller([[40, 40, 0]], applied=[[20]]).item() == pytest.approx(20)
        assert controller([[20, 40, 0]], applied=[[70]]).item() == pytest.approx(78, abs=1e-3)
        assert [controller([[20, 40, 0]]).item() for _ in range(200)][-1] == 100
        assert [controller([[41, 40, 0]]).item() for _ in range(3)][-1] < 100
    guide = lease_envs.load_build("loop").guide
    for controller in (guide, Deployed(guide)):
        assert controller([[40, 40, 0]], applied=[[20]]).item() == pytest.approx(28, abs=1e-3)
    with pytest.raises(LeaseError, match="`applied` must hold"):
        policy([[40, 40, 0]], applied=[1, 2])


def test_the_valve_holds_while_a_reading_is_missing_until_the_memory_is_sound(policy):
    deployed = Deployed(policy)
    last = exchanger.run(deployed, 1, 60).iloc[-1]
    assert {deployed([[np.nan, 40, last.Flow]]).item() for _ in range(30)} == {last.Valve}
    noise = np.random.default_rng(0).normal(0, 0.05, policy.memory.steps + 2)
    after = [deployed([[last.PV + each, 40, last.Flow]]).item() for each in noise]
    familiarities = np.ravel(deployed.familiarities)
    assert abs(after[0] - last.Valve) < 1 and not familiarities[60:-2].any()
    assert familiarities[-1] > 0.5


def test_familiarity_stays_up_in_good_operation_and_falls_for_a_frozen_sensor_or_plant(policy):
    deployed = Deployed(policy)
    exchanger.run(deployed, moves=0.01, seed=7)
    assert np.mean(np.less(deployed.familiarities, 0.5)) < 1e-3
    exchanger.run(deployed, gain=0.3, seed=7)
    assert np.median(deployed.familiarities[-1]) < 0.5
    deployed.reset()
    for _ in range(15):
        deployed(frozen := [[40.0, 40, 0]])
        policy(frozen)
    assert deployed.familiarities[2] > 0.5 > deployed.familiarities[-1]
    np.testing.assert_allclose(policy.familiarity(frozen), deployed.familiarities[-1], atol=1e-4)


def test_shadow_mode_finds_no_difference_from_a_policys_own_logs_but_where_it_was_overruled(
    policy, capsys
):
    frame = exchanger.run(policy, 3, moves=0.01, seed=3)
    frame.loc[399, "Valve"] += 6
    found = lease_envs.shadow("loop", "pid", frame)
    differences = abs(found.actions - found.logs.actions)[:, 0]
    assert differences[399] == pytest.approx(6, abs=0.01) and np.median(differences) < 0.01
    frame.to_csv("week2.csv", index=False)
    cli.main(["evaluate", "loop", "pid", "--shadow", "week2.csv"])
    assert ["1", "199", "Valve"] in [
        line.split()[:3] for line in capsys.readouterr().out.splitlines()
    ]


def test_deploy_needs_an_estimate_or_a_trial_in_the_runs_favour(policy):
    folder = pid.train(pid.Args(**QUICK, steps=25, eval_episodes=0))["folder"]
    shutil.copytree(folder, "tried")
    shutil.copy(Path(folder, "policy.safetensors"), "alone.safetensors")
    for run in (folder, "alone.safetensors"):
        with pytest.raises(SystemExit, match=r"Nothing shows.*--force"):
            cli.main(["deploy", run, "policy.onnx"])
    cli.main(["evaluate", "loop", folder])
    assert not lease_envs.load_policy(folder).doubts
    good = exchanger.run(policy, 60, moves=0.01, seed=3)
    assert lease_envs.trial("loop", good, run="tried").verdict == "better than the logs"
    assert not lease_envs.load_policy("tried").doubts
    bad = exchanger.run(lambda x: 0 * x[:, :1] + 50, moves=0.01, seed=3)
    lease_envs.trial("loop", bad, run=folder)
    assert lease_envs.load_policy(folder).doubts == ("A real trial found it worse than the logs.",)


def test_a_constant_target_needs_no_channel_and_a_rule_holds_in_onnx():
    frame = exchanger.run(PI(np.random.default_rng(1).choice([-3, 3], 6000)))
    options = {"observations": ["PV", "Flow"], "setpoints": "PV=40", "keep": "Valve-2*Flow<55"}
    built = build("target", frame, teacher=lambda seen, _: -abs(seen[:, 0] - 40), **options)
    assert built.manifest["results"]["main_inputs"][0]["input"] == "distance of PV from 40"
    args = pid.Args(**QUICK | {"env_id": "LEASE-target"}, steps=2, eval_episodes=0)
    policy = lease_envs.load_policy(pid.train(args)["folder"])
    for controller in (policy, Deployed(policy)):
        assert 56.99 < [controller([[30, 1]]).item() for _ in range(30)][-1] <= 57


def test_a_cap_on_travel_holds():
    result = pid.train(pid.Args(**QUICK, steps=40, max_travel=1.0))
    frame = exchanger.run(lease_envs.load_policy(result["folder"]), moves=0.01)
    own, logged = (f["Valve"].diff().abs().mean() for f in (frame, exchanger.run(PI(), moves=0.01)))
    assert 0.7 * logged < own < 1.15 * logged


def test_the_reward_forms_a_price_times_a_use():
    rng = np.random.default_rng(0)
    price, use = rng.uniform(0.1, 1, (2, 300)).repeat(20, axis=1)
    use = use - 0.55
    arrays = {"observations": np.c_[price, use], "actions": rng.normal(size=6000)}
    arrays["timeouts"] = np.arange(6000) % 20 == 19
    data = lease_envs.load_dataset(arrays, observation_names=["Price", "Use"], exogenous="Price")
    settings = toy.TINY | {"dynamics_steps": 5, "segment_length": 20, "memory": 0}
    built = lease_envs.build("bill", data, teacher=lambda x, _: -x[:, 0] * x[:, 1], **settings)
    assert built.manifest["results"]["main_inputs"][0]["input"] == "Price times Use"


def test_a_pid_needs_a_set_point(builds):
    with pytest.raises(LeaseError, match="--setpoints"):
        pid.train(pid.Args(env_id="LEASE-toy"))


def test_improve_says_to_keep_the_present_controller_and_what_would_change_that(capsys):
    result = improve.train(improve.Args(env_id="LEASE-steady"))
    assert "Keep the present controller: nothing is shown" in (printed := capsys.readouterr().out)
    assert "plan-test" in printed and lease_envs.load_policy(result["folder"]).doubts


def test_a_resumed_tuning_equals_an_unbroken_one():
    args = pid.Args(**QUICK, steps=4, loop_steps=1, hidden_units=8, eval_episodes=0)
    stopped = pid.train(replace(args, stop_after=2))["folder"]
    folders = (pid.train(each)["folder"] for each in (args, replace(args, resume=Path(stopped))))
    unbroken, resumed = (exchanger.run(lease_envs.load_policy(f), 2, 20) for f in folders)
    np.testing.assert_array_equal(unbroken["Valve"], resumed["Valve"])
