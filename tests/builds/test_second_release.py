"""What the second release stored opens whole. fixtures/write_format_2.py made the files."""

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
from lease_agents import improve, ppo, rebrac
from lease_envs import cli
from lease_envs.builds import names

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "format-2.tar.xz"


@pytest.fixture
def released(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    names.register_all()
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("kind", ["plain", "guided"])
def test_an_env_takes_the_same_steps(released, kind):
    start, *steps = released["build"]["steps"][kind]
    env = gymnasium.make(
        "LEASE-named-v0", guided=kind == "guided", correction_penalty=0, standardise=False
    )
    np.testing.assert_array_equal(env.reset(seed=0)[0], start)
    for observation, reward, ended in steps:
        step = env.step([1, 1])
        np.testing.assert_allclose(step[0], observation, atol=2e-4)
        assert step[1:3] == (pytest.approx(reward, abs=1e-3), ended)


def test_a_build_gives_the_same_values(released):
    known = released["build"]
    built = lease_envs.load_build("named")
    observations = known["observations"]
    assert built.data.input_names == ("east", "north", "right", "up")
    np.testing.assert_allclose(
        built.reward(observations, known["actions"]), known["rewards"], atol=1e-4
    )
    np.testing.assert_allclose(built.guide(observations), known["guide"], atol=1e-4)
    np.testing.assert_allclose(
        [*minari.load_dataset("lease/named-v0")][-1].rewards[:3], known["rewards"]
    )
    estimate = lease_envs.evaluate("named", {"guide": built.guide})["guide"]
    assert estimate.value == pytest.approx(known["estimate"], rel=0.1)


@pytest.mark.filterwarnings("error::lease_envs.LeaseWarning")
def test_the_pages_labels_keep_their_clips_though_the_logs_count_from_one(released):
    labels = lease_envs.load_preferences("labels.csv", lease_envs.load_build("named").data)
    assert [labels.first[:, 0].tolist(), labels.second[:, 0].tolist()] == released["build"][
        "label_rows"
    ]


def test_the_command_that_made_a_build_reuses_it(released):
    built = lease_envs.build("named", "logs.csv", "labels.csv", **released["build"]["recipe"])
    assert built.fingerprint == released["build"]["manifest"]["fingerprint"]


def test_policies_act_as_they_did_by_position_and_by_name(released):
    observations = np.array(released["build"]["observations"])
    for name, run in released["runs"].items():
        policy = lease_envs.load_policy(f"runs/{name}")
        by_name = {"north": observations[:, 1], "east": observations[:, 0]}
        np.testing.assert_allclose(
            [policy(observations), policy(by_name)], [run["actions"]] * 2, atol=1e-5
        )
        probes = observations + np.array([[0], [1], [9]])
        np.testing.assert_allclose(policy.familiarity(probes), run["familiarity"], atol=1e-4)


@pytest.mark.parametrize("agent", [ppo, rebrac], ids=["ppo", "rebrac"])
def test_a_run_resumes_to_the_policy_that_the_release_reached(released, agent):
    start, end = (released["runs"][f"{agent.AGENT}-{state}"] for state in ("stopped", "finished"))
    agent.train(replace(agent.Args(**start["settings"]), resume=Path(start["folder"])))
    actions = lease_envs.load_policy(start["folder"])(released["build"]["observations"])
    np.testing.assert_allclose(actions, end["actions"], atol=2e-4)
    assert abs(actions - start["actions"]).max() > 4e-4


def test_improve_resumes(released):
    run = released["runs"]["improve"]
    result = improve.train(replace(improve.Args(**run["settings"]), resume=Path(run["folder"])))
    assert result["chosen"] == run["chosen"]


def test_an_old_run_is_deployed_with_its_doubts_and_without_its_logged_rows(released):
    with pytest.raises(SystemExit, match="stopped before its end"):
        cli.main(["deploy", "runs/ppo-stopped", "policy.onnx"])
    cli.main(["deploy", "runs/ppo-finished", "policy.onnx", "--force"])
    rows = lease_envs.load_policy("runs/ppo-finished").coverage.points
    constants = [onnx.numpy_helper.to_array(c) for c in onnx.load("policy.onnx").graph.initializer]
    (points,) = [constant.T / -2 for constant in constants if constant.shape == rows.T.shape]
    assert np.linalg.norm(points - rows, axis=1).min() > 1e-3
