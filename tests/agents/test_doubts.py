"""A doubt travels with the result, and nothing runs or is overwritten by default."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from torch import nn

import lease_envs
from lease_agents import acceleration, improve, iql, ppo
from lease_envs import LeaseError, LeaseWarning, cli
from tests import toy
from tests.agents.test_agents import train
from tests.runs.test_evaluation import push

pytestmark = pytest.mark.usefixtures("builds")


def test_an_unchecked_reward_is_told_by_every_command(capsys):
    found = lease_envs.evaluate("toy-paper", {"up": push(2.5, 3.2)})["up"]
    assert found.verdict == "cannot tell" and "not cross-validated" in found.reason
    cli.main(["export", "toy-paper", "--rewards", "rewards.csv"])
    assert "not cross-validated" in capsys.readouterr().err
    folder = improve.train(improve.Args(env_id="LEASE-toy-paper", minutes=0.001))["folder"]
    printed = capsys.readouterr().out
    assert (
        printed.startswith("The reward was not cross-validated")
        and "No candidate was trained" in printed
    )
    shutil.copy(Path(folder, "policy.safetensors"), "alone.safetensors")
    for run in (folder, "alone.safetensors"):
        with pytest.raises(SystemExit, match=r"not cross-validated.*--force"):
            cli.main(["deploy", run, "policy.onnx"])
    assert not Path("policy.onnx").exists()
    cli.main(["deploy", folder, "policy.onnx", "--force"])
    assert b"not cross-validated" in Path("policy.onnx").read_bytes()


def test_a_stopped_run_is_in_doubt_until_it_has_finished(capsys):
    folder = train(iql, stop_after=3)["folder"]
    with pytest.raises(SystemExit, match="stopped before its end"):
        cli.main(["deploy", folder, "policy.onnx"])
    cli.main(["evaluate", "toy", folder])
    assert "stopped before its end" in capsys.readouterr().out
    train(iql, resume=Path(folder))
    assert "stopped" not in " ".join(lease_envs.load_policy(folder).doubts)


@pytest.mark.parametrize(("logged", "doubts"), [(9, 0), (11, 1), (None, 0)])
def test_a_real_score_speaks_for_a_run_unless_the_logs_scored_more(logged, doubts):
    result = {"agent": "iql", "step": 1, "settings": {}, "return": 10, "logged_return": logged}
    assert len(lease_envs.doubts_of_result(result)) == doubts


def test_a_run_that_is_judged_worse_is_not_deployed(monkeypatch):
    def sinking(*_, **__):
        actor = nn.Sequential(nn.Linear(2, 2))
        actor[0].weight.data.zero_()
        actor[0].bias.data = torch.tensor([0, -0.35])
        return original(actor, lease_envs.load_build("toy").data)

    original = lease_envs.Policy.from_network
    monkeypatch.setattr(lease_envs.Policy, "from_network", sinking)
    with pytest.raises(SystemExit, match="worse than the logs"):
        cli.main(["deploy", train(iql, eval_episodes=1)["folder"], "policy.onnx"])


def test_a_policy_that_is_not_finite_is_never_written():
    guide = lease_envs.load_build("toy").guide
    guide.layers[0][0][0, 0] = np.nan
    with pytest.raises(LeaseError, match="NaN"):
        guide.save("policy.safetensors")
    assert not Path("policy.safetensors").exists()


def test_a_folders_own_policy_is_not_overwritten():
    Path("mine").mkdir()
    Path("mine/policy.safetensors").write_text("precious")
    with pytest.raises(LeaseError, match="would overwrite"):
        train(iql, run_folder=Path("mine"))
    assert Path("mine/policy.safetensors").read_text() == "precious"


def test_improve_refuses_a_build_that_is_replaced_meanwhile(monkeypatch):
    def replacing(*_):
        lease_envs.build("toy", toy.logs(5), replace=True, **toy.TINY | {"refinement": "fewer"})
        return {}

    monkeypatch.setattr(improve, "train_candidates", replacing)
    with pytest.raises(LeaseError, match="was replaced"):
        improve.train(improve.Args(env_id="LEASE-toy", run_folder=Path("run")))
    assert "chosen" not in json.loads(Path("run/result.json").read_text())


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_candidates_stop_when_improve_is_killed():
    flags = ["--env-id", "LEASE-toy", "--run-folder", "run", "--workers", "1"]
    folder = Path("run/candidates/ppo-careful")

    def is_free():
        try:
            with lease_envs.locked(folder / "run", wait=False):
                return True
        except LeaseError:
            return False

    with subprocess.Popen([sys.executable, "-m", "lease_agents.improve", *flags]) as parent:
        try:
            wait_for((folder / "result.json").exists)
            assert not is_free()
        finally:
            parent.send_signal(signal.SIGKILL)
    wait_for(is_free)
    assert json.loads((folder / "result.json").read_text())["step"] < 200


@pytest.mark.parametrize(
    "changes",
    [
        {"entry_point": "os:makedirs", "kwargs": {"name": "made"}},
        {"additional_wrappers": (WrapperSpec("Made", "os:makedirs", {"name": "made"}),)},
        {"kwargs": {"g": "made/robot.xml"}},
    ],
)
def test_a_datasets_metadata_runs_no_code(changes):
    spec = EnvSpec(
        "Mine-v0", **{"entry_point": gymnasium.spec("Pendulum-v1").entry_point} | changes
    )
    name = toy.write_minari(
        "mine/named-v0", toy.episodes_of(toy.logs(3)), eval_env_spec=spec.to_json()
    )
    with pytest.warns(LeaseWarning, match="the dataset names"):
        assert (
            lease_envs.make_scorer(lease_envs.load_training_set(dataset_id=name), None, 1) is None
        )
    assert not os.path.exists("made")


@pytest.mark.parametrize(
    ("name", "preset", "penalty"), [("toy", "careful", 4), ("toy-paper", "fast", 0.3)]
)
def test_ppo_is_careful_by_default_where_episodes_terminate(name, preset, penalty):
    args = ppo.with_preset(ppo.Args(reach=1), lease_envs.load_build(name))
    assert (args.preset, args.disagreement_penalty, args.reach) == (preset, penalty, 1)


def test_improve_leaves_out_what_overworks_the_actuators():
    def chatter(observations):
        return np.random.default_rng().choice([0, 5], (len(observations), 2))

    built = lease_envs.load_build("toy")
    found = lease_envs.evaluate(
        built, {improve.CLONE: built.guide, "calm": push(2.5, 3), "chatter": chatter}
    )
    assert found["chatter"].measures["Travel of action[0] a step"].value == pytest.approx(
        2.5, abs=0.2
    )
    assert improve.selection.overworked(found, built) == ["chatter"]


def test_actions_that_are_not_finite_are_refused_on_every_path():
    envs = lease_envs.ModelVectorEnv("toy", 2)
    states = envs.reset()[0]
    actions = np.float32([[1, 2], [np.nan, 2]])
    with pytest.raises(LeaseError, match="NaN"):
        envs.step_tensors(torch.tensor(actions))
    with pytest.raises(LeaseError, match="NaN"):
        lease_envs.load_build("toy").world.step(states, actions, np.random.default_rng(0))


def test_draws_in_digits_are_uniform_to_the_last_bit():
    draws = acceleration.in_digits(torch.zeros(20_000), torch.Generator().manual_seed(0))
    bits = (draws[:, None] >> torch.arange(55)) & 1
    assert bits.float().mean(0).tolist() == pytest.approx([0.5] * 54 + [0], abs=0.02)


def test_a_compiler_that_cannot_start_leaves_the_losses_as_they_are(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: 1 / 0)
    with pytest.warns(LeaseWarning, match="division by zero"):
        assert acceleration.compiled(lambda: 7, "on", 1, torch.device("cpu"))() == 7


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("deploy guide.safetensors", "a.onnx"),
        ("export toy --rewards", "a.csv"),
        ("export toy --rewards", "a.parquet"),
    ],
)
def test_an_output_replaces_its_own_kind_and_nothing_else(command, name):
    lease_envs.load_build("toy").guide.save("guide.safetensors")
    for _ in range(2):
        cli.main([*command.split(), name])
    Path(name).write_text("precious")
    with pytest.raises(SystemExit, match="exists and is not"):
        cli.main([*command.split(), name])
    assert Path(name).read_text() == "precious"
