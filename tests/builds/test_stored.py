"""What a build remembers of its logs, and what it does when its files are harmed."""

import csv
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from lease_envs import LeaseError, build, cli, load_build, load_dataset, write_atomically
from lease_envs.base.files import locked
from lease_envs.builds import export
from lease_envs.builds.names import build_names, model_spec
from tests import toy
from tests.builds.test_released import ARCHIVE
from tests.data.test_readers import pictures, shades, write_lerobot

QUICK = toy.QUICK | {"dynamics_steps": 10, "cloning_steps": 5}
SCRIPTED = QUICK | {"num_labels": 10, "test_labels": 0, "segment_length": 3}
pytestmark = pytest.mark.filterwarnings("ignore::lease_envs.LeaseWarning")


def first_channel(observations, actions):
    return observations[:, 0]


def zero_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: -(half := len(content) // 3)] + bytes(half))


def test_names_rate_and_video_reach_the_build_and_its_dataset(tmp_path):
    logs = write_lerobot(tmp_path / "robot", "v2.1")
    data = build("robot", logs, teacher=first_channel, **SCRIPTED).data
    for found in (data, load_dataset("lease/robot-v0")):
        assert (found.input_names, found.rate) == (("state.x", "state.y", "action.x"), 30)
        assert found.channels.keys == {"observation.state": (2,)}
    assert shades(data.frames("top", [13, 14])) == [13, 14] and data.source_numbers(13) == (5, 3)
    assert str(tmp_path) not in (tmp_path / "minari/lease/robot-v0/data/metadata.json").read_text()
    moved = logs.rename(tmp_path / "moved")
    with pytest.raises(LeaseError, match="no longer at"):
        load_build("robot").data.frames("top", [0])
    again = build("robot", moved, teacher=first_channel, action_names="push", **SCRIPTED)
    assert shades(again.data.frames("top", [29])) == [29]
    assert load_dataset("lease/robot-v0").action_names == ("push",)
    (moved / "data/chunk-000/episode_000004.parquet").unlink()
    with pytest.raises(LeaseError, match="have changed"):
        load_build("robot").data.frames("top", [0])


def test_a_minari_datasets_pictures_are_a_camera_of_its_build():
    episodes = list(toy.episodes_of(toy.logs(3, 5)))
    for index, episode in enumerate(episodes):
        seen = {"eye": pictures(6 * index + np.arange(6)), "place": episode["observations"]}
        episode["observations"] = seen
    parts = {"eye": spaces.Box(0, 255, (64, 64, 3), np.uint8), "place": spaces.Box(0, 2e3, (2,))}
    data = build("eye", toy.write_minari("eye-v0", episodes, spaces.Dict(parts)), **SCRIPTED).data
    assert data.observation_names == ("place[0]", "place[1]")
    assert shades(data.frames("eye", [4, 5])) == [4, 6]


def test_rewards_go_out_under_the_sources_numbers_and_names_stay_text():
    values = np.arange(40.0)
    values[3:8] = np.nan
    frame = pd.DataFrame(
        {"episode": ["=1+1"] * 20 + ["b"] * 20, "obs": values, "action": values % 3}
    )
    frame.to_csv("logs.csv", index=False)
    built = build("plant", "logs.csv", teacher=first_channel, **SCRIPTED)
    for name in ("out.csv", "out.parquet"):
        cli.main(["export", "plant", "--rewards", name])
    out, kept = pd.read_parquet("out.parquet"), frame.dropna()
    assert (out["episode"].tolist(), out["step"].tolist()) == (
        [*kept["episode"]],
        [*kept.index % 20],
    )
    np.testing.assert_allclose(out["reward"], built.reward(kept[["obs"]], kept[["action"]]))
    assert (out["uncertainty"] > 0).all()
    assert out["episode_weight"].iloc[-1] > out["episode_weight"].iloc[5]
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert rows[0]["episode"] == "'=1+1"
    assert [np.float32(row["reward"]) for row in rows] == out["reward"].tolist()
    with pytest.raises(SystemExit, match="among the build's logs"):
        cli.main(["export", "plant", "--rewards", "logs.csv"])


def test_discrete_actions_are_exported_as_integers():
    arrays = toy.logs(5) | {"actions": np.arange(200) % 3}
    built = build("pick", arrays, action_names=["left", "stay", "right"], **SCRIPTED)
    dataset = minari.load_dataset("lease/pick-v0")
    assert built.spaces[1] == dataset.action_space == spaces.Discrete(3)
    assert dataset[1].actions.tolist() == arrays["actions"][40:80].tolist()
    again = load_dataset(dataset)
    assert (again.fingerprint, again.action_names) == (
        built.data.fingerprint,
        ("left", "stay", "right"),
    )


@pytest.mark.parametrize("learned", [False, True])
def test_relabelling_keeps_the_simulator_and_its_scores_but_no_learned_env(learned):
    spec = model_spec("other", 40) if learned else EnvSpec("Far-v0", "not_installed:Env")
    episodes = toy.episodes_of(toy.logs(5))
    name = toy.write_minari("far-v0", episodes, spec=spec, ref_min_score=1.0, ref_max_score=9.0)
    build("again", name, **SCRIPTED)
    metadata = minari.load_dataset("lease/again-v0").storage.metadata
    assert metadata.get("eval_env_spec") == (None if learned else spec.to_json())
    assert (metadata["ref_min_score"], metadata["ref_max_score"]) == (1, 9)


def test_an_update_adds_labels_once_and_keeps_the_dynamics(tmp_path, monkeypatch):
    arrays, labels = toy.logs(10), tmp_path / "labels.csv"
    old = build("grow", arrays, toy.write_labels(labels, arrays, 15), test_labels=5, **QUICK)
    held_out, train = old.test_preferences, old.preferences
    monkeypatch.setattr("lease_envs.algorithm.fit_dynamics", lambda *_: pytest.fail())
    for count in (20, 30, 30):
        toy.write_labels(labels, arrays, count)
        cli.main(["build", "grow", "--update", "--labels", "labels.csv"])
        new = load_build("grow")
        assert (len(new.preferences), new.test_preferences) == (count - 5, held_out)
        assert new.preferences[:10] == train and new.manifest["label_files"] == [str(labels)]
    assert minari.load_dataset("lease/grow-v0").storage.metadata["lease"]["labels"]["count"] == 25
    with pytest.raises(SystemExit, match="cannot apply --seed"):
        cli.main(["build", "grow", "--update", "--labels", "labels.csv", "--seed", "2"])


def test_zeroed_dynamics_are_noticed_and_not_passed_on():
    expected = (built := build("a", toy.logs(5), **SCRIPTED)).dynamics.weights[1]
    zero_half(built.folder / "dynamics.safetensors")
    with pytest.raises(LeaseError, match=r"damaged.*dynamics.*not those that were stored"):
        build("a", toy.logs(5), **SCRIPTED)
    np.testing.assert_array_equal(build("b", toy.logs(5), **SCRIPTED).dynamics.weights[1], expected)
    mended = build("a", toy.logs(5), replace=True, **SCRIPTED)
    np.testing.assert_array_equal(mended.dynamics.weights[1], expected)


@pytest.mark.parametrize("stem", ["dynamics", "reward_selected", "transitions", "labels"])
def test_a_released_build_is_checked_through_its_fingerprints(tmp_path, stem):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    (built := load_build("old-toy")).verify()
    zero_half(built.folder / f"{stem}.safetensors")
    with pytest.raises(LeaseError, match="not those that were stored"):
        built.arrays(stem)


def test_an_edited_manifest_harms_only_its_own_build():
    built = build("a", toy.logs(5), **SCRIPTED)
    known = built.manifest
    edits = [{"max_episode_steps": "9"}, {"files": []}, {"task": "pen-human"}, {"results": {}}]
    edits += [{"settings": known["settings"] | {"seed": -1}}, {"format": None}]
    edits += [{"transforms": known["transforms"] | {"selected": {"scale": -1.0, "offset": 0.0}}}]
    for content in [[], *(known | edit for edit in edits)]:
        (built.folder / "manifest.json").write_text(json.dumps(content))
        with pytest.raises(LeaseError, match="a is damaged"):
            load_build("a")
    build("b", toy.logs(5), **SCRIPTED)


def test_a_build_that_was_replaced_while_open_says_so():
    old = build("a", toy.logs(5), **SCRIPTED)
    build("a", toy.logs(5), replace=True, seed=1, **SCRIPTED)
    with pytest.raises(LeaseError, match="was replaced while"):
        _ = old.preferences


def test_building_again_mends_a_stale_truncated_or_zeroed_dataset(tmp_path):
    folder = tmp_path / "minari/lease/a-v0/data"
    build("a", toy.logs(5), seed=1, **SCRIPTED)
    shutil.copytree(folder, "stale")
    build("a", toy.logs(5), replace=True, **SCRIPTED)
    expected, file = load_dataset("lease/a-v0").rewards, folder / "main_data.hdf5"
    for harm in (zero_half, lambda path: os.truncate(path, 5000)):
        harm(file)
        with pytest.raises(LeaseError, match="truncated or damaged"):
            load_dataset("lease/a-v0")
        build("a", toy.logs(5), **SCRIPTED)
        np.testing.assert_array_equal(load_dataset("lease/a-v0").rewards, expected)
    shutil.copytree("stale", folder, dirs_exist_ok=True)
    build("a", toy.logs(5), **SCRIPTED)
    np.testing.assert_array_equal(load_dataset("lease/a-v0").rewards, expected)


FULL = """
import resource, sys
from lease_envs import LeaseError, load_build
from lease_envs.builds import export, store
built = load_build("a")
files = {stem: built.arrays(stem) for stem in built.manifest["files"]}
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
for write in (lambda: store.write_build("b", built.manifest, files), lambda: export.export_dataset(built, True)):
    try: write()
    except LeaseError as error: print(error)
"""  # noqa: E501


def test_a_write_that_runs_out_of_room_is_explained_and_leaves_no_draft(tmp_path):
    build("a", toy.logs(), **SCRIPTED)
    result = subprocess.run([sys.executable, "-c", FULL], capture_output=True, text=True)
    assert (result.stdout.count("the disk is full"), result.stderr, result.returncode) == (2, "", 0)
    assert build_names() == ["a"] and not list(tmp_path.rglob("*.draft"))
    assert len(load_dataset("lease/a-v0")) == 1600
    size = (tmp_path / "minari/lease/a-v0/data/main_data.hdf5").stat().st_size
    assert size < export._size(load_build("a")) < 2 * size


def test_a_rewritten_file_keeps_its_permissions_and_outwaits_a_windows_reader(
    tmp_path, monkeypatch
):
    (path := tmp_path / "labels.csv").touch(0o600)
    replace, busy = Path.replace, [True, True]

    def windows(draft, target):
        if busy and busy.pop():
            raise PermissionError
        return replace(draft, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", windows)
        patch.setattr(sys, "platform", "win32")
        write_atomically(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)
    assert list(tmp_path.iterdir()) == [path]


def test_a_lock_can_refuse_in_place_of_waiting(tmp_path):
    refused = pytest.raises(LeaseError, match="Another process")
    with locked(tmp_path / "run"), refused, locked(tmp_path / "run", wait=False):
        pass
