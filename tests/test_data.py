import h5py
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from minari.storage import get_dataset_path

from lease_envs import LeaseError, LeaseWarning, load_dataset
from lease_envs.data.transitions import MAX_STEPS
from tests import toy

FIELDS = ("observations", "actions", "next_observations", "terminations", "truncations", "rewards")


def test_every_route_gives_the_same_arrays(tmp_path):
    arrays = toy.logs(8, cliff=toy.CLIFF)
    np.savez_compressed(tmp_path / "logs.npz", **arrays)
    minari_id = toy.write_minari("toy/logs-v0", toy.episodes_of(arrays))
    expected = arrays | {"terminations": arrays["terminals"], "truncations": arrays["timeouts"]}
    assert arrays["terminals"].any() and arrays["timeouts"].any()
    routes = [toy.write_hdf5(tmp_path / "logs.hdf5", arrays), "logs.npz", arrays, minari_id]
    for route in [*routes, get_dataset_path(minari_id), toy.without(expected, "terminals")]:
        data = load_dataset(route)
        for field in FIELDS:
            np.testing.assert_array_equal(getattr(data, field), expected[field])


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=8))
def test_no_successor_comes_from_the_next_episode(episodes):
    values = np.concatenate([100 * i + np.arange(n) for i, (n, _) in enumerate(episodes)])
    last = np.concatenate([np.arange(n) == n - 1 for n, _ in episodes])
    fell = np.concatenate([np.full(n, fell) for n, fell in episodes])
    flags = {"terminals": last & fell, "timeouts": last & ~fell}
    data = load_dataset({"observations": values, "actions": np.zeros(len(values)), **flags})
    assert data.episode_lengths.tolist() == [n for n, _ in episodes]
    assert (data.next_observations - data.observations).ravel().tolist() == (~last).tolist()
    assert data.has_next.tolist() == (~last).tolist()
    assert [data.locate(row) for row in range(len(data))] == [divmod(v, 100) for v in values]


def test_an_unflagged_last_episode_and_column_flags_are_read():
    arrays = toy.logs(2, 5)
    arrays["timeouts"][-1] = False
    data = load_dataset({k: v[:, None] if v.ndim == 1 else v for k, v in arrays.items()})
    assert data.episode_lengths.tolist() == [5, 5]
    assert data.rewards.shape == (10,)


def test_episodes_are_cut_where_stored_successors_jump():
    arrays = toy.logs(3, 5)
    assert load_dataset(toy.without(arrays, "timeouts")).episode_lengths.tolist() == [5, 5, 5]
    arrays["timeouts"][4] = False
    with pytest.warns(LeaseWarning, match="first: 4"):
        assert load_dataset(arrays).episode_lengths.tolist() == [5, 5, 5]


def test_rewards_are_optional():
    arrays = toy.logs(2)
    assert load_dataset(toy.without(arrays, "rewards")).rewards is None
    blank = toy.episodes_of(arrays | {"rewards": arrays["rewards"] * np.nan})
    assert load_dataset(toy.write_minari("blank-v0", blank)).rewards is None


def test_action_bounds_are_declared_or_derived():
    arrays = toy.logs(2) | {"actions": np.tile([[1.0, 7.0], [2.0, 7.0]], (40, 1))}
    data = load_dataset(arrays)
    assert (data.action_low[0], data.action_high[0]) == (1, 2)
    assert data.action_low[1] < 7 < data.action_high[1]
    data = load_dataset(arrays | {"action_low": -3, "action_high": [9, 8]})
    assert (data.action_low.tolist(), data.action_high.tolist()) == ([-3, -3], [9, 8])


def test_dict_observations_are_joined_in_key_order():
    episodes = list(toy.episodes_of(arrays := toy.logs(3)))
    for episode in episodes:
        both = episode["observations"]
        episode["observations"] = {"b": both[:, 1:], "a": both[:, :1]}
    part = spaces.Box(-np.inf, np.inf, (1,))
    name = toy.write_minari("dict-v0", episodes, spaces.Dict([("b", part), ("a", part)]))
    np.testing.assert_array_equal(load_dataset(name).next_observations, arrays["next_observations"])


def spoil(key, value):
    arrays = toy.logs(3, 5)
    arrays[key] = arrays[key].astype(float)
    arrays[key][7] = value
    return arrays


GOOD = toy.logs(3, 5)
BARE = toy.without(GOOD, "next_observations")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (spoil("observations", np.nan), "observations of episode 1 hold NaN.* step 2"),
        (spoil("actions", np.inf), "actions of episode 1"),
        (spoil("terminals", 0.5), "holds 0.5 in row 7"),
        (GOOD | {"actions": GOOD["actions"][:-1]}, "Mismatched lengths: 'actions'"),
        (GOOD | {"timeouts": GOOD["timeouts"][1:]}, "Mismatched lengths: 'timeouts'"),
        (GOOD | {"actions": np.ones((15, 2), int)}, "--action-type continuous"),
        (BARE | {"observations": np.zeros((15, 8, 8, 3), np.uint8)}, "images"),
        (BARE | {"observations": np.zeros((15, 600))}, "limits are 512"),
        (GOOD | {"actions": np.full(15, b"left")}, "not an array of numbers"),
        ({key: value[:0] for key, value in GOOD.items()}, "empty"),
        (toy.without(GOOD, "actions"), "no column or array named 'actions'.*hold .*'rewards'"),
        (toy.without(GOOD, "terminals", "timeouts", "next_observations"), "where episodes end"),
    ],
)
def test_bad_arrays_are_refused_by_every_route(arrays, message, tmp_path):
    np.savez(tmp_path / "bad.npz", **arrays)
    for route in (arrays, tmp_path / "bad.npz", toy.write_hdf5(tmp_path / "bad.h5", arrays)):
        with pytest.raises(LeaseError, match=message):
            load_dataset(route)


def test_truncated_and_missing_files_are_refused(tmp_path):
    np.savez(tmp_path / "logs.npz", **GOOD)
    folder = get_dataset_path(toy.write_minari("cut-v0", toy.episodes_of(GOOD)))
    files = [tmp_path / "logs.npz", toy.write_hdf5(tmp_path / "logs.hdf5", GOOD)]
    for path in [*files, folder / "data" / "main_data.hdf5"]:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    for route in [*files, "cut-v0"]:
        with pytest.raises(LeaseError, match="truncated"):
            load_dataset(route)
    with pytest.raises(LeaseError, match=r"no file or folder nothing\.hdf5"):
        load_dataset("nothing.hdf5")


def test_a_file_past_the_limit_is_refused_from_its_shapes(tmp_path):
    with h5py.File(tmp_path / "huge.hdf5", "w") as file:  # Far too large to read.
        for key in ("observations", "actions", "timeouts"):
            file.create_dataset(key, (10**6 * MAX_STEPS, 1), "f4", chunks=(1024, 1))
    with pytest.raises(LeaseError, match="the limit at this width is 20,000,000"):
        load_dataset(tmp_path / "huge.hdf5")


def test_a_minari_episode_without_its_last_observation_is_named():
    episodes = list(toy.episodes_of(toy.logs(5)))
    episodes[3]["observations"] = episodes[3]["observations"][:-1]
    with pytest.raises(LeaseError, match=r"episode 3 .* need 41 observations"):
        load_dataset(toy.write_minari("short-v0", episodes))


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (None, spaces.MultiDiscrete([3, 2]), "only a Box of one dimension"),
        (spaces.Box(0, 255, (32, 32, 3), np.uint8), None, "images"),
        (spaces.Discrete(4), None, "only a Box or a Dict"),
        (None, None, "empty"),
    ],
)
def test_unsupported_minari_datasets_are_refused(observations, actions, message):
    with pytest.raises(LeaseError, match=message):
        load_dataset(toy.write_minari("odd-v0", [], observations, actions))


def test_the_real_door_data_reads_alike_from_minari_and_hdf5(shared, door_minari):
    first, second = load_dataset(door_minari), load_dataset(shared / "recorded/door-human.hdf5")
    assert (len(first), len(first.episode_lengths)) == (6729, 25)
    np.testing.assert_array_equal(first.observations, second.observations)
    np.testing.assert_array_equal(first.truncations, second.truncations)
