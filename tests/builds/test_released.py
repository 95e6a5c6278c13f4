"""What the first release stored opens whole. fixtures/write_format_1.py made the files."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest

import lease_envs
from lease_agents import cql, iql
from lease_envs import cli
from lease_envs.builds import names
from tests import toy

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "format-1.tar.xz"
each_build = pytest.mark.parametrize("name", ["old-toy", "old-hop"])
each_agent = pytest.mark.parametrize("agent", [iql, cql], ids=["iql", "cql"])


@pytest.fixture
def released(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    names.register_all()
    return json.loads(Path("expected.json").read_text())


def test_the_fixtures_stay_small():
    assert 0 < max(path.stat().st_size for path in ARCHIVE.parent.iterdir()) < 700_000


@each_build
def test_an_env_takes_the_same_steps_whether_made_or_recovered(released, name):
    known, dataset = released["builds"][name], minari.load_dataset(f"lease/{name}-v0")
    for env in (gymnasium.make(f"LEASE-{name}-v0"), dataset.recover_environment()):
        np.testing.assert_array_equal(env.reset(seed=0)[0], known["start"])
        for action, (observation, reward, ended) in zip(
            known["actions"], known["steps"], strict=True
        ):
            step = env.step(action)
            np.testing.assert_allclose(step[0], observation, rtol=1e-6, atol=1e-4)
            assert step[1:3] == (pytest.approx(reward, abs=1e-3), ended)


def test_a_dataset_recovers_its_simulator(released):
    simulator = minari.load_dataset("lease/old-hop-v0").recover_environment(eval_env=True)
    expected = lease_envs.make_simulator("hopper-medium").reset(seed=3)[0]
    np.testing.assert_array_equal(simulator.reset(seed=3)[0], expected)


@pytest.mark.parametrize(
    "entry_point",
    [
        *(f"locomotion:{name}" for name in ("Hopper", "Walker2d", "HalfCheetah")),
        *(f"adroit:{name}" for name in ("Pen", "Door", "Hammer")),
    ],
)
def test_the_entry_points_in_stored_specs_import(entry_point):
    found = gymnasium.envs.registration.load_env_creator(f"lease_envs.simulators.{entry_point}")
    assert issubclass(found, gymnasium.Env)


@each_build
def test_a_dataset_holds_its_rewards_before_and_after_a_new_export(released, name):
    for _ in range(2):
        last = [*minari.load_dataset(f"lease/{name}-v0")][-1]
        for key in ("observations", "actions", "rewards"):
            expected = released["builds"][name][key]
            np.testing.assert_allclose(getattr(last, key)[:3], expected, atol=1e-4)
        cli.main(["export", name])


def test_the_command_that_made_a_build_reuses_it(released):
    known = released["builds"]["old-toy"]
    built = lease_envs.build("old-toy", **known["recipe"])
    assert toy.without(built.stored_manifest, "location", "label_files") == known["manifest"]
    rewards = built.reward(known["observations"], known["actions"])
    np.testing.assert_allclose(rewards, known["rewards"], atol=1e-4)


@each_build
def test_a_build_is_shown_and_reported(released, name, capsys):
    error = released["builds"][name]["manifest"]["results"]["dynamics"]["held_out_error"]
    cli.main(["show", name])
    cli.main(["report", name, "--runs", "runs/iql-finished", "runs/cql-stopped"])
    assert f"{error:.4g}" in capsys.readouterr().out
    assert f"{error:.4g}" in Path(f"{name}-report.html").read_text()


def test_policies_act_as_they_did(released):
    for name, run in released["runs"].items():
        actions = lease_envs.load_policy(f"runs/{name}")(
            released["builds"]["old-hop"]["observations"]
        )
        np.testing.assert_allclose(actions, run["actions"], atol=1e-5)


@each_agent
@pytest.mark.parametrize("state", ["stopped", "finished"])
def test_a_run_resumes_to_the_policy_that_the_release_reached(released, agent, state):
    start, end = (released["runs"][f"{agent.AGENT}-{s}"] for s in (state, "finished"))
    args = replace(agent.Args(**start["settings"]), resume=Path(start["folder"]))
    result = agent.train(args)
    assert result["step"] == 12
    kept = end["refinement"]["pairs_kept"]
    assert result["refinement"]["pairs_kept"] == pytest.approx(kept, abs=2) and kept > 10
    actions = lease_envs.load_policy(start["folder"])(released["builds"]["old-hop"]["observations"])
    np.testing.assert_allclose(actions, end["actions"], atol=2e-4)
    assert abs(actions - released["runs"][f"{agent.AGENT}-stopped"]["actions"]).max() > 2e-3


def test_a_build_from_before_guides_gets_one_only_when_asked(released):
    with pytest.raises(lease_envs.LeaseError, match="Run `lease export old-toy`"):
        _ = lease_envs.load_build("old-toy").guide
    cli.main(["export", "old-toy"])
    assert lease_envs.load_build("old-toy").guide([1000, 1000]).shape == (2,)
