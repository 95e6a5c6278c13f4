import os
import pickle

import numpy as np
import pytest

from lease_envs import LeaseError, load_dataset, load_preferences
from lease_envs.feedback.published_labels import indexed_rows
from tests.conftest import DOOR_CROWD


def test_rows_are_numbered_as_d4rl_filters_them():
    rows = np.arange(12)
    flags = {"terminals": np.isin(rows, [2, 8]), "timeouts": np.isin(rows, [5, 8])}
    data = load_dataset({"observations": rows, "actions": np.zeros(12), **flags})
    assert indexed_rows(data).tolist() == [0, 1, 2, 3, 4, 6, 7, 9, 10]


def test_true_returns_reproduce_all_scripted_door_labels(shared):
    data = load_dataset(shared / "recorded/door-human.hdf5")
    folder = shared / "uni-rlhf/generated_fake_labels/door-human-v1_fake_labels"
    pairs = load_preferences(folder, data)
    first, second = (data.rewards[rows].sum(axis=1) for rows in (pairs.first, pairs.second))
    assert len(pairs) == 2000
    np.testing.assert_array_equal((np.sign(second - first) + 1) / 2, pairs.labels)


def test_the_door_crowd_fits_the_minari_copy_too(shared, door_minari):
    data = load_dataset(shared / "recorded/door-human.hdf5")
    pairs = load_preferences(shared / DOOR_CROWD, data)
    assert pairs == load_preferences(shared / DOOR_CROWD, load_dataset(door_minari))
    assert (pairs.labels == 0.5).sum() == 152
    test = pairs[-200:][pairs.labels[-200:] != 0.5]
    second_wins = data.rewards[test.second].sum(axis=1) > data.rewards[test.first].sum(axis=1)
    assert (len(test), (second_wins == test.labels).sum()) == (176, 156)


@pytest.mark.parametrize(
    ("labels", "dataset"),
    [
        ("door-human-v1", "recorded/door-expert.hdf5"),
        ("door-human-v1", "d4rl-slices/door-human-v1.hdf5"),
        ("hammer-human-v1", "recorded/door-human.hdf5"),
        ("hopper-medium-v2", "d4rl-slices/hopper_medium-v2.hdf5"),
    ],
)
def test_published_labels_are_refused_on_other_data(shared, labels, dataset):
    folder = shared / f"uni-rlhf/crowdsource_human_labels/{labels}_human_labels"
    with pytest.raises(LeaseError, match=f"given on D4RL's {labels[:-3]} file"):
        load_preferences(folder, load_dataset(shared / dataset))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made-by-pickle",)


@pytest.mark.parametrize(
    ("labels", "message"),
    [(MakesAFolder(), "not allowed"), (np.array([0, 7]), "cannot be"), (None, "not one Uni-RLHF")],
)
def test_odd_folders_are_refused_and_run_nothing(tmp_path, labels, message):
    data = pen_shaped()
    files = {"human_label": labels, "indices_1": np.arange(2), "indices_2": np.arange(2)}
    for role, content in files.items():
        if content is not None:
            name = f"{role}_domain_adroit_env_pen-human-v1_num_2_len_50_ab.pkl"
            (tmp_path / name).write_bytes(pickle.dumps(content, protocol=4))
    with pytest.raises(LeaseError, match=message):
        load_preferences(tmp_path, data)
    assert not (tmp_path / "made-by-pickle").exists()


def pen_shaped():
    arrays = {"observations": np.zeros((5000, 45)), "actions": np.zeros((5000, 24))}
    return load_dataset(arrays | {"timeouts": np.arange(5000) % 200 == 199})


def test_preference_transformers_real_clips_each_lie_within_one_episode(shared):
    pairs = load_preferences(shared / "preference-transformer/pen-human-v1", pen_shaped())
    assert pairs.first.shape == (100, 100) and (pairs.labels == 0.5).sum() == 35
    rows = np.vstack([pairs.first, pairs.second])
    assert (rows[:, 0] // 200 == rows[:, -1] // 200).all()


@pytest.mark.parametrize(
    ("task", "message"), [("hopper-medium-expert-v2", "given on D4RL's"), ("Lift_ph", "none of")]
)
def test_preference_transformers_labels_are_refused_on_other_data(shared, task, message):
    with pytest.raises(LeaseError, match=message):
        load_preferences(shared / "preference-transformer" / task, pen_shaped())


def test_preference_transformers_folders_are_read_through_the_allow_list(tmp_path):
    (folder := tmp_path / "pen-human-v1").mkdir()
    files = {
        "indices_num3_q5": np.array([0, 199, 7, 9]),
        "indices_2_num3_q5": np.array([398, 1, 2, 9]),
        "label_human": [1, -1, 0],
    }
    for name, content in files.items():
        (folder / name).write_bytes(pickle.dumps(content, protocol=4))
    pairs = load_preferences(folder, pen_shaped())
    assert (pairs.first[:, 0].tolist(), pairs.second[0].tolist()) == (
        [0, 200, 7],
        [*range(400, 405)],
    )
    assert pairs.labels.tolist() == [1, 0.5, 0]
    (folder / "label_human").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(LeaseError, match="not allowed"):
        load_preferences(folder, pen_shaped())
    assert not (tmp_path / "made-by-pickle").exists()
