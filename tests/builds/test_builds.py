"""The store, the exported dataset and the command line."""

import json
import shutil
import subprocess
import sys

import gymnasium
import minari
import numpy as np
import pytest

from lease_envs import LeaseError, ModelEnv, build, cli, load_training_set
from lease_envs.builds import making
from lease_envs.builds.build import load_build
from lease_envs.builds.names import build_names
from lease_envs.settings import PRESETS
from tests import toy

TINY_FLAGS = toy.flags(toy.TINY)


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(making, "learn", lambda *_, **__: pytest.fail("training began"))


@pytest.fixture
def lease(capsys):
    def run(*arguments):
        cli.main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("model", ["bayesian", "paper"])
def test_removing_the_sources_rewards_changes_nothing_that_is_learned(tmp_path, model):
    arrays = toy.logs(cliff=toy.CLIFF)
    labels = toy.write_labels(tmp_path / "labels.csv", arrays)
    first = build("with", arrays, labels, model=model, **toy.TINY)
    first.folder.rename(aside := tmp_path / "aside")  # Or the second would reuse its dynamics.
    second = build("without", toy.without(arrays, "rewards"), labels, model=model, **toy.TINY)
    differing = [
        path.name
        for path in aside.iterdir()
        if not (other := second.folder / path.name).exists()
        or other.read_bytes() != path.read_bytes()
    ]
    # The order of a guide's metadata is random.
    assert {*differing} - {"guide.safetensors"} == {"manifest.json", "true_rewards.safetensors"}
    np.testing.assert_equal(first.guide.layers, second.guide.layers)
    assert first.fingerprint == second.fingerprint
    assert first.manifest["results"].pop("true_reward_correlation")["selected"] > 0.8
    assert first.manifest["results"] == second.manifest["results"]
    for a, b in zip(
        *(minari.load_dataset(f"lease/{n}-v0") for n in ("with", "without")), strict=True
    ):
        np.testing.assert_array_equal(a.rewards, b.rewards)
        assert not a.infos


def test_the_same_inputs_reuse_a_build_and_others_are_refused(builds, no_training):
    arrays = toy.logs(cliff=toy.CLIFF)
    recipe = toy.TINY | {"folds": 3, "ends": "failure"}
    with pytest.raises(LeaseError, match=r"other inputs \(why episodes end"):
        build("toy", arrays, **recipe | {"ends": "success"})
    assert build("toy", arrays, **recipe).fingerprint == load_build("toy").fingerprint
    with pytest.raises(LeaseError, match=r"other inputs \(labels, --num-labels\).*--replace"):
        build("toy", arrays, num_labels=50, **recipe)


def test_replace_keeps_the_dynamics_and_stale_datasets_are_errors(
    builds, monkeypatch, tmp_path, lease
):
    old, stale = load_build("toy"), minari.load_dataset("lease/toy-v0")
    weights, exported = old.dynamics.weights[1], tmp_path / "minari/lease/toy-v0"
    shutil.copytree(exported, tmp_path / "stale")
    monkeypatch.setattr(
        "lease_envs.algorithm.fit_dynamics", lambda *_: pytest.fail("dynamics retrained")
    )
    new = build("toy", toy.logs(cliff=toy.CLIFF), replace=True, seed=1, **toy.TINY)
    np.testing.assert_array_equal(new.dynamics.weights[1], weights)
    with pytest.raises(LeaseError, match="fingerprints differ"):
        stale.recover_environment()
    shutil.copytree(tmp_path / "stale", exported, dirs_exist_ok=True)
    for ids in (("LEASE-toy", None), (None, "lease/toy-v0")):
        with pytest.raises(LeaseError, match="lease export toy"):
            load_training_set(*ids)
    lease("export", "toy")
    assert load_training_set("LEASE-toy", None).provenance["fingerprint"] == new.fingerprint


def test_a_failed_replacement_loses_nothing(builds, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    before = load_build("toy").fingerprint
    monkeypatch.setattr("lease_envs.builds.store.save_file", full_disk)
    with pytest.raises(LeaseError, match="disk is full"):
        build("toy", toy.logs(), replace=True, **toy.TINY)
    assert ModelEnv("toy", fingerprint=before).reset()[0].shape == (2,)


def test_plain_minari_reads_the_dataset_and_recovers_both_envs(builds):
    code = """
import json, sys, minari, numpy
dataset = minari.load_dataset("lease/hop-v0")
last, alone = dataset[dataset.total_episodes - 1], "lease_envs" not in sys.modules
envs = [type(dataset.recover_environment(flag).unwrapped).__name__ for flag in (False, True)]
score = minari.get_normalized_score(dataset, numpy.array([3234.3])).item()
source = dataset.storage.metadata["lease"]["source"]
print(json.dumps([alone, envs, score, source, last.observations.tolist(), last.rewards.tolist()]))
"""
    *facts, observations, rewards = json.loads(
        subprocess.check_output([sys.executable, "-c", code])
    )
    assert facts == [True, ["ModelEnv", "Hopper"], 1, "bundled"]
    stored = load_build("hop")
    data, rows = stored.data, slice(stored.data.episode_starts[-1], None)
    np.testing.assert_array_equal(observations[:-1], data.observations[rows])
    np.testing.assert_array_equal(observations[1:], data.next_observations[rows])
    np.testing.assert_allclose(
        rewards, stored.reward(data.observations[rows], data.actions[rows]), atol=1e-5
    )
    assert set(minari.list_local_datasets()) == {
        "lease/hop-v0",
        "lease/toy-v0",
        "lease/toy-paper-v0",
    }


def test_a_cut_off_step_without_a_successor_is_not_exported():
    arrays = toy.without(toy.logs(20, cliff=toy.CLIFF), "next_observations")
    build("short", arrays, **toy.QUICK)
    dataset = minari.load_dataset("lease/short-v0")
    assert dataset.total_steps == len(arrays["actions"]) - arrays["timeouts"].sum()
    assert sum(episode.terminations[-1] for episode in dataset) == arrays["terminals"].sum()
    for episode in dataset:
        assert abs(np.diff(episode.observations, axis=0)).max() < 0.3
        assert episode.truncations[-1] != episode.terminations[-1]


def test_a_build_moves_by_copying_its_folder(builds, tmp_path, monkeypatch, lease):
    old = load_build("toy")
    expected = minari.load_dataset("lease/toy-v0")[7].rewards
    shutil.copytree(old.folder, tmp_path / "other/builds/moved")
    shutil.rmtree(tmp_path / "lease")
    monkeypatch.setenv("LEASE_HOME", str(tmp_path / "other"))
    assert "needs `lease export`" in lease("list")
    lease("export", "moved")
    dataset = minari.load_dataset("lease/moved-v0")
    np.testing.assert_array_equal(dataset[7].rewards, expected)
    assert dataset.recover_environment().reset()[0].shape == (2,)


def test_build_list_show_and_remove(tmp_path, lease):
    arrays = toy.without(toy.logs(), "rewards")
    logs, labels = toy.write_hdf5(tmp_path / "logs.h5", arrays), tmp_path / "labels.csv"
    toy.write_labels(labels, toy.logs())
    inputs = ["--dataset", logs, "--labels", labels, "--num-labels", 30, "--test-labels", 20]
    printed = lease("build", "mine", *inputs, *TINY_FLAGS)
    assert printed == lease("show", "mine")
    assert "own (logs.h5)" in printed and "30 with 0 ties (labels.csv)" in printed
    assert "(20 pairs)" in printed
    lines = labels.read_text().splitlines()
    held_out = load_build("mine").test_preferences
    assert held_out.first[0, 0] == 40 * int(lines[41].split(",")[0]) + int(lines[41].split(",")[1])
    assert gymnasium.make("LEASE-mine-v0").spec.max_episode_steps == 40
    rows = [line.split() for line in lease("list").splitlines()]
    assert ["mine", "-", "own", "30", "bayesian", "built"] in rows
    assert ["pen-human", "pen-human", "d4rl", "-", "-", "not", "built"] in rows
    lease("remove", "mine")
    assert not build_names() and not minari.list_local_datasets() and labels.exists()


def test_a_teacher_function_from_the_command_line(tmp_path, lease):
    (tmp_path / "wishes.py").write_text("def leftwards(obs, actions): return -obs[:, 0]")
    logs = toy.write_hdf5(tmp_path / "logs.h5", toy.logs())
    printed = lease(
        "build", "left", "--dataset", logs, "--teacher", "wishes:leftwards", *TINY_FLAGS
    )
    assert "scripted by leftwards" in printed
    low, high = load_build("left").reward([[1002, 1000], [998, 1000]], np.full((2, 2), 2.5))
    assert high - low > 0.3


def test_flags_override_the_paper_preset():
    command = cli.parse(["build", "x", "--preset", "paper", "--seed", "4"])
    assert (command.name, command.settings) == ("x", PRESETS["paper"].updated(seed=4))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build hoper-medium", "Did you mean 'hopper-medium'"),
        ("build mine --task door-humans", "Did you mean 'door-human'"),
        ("build hopper-medium --seed 1", "choose another name"),
        ("build hopper-medium --dataset logs.h5", "choose another name"),
        ("build my.robot --dataset logs.h5", "cannot name a build"),
        ("build robot-v2 --dataset logs.h5", "cannot name a build"),
        ("build ../up --dataset logs.h5", "cannot name a build"),
        ("build mine --dataset logs.h5", "too short for two segments of 50 steps"),
        ("build mine --dataset logs.h5 --task hopper-medium", "has 11 and 3"),
        ("build mine --dataset logs.h5 --source d4rl", "Pass only one"),
        ("build mine --task pen-human --source bundled", "no bundled data"),
        ("build mine --dataset logs.h5 --labels none.csv", "Cannot read labels"),
        ("build mine --dataset logs.h5 --labels ties.csv", "All 100 labels are ties"),
        ("build mine --dataset logs.h5 --labels empty.csv", "no labels to learn from"),
        (
            "build mine --dataset logs.h5 --labels ties.csv --num-labels 90 --test-labels 20",
            "too few",
        ),
        ("build mine --dataset logs.h5 --labels ties.csv --mistake-rate 0.1", "Leave them out"),
        ("build mine --dataset logs.h5 --teacher no:such", "Cannot import"),
        ("build mine --dataset logs.h5 --mistake-rate 15", "less than or equal to 1"),
        ("build mine --dataset logs.h5 --segment-length 5 --num-labels 99999999", "past the limit"),
        ("show hopper-medium", "lease build hopper-medium"),
        ("export mine", "no build or task 'mine'"),
        ("remove mine", "no build 'mine'"),
        ("biuld", "no command 'biuld'"),
    ],
)
def test_bad_commands_are_refused_before_any_training(
    tmp_path, no_training, lease, arguments, message
):
    toy.write_hdf5(tmp_path / "logs.h5", toy.logs(4))
    (tmp_path / "empty.csv").write_text(toy.HEADER)
    (tmp_path / "ties.csv").write_text(toy.HEADER + "\n0,0,1,0,5,tie" * 100)
    with pytest.raises(SystemExit, match=f"^Error: .*{message}"):
        lease(*arguments.split())
    assert not build_names()


def test_a_mistyped_setting_gets_a_suggestion():
    with pytest.raises(LeaseError, match="Did you mean 'num_labels'"):
        build("mine", toy.logs(2), n_labels=3)


def test_someone_elses_dataset_is_never_overwritten(no_training):
    toy.write_minari("lease/mine-v0", toy.episodes_of(toy.logs(2)))
    with pytest.raises(LeaseError, match="did not come from a build"):
        build("mine", toy.logs(), **toy.TINY)
    assert minari.load_dataset("lease/mine-v0").total_steps == 80


def test_newer_and_damaged_builds_are_refused_and_can_be_removed(builds, lease):
    newer, cut, broken = (load_build(name) for name in ("toy", "toy-paper", "hop"))
    (newer.folder / "manifest.json").write_text(json.dumps(newer.manifest | {"format": 99}))
    (cut.folder / "dynamics.safetensors").write_bytes(b"\x10" * 20)
    (broken.folder / "manifest.json").write_text("{")
    subprocess.run([sys.executable, "-c", "import lease_envs"], check=True)
    assert lease("list").count("unreadable") == 2
    for name, message in (("toy", "newer lease-rl"), ("toy-paper", "damaged"), ("hop", "damaged")):
        with pytest.raises(LeaseError, match=message):
            gymnasium.make(f"LEASE-{name}-v0")
        lease("remove", name)
    assert not build_names()


def test_a_second_build_on_the_same_data_takes_the_first_ones_dynamics(builds, monkeypatch):
    monkeypatch.setattr("lease_envs.algorithm.fit_dynamics", lambda *_: pytest.fail())
    other = build("other", toy.logs(cliff=toy.CLIFF), num_labels=20, **toy.TINY)
    np.testing.assert_array_equal(other.dynamics.weights[1], load_build("toy").dynamics.weights[1])
