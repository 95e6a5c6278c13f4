"""What the third release stored opens whole. fixtures/write_format_3.py made the files."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import gymnasium
import minari
import numpy as np
import onnx
import pytest

import lease_envs
from lease_agents import bc, bptt, improve, iql, ppo
from lease_envs import cli
from lease_envs.builds import names
from lease_envs.evaluation.verdict import NOT_SHOWN
from lease_envs.integrations.onnx import write_onnx
from tests import toy

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "format-3.tar.xz"


@pytest.fixture
def released(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    names.register_all()
    return json.loads(Path("expected.json").read_text())


def actions_of(policy, released):
    policy.reset()
    return np.array([policy(reading) for reading in released["readings"]])


@pytest.mark.parametrize(("kind", "action"), [("plain", [55]), ("guided", [0.5])])
def test_an_env_takes_the_same_steps(released, kind, action):
    start, *steps = released["build"]["steps"][kind]
    env = gymnasium.make("LEASE-tank-v0", guided=kind == "guided", standardise=False)
    np.testing.assert_allclose(env.reset(seed=0)[0], start, atol=1e-5)
    for observation, reward in steps:
        step = env.step(action)
        np.testing.assert_allclose(step[0], observation, atol=2e-3)
        assert step[1] == pytest.approx(reward, abs=1e-3)


def test_a_build_and_its_dataset_give_the_same_values(released):
    known = released["build"]
    built = lease_envs.load_build("tank")
    built.verify()
    assert built.manifest["results"] == known["manifest"]["results"]
    assert built.channels.setpoints == {0: 1} and built.channels.actions[0].max_change == 30
    rewards = built.reward(known["observations"], known["actions"])
    np.testing.assert_allclose(rewards, known["rewards"], atol=1e-4)
    np.testing.assert_allclose(actions_of(built.guide, released), known["guide"], atol=1e-3)
    last = [*minari.load_dataset("lease/tank-v0")][-1]
    np.testing.assert_allclose(last.rewards[:3], known["rewards"])
    assert lease_envs.load_dataset("lease/tank-v0").channels.setpoints == {0: 1}
    estimate = lease_envs.evaluate("tank", {"guide": built.guide})["guide"]
    assert estimate.value == pytest.approx(known["estimate"], rel=0.02)


def test_the_command_that_made_a_build_reuses_it(released):
    recipe = toy.without(released["build"]["recipe"], "dynamics_unroll")  # See the changelog.
    built = lease_envs.build("tank", "logs.csv", "labels.csv", **recipe)
    assert built.fingerprint == released["build"]["manifest"]["fingerprint"]


def test_policies_act_as_they_did_and_keep_their_doubts(released):
    probes = np.array(released["readings"]) * [[1], [1], [1.3], [2]]
    for name, run in released["runs"].items():
        policy = lease_envs.load_policy(f"runs/{name}")
        np.testing.assert_allclose(actions_of(policy, released), run["actions"], atol=1e-3)
        np.testing.assert_allclose(policy.familiarity(probes), run["familiarity"], atol=1e-4)
        assert [d for d in policy.doubts if "Blind check" not in d and d != NOT_SHOWN] == run[
            "doubts"
        ]


@pytest.mark.parametrize("agent", [iql, ppo, bptt, bc], ids=lambda agent: agent.AGENT)
def test_a_run_resumes_to_the_policy_that_the_release_reached(released, agent):
    start, end = (released["runs"][f"{agent.AGENT}-{state}"] for state in ("stopped", "finished"))
    agent.train(replace(agent.Args(**start["settings"]), resume=Path(start["folder"])))
    actions = actions_of(lease_envs.load_policy(start["folder"]), released)
    trained_by = abs(np.subtract(end["actions"], start["actions"])).max()
    assert abs(actions - end["actions"]).max() < trained_by / 3


def test_improve_resumes(released):
    run = released["runs"]["improve"]
    result = improve.train(replace(improve.Args(**run["settings"]), resume=Path(run["folder"])))
    assert result["chosen"] == run["chosen"]


def test_blind_checks_keep_their_answers_and_can_be_learned_from(released):
    runs = {name: f"runs/{name}" for name in released["checks"]}
    estimates = lease_envs.evaluate("tank", runs)
    for name, check in released["checks"].items():
        assert f"in {check['wins']} of {check['answers']} pairs" in estimates[name].check
    assert estimates["ppo-finished"].verdict == "worse than the logs"
    updated = lease_envs.update_build("tank", [*runs.values()])
    assert sorted(updated.imagined_labels.labels) == [0] * 8 + [1] * 8


def test_deploy_and_write_onnx_both_see_a_failed_check(released):
    with pytest.raises(SystemExit, match="Blind check failed"):
        cli.main(["deploy", "runs/ppo-finished", "policy.onnx"])
    with pytest.raises(lease_envs.LeaseError, match="Blind check failed"):
        write_onnx(lease_envs.load_policy("runs/ppo-finished"), "policy.onnx")
    write_onnx(lease_envs.load_policy("runs/ppo-finished"), "policy.onnx", force=True)
    metadata = {entry.key: entry.value for entry in onnx.load("policy.onnx").metadata_props}
    assert "Blind check failed" in metadata["doubts"]


def test_a_damaged_check_is_a_doubt_and_the_policy_still_loads(released):
    next(Path("runs/ppo-finished/policy-checks").glob("*.json")).write_text("{")
    (doubt,) = lease_envs.load_policy("runs/ppo-finished").doubts
    assert doubt.startswith("Cannot read the check")
