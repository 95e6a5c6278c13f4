import inspect
import json
import subprocess
import sys
import types
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lease_envs
from lease_agents import cql, flags, iql
from lease_agents.data import TrainingData
from lease_envs import LeaseError, RunFolder, load_policy, load_training_set
from lease_envs.builds.build import load_build
from tests import toy
from tests.conftest import ROOT

both = pytest.mark.parametrize("agent", [iql, cql], ids=["iql", "cql"])
SMALL = {"hidden_units": 32, "batch_size": 64, "eval_episodes": 2, "log_every": 5}


def train(agent, env="toy", **options):
    """Only `hop` has a simulator. Elsewhere an evaluation would train a judge."""
    own = {"env_id": f"LEASE-{env}", "steps": 20} | ({} if env == "hop" else {"eval_episodes": 0})
    return agent.train(agent.Args(**SMALL | own | options))


def weights(result):
    state = torch.load(Path(result["folder"]) / "checkpoint.pt", weights_only=True)
    return torch.cat([tensor.flatten() for tensor in state["parts"]["networks"].values()])


def test_batches_are_scaled_and_reach_the_first_and_last_row(builds):
    stored = load_build("toy")
    data = TrainingData(load_training_set("LEASE-toy"), torch.device("cpu"))
    sampler = iql.Sampler(data, iql.Args(episode_weighting=False))
    sampler.set_rewards(data.training_set.rewards())
    batch = sampler.batch(torch.linspace(0, iql.DRAWS - 1, len(stored.data), dtype=float).long())
    np.testing.assert_allclose(data.raw_actions(batch.actions), stored.data.actions, atol=1e-5)
    np.testing.assert_array_equal(batch.continues, ~stored.data.terminations)
    np.testing.assert_array_equal(
        batch.next_observations, data.standardise(stored.data.next_observations)
    )
    assert (batch.actions.min(), batch.actions.max()) == (-1, 1)
    assert batch.observations.std(0).tolist() == pytest.approx([1, 1], abs=0.01)


@pytest.mark.parametrize(
    "agent", [iql, pytest.param(cql, marks=pytest.mark.slow)], ids=["iql", "cql"]
)
@pytest.mark.parametrize("weighting", [True, False], ids=["weighting", "critics alone"])
def test_the_labels_steer_the_policy(agent, weighting, tmp_path):
    arrays, pushes = toy.logs(), []
    own = {"inverse_temperature": 10} if agent is iql else {"cloning_weight": 0, "cql_weight": 0.1}
    for reverse in (False, True):
        labels = toy.write_labels(tmp_path / "labels.csv", arrays, reverse=reverse)
        lease_envs.build(name := f"taught-{reverse}", arrays, labels, **toy.QUICK)
        options = {} if weighting else {"episode_weighting": False, "target_rate": 0.1, **own}
        policy = load_policy(train(agent, name, steps=500, **options)["folder"])
        pushes.append(policy(np.float32([1000, 1000]))[1])
    assert pushes[0] > 2.8 and pushes[1] < 2.2


@both
@pytest.mark.parametrize("stop", [3, 5, 6], ids=["before", "at", "after"])
def test_a_run_resumed_around_the_reward_update_equals_an_unbroken_one(builds, agent, stop):
    whole = train(agent, "toy-paper", refine=True)
    part = train(agent, "toy-paper", refine=True, stop_after=stop)
    assert (part["step"], part["refinement"] is not None) == (stop, stop >= 5)
    resumed = agent.train(flags.parse(agent.AGENT, agent.PRESETS, ["--resume", part["folder"]]))
    assert torch.equal(weights(whole), weights(resumed))
    assert resumed["refinement"] == whole["refinement"] and whole["refinement"]["pairs_kept"] > 0


@both
def test_refining_changes_nothing_until_the_update(builds, agent):
    lease_envs.build("unrefined", toy.logs(), **toy.PAPER | {"refinement": "fewer"})
    lease_envs.build("refinable", toy.logs(), **toy.PAPER)
    for stop, same in ((5, True), (6, False)):
        plain = train(agent, "unrefined", stop_after=stop)
        refining = train(agent, "refinable", stop_after=stop, refine=True)
        assert torch.equal(weights(plain), weights(refining)) == same


def test_a_run_can_choose_another_selection_than_its_builds():
    lease_envs.build("plain", toy.logs(), **toy.PAPER | {"refinement": "fewer"})
    options = {"refine": True, "min_confidence": 1.0}  # No pair is this confident.
    assert train(iql, "plain", **options)["refinement"] is None
    record = train(iql, "plain", **options, refinement="fresh")["refinement"]
    assert record["pairs_kept"] == record["pairs_made"] - record["pairs_dropped"] > 0


def test_a_refined_reward_is_saved_as_a_build(builds):
    result = train(iql, "toy-paper", refine=True, save_build="tuned")
    record = load_build("tuned").manifest["results"]["refinement"]
    assert record["pairs_kept"] == result["refinement"]["pairs_kept"]
    assert train(iql, "tuned")["build"]["fingerprint"] != result["build"]["fingerprint"]


@both
@pytest.mark.slow
def test_a_script_run_logs_saves_and_prints_the_score_last(builds, agent):
    command = [sys.executable, ROOT / f"lease_agents/{agent.AGENT}.py", "--env-id", "LEASE-hop"]
    command += toy.flags(SMALL | {"steps": 20, "eval_every": 10, "run_folder": "run"})
    lines = subprocess.check_output(command, text=True).splitlines()
    result = json.loads(Path("run/result.json").read_text())
    assert "not cross-validated" in lines[0]
    assert "source bundled" in lines[1] and "transform positive" in lines[2]
    assert lines[-1] == f"Normalised score: {result['score']:.1f}"
    assert result["score"] == pytest.approx(100 * (result["return"] + 20.272305) / 3254.572305)
    assert result["build"]["transform"] == load_build("hop").manifest["transforms"]["selected"]
    logs = EventAccumulator("run").Reload()
    assert [event.step for event in logs.Scalars("eval/score")] == [10, 20]
    assert len(logs.Scalars("train/critic_loss")) == 4
    again = subprocess.run(command, text=True, capture_output=True)
    assert (
        again.returncode == 1 and "--resume run" in again.stderr and "Traceback" not in again.stderr
    )


@both
def test_a_policy_reloaded_in_a_new_process_acts_as_the_network_did(builds, agent):
    folder, states = train(agent, precision="float32")["folder"], [[1000.5, 999], [1002, 1001]]
    networks = agent.Agent(2, 2, agent.Args(**SMALL, precision="float32"))
    networks.load_state_dict(torch.load(f"{folder}/checkpoint.pt")["parts"]["networks"])
    data = TrainingData(load_training_set("LEASE-toy"), torch.device("cpu"))
    outputs = networks.actor(data.standardise(np.array(states)))[0, :, :2].tanh().detach()
    code = f"import lease_envs; print(lease_envs.load_policy({folder!r})({states}).tolist())"
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    np.testing.assert_allclose(loaded, 2.5 + 2.5 * outputs, atol=1e-4)


def test_any_minari_dataset_trains_and_reports_raw_returns_without_references(capsys):
    env, episodes = gymnasium.make("Pendulum-v1"), list(toy.episodes_of(toy.logs(3)))
    for episode in episodes:
        episode["observations"] = episode["observations"][:, [0, 1, 1]] - 1000
        episode["actions"] = episode["actions"][:, :1] - 2.5
    name = toy.write_minari(
        "any/swing-v0", episodes, env.observation_space, env.action_space, env.spec
    )
    result = train(iql, env_id=None, dataset_id=name, eval_episodes=2)
    assert result["score"] is None and -2000 < result["return"] < 0
    assert capsys.readouterr().out.splitlines()[-1] == f"Mean return: {result['return']:.1f}"
    with pytest.raises(LeaseError, match="--refine needs a build"):
        train(iql, env_id=None, dataset_id=name, refine=True)


def test_control_runs_ignore_the_labels_and_say_so(builds, capsys):
    for name, rate in (("right", 0), ("wrong", 1)):
        lease_envs.build(name, toy.logs(), mistake_rate=rate, **toy.TINY)
    found = []
    for control in (None, "constant", "true", "random"):
        first, second = (weights(train(iql, name, control=control)) for name in ("right", "wrong"))
        assert torch.equal(first, second) == (control is not None)
        assert (f"control run on the {control} reward" in capsys.readouterr().out) == bool(control)
        found.append(tuple(first.tolist()))
    assert len(set(found)) == 4


def test_the_true_reward_control_is_on_the_learned_rewards_scale(builds):
    rewards = load_training_set("LEASE-hop").rewards("true")
    assert np.quantile(rewards, [0.01, 0.99]) == pytest.approx([0.5, 1.5], abs=0.01)
    built = load_build("hop")
    assert np.corrcoef(rewards, built.true_rewards[built.data.complete])[0, 1] > 0.9999


def test_a_learned_env_is_never_used_for_scores(builds):
    assert train(iql, eval_episodes=1)["return"] is None


def test_the_final_score_is_the_mean_of_the_last_evaluations(builds):
    result = train(iql, "hop", eval_every=5, final_evaluations=2)
    assert result["score"] == np.mean([e["score"] for e in result["evaluations"][2:]])


def test_weights_and_biases_gets_the_metrics(builds, monkeypatch):
    logged, ids = {}, []
    fake = types.SimpleNamespace(
        init=lambda id, **_: ids.append(id),
        log=lambda values, step: logged.update({step: values}),
        finish=dict,
    )
    monkeypatch.setitem(sys.modules, "wandb", fake)
    folder = train(iql, wandb_project="trial", stop_after=10)["folder"]
    train(iql, wandb_project="trial", resume=folder)
    assert len(ids) == 2 and len({*ids}) == 1
    assert list(logged) == [5, 10, 15, 20] and "train/value_loss" in logged[20]


def test_flags_override_a_preset():
    args = flags.parse("cql", cql.PRESETS, ["--preset", "paper", "--steps", "7", "--no-refine"])
    assert args == replace(cql.PRESETS["paper"], steps=7, refine=False)
    assert (args.hidden_layers, args.actor_learning_rate, args.cql_weight) == (3, 1e-4, 5)
    assert not args.episode_weighting and cql.Args().episode_weighting


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_id": None}, "exactly one of"),
        ({"env_id": "Hopper-v5"}, "not a LEASE env id"),
        ({"env_id": "LEASE-hoper-medium"}, "Did you mean 'hopper-medium'"),
        ({"env_id": None, "dataset_id": "lease/none-v0"}, "lease export"),
        ({"steps": 0}, "--steps is 0"),
        ({"discount": 1.5}, "--discount is 1.5. It must be less than or equal to 1"),
        ({"device": "abacus"}, "--device abacus"),
        ({"save_build": "new"}, "Add --refine"),
        ({"save_build": "toy", "refine": True}, "is taken"),
        ({"resume": Path("nowhere")}, "missing, damaged"),
        ({"eval_env_id": "Pendulum-v1", "eval_episodes": 1}, "holds 3 values"),
        ({"critic_learning_rate": 1e30}, "diverged"),
    ],
)
def test_bad_runs_are_refused(builds, options, message):
    with pytest.raises(LeaseError, match=message):
        train(iql, **options)


def test_a_run_resumes_only_as_itself(builds):
    folder = Path(train(iql, stop_after=5)["folder"])
    with pytest.raises(LeaseError, match="started with --seed 0"):
        train(iql, resume=folder, seed=1)
    with pytest.raises(LeaseError, match="holds a run of iql"):
        train(cql, resume=folder)
    lease_envs.build("toy", toy.logs(cliff=toy.CLIFF), replace=True, num_labels=20, **toy.TINY)
    with pytest.raises(LeaseError, match="fingerprints differ"):
        train(iql, resume=folder)


def test_two_agents_cannot_share_a_folder(builds):
    with (
        RunFolder.claim(Path("my run"), None, ""),
        pytest.raises(LeaseError, match="Another process"),
    ):
        train(iql, run_folder="my run")
    assert train(iql, run_folder="my run")["step"] == 20
    with pytest.raises(LeaseError, match="--resume 'my run'"):
        train(iql, run_folder="my run")


def test_the_two_files_stay_alike_where_the_algorithms_agree():
    assert inspect.getsource(iql.bellman_loss) == inspect.getsource(cql.bellman_loss)
    assert inspect.getsource(iql.EnsembleMLP.__init__) == inspect.getsource(
        cql.EnsembleMLP.__init__
    )
    assert inspect.getsource(iql.Sampler) == inspect.getsource(cql.Sampler)
    lines = inspect.getsource(iql.train).splitlines()
    assert [line for line in lines if "expectile" not in line] == inspect.getsource(
        cql.train
    ).splitlines()
