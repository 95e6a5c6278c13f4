import json

import h5py
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from hypothesis import given
from hypothesis import strategies as st
from minari.storage import get_dataset_path

from lease_envs import TASKS, LeaseError, LeaseWarning, load_dataset
from lease_envs.builds.inputs import load_data
from lease_envs.data.observations import flatten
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


NO_NEXT = {"next_observations": None}


def same_steps(data, arrays):
    np.testing.assert_array_equal(data.observations, arrays["observations"])
    np.testing.assert_array_equal(data.terminations, arrays["terminals"])
    np.testing.assert_array_equal(data.truncations, arrays["timeouts"])


@pytest.mark.parametrize(
    "flags",
    [
        lambda fell, cut: {"terminals": fell, "truncated": cut} | NO_NEXT,
        lambda fell, cut: {"terminated": fell},
        lambda fell, cut: {"dones": fell},
        lambda fell, cut: {"dones": fell | cut, "timeouts": cut},
        lambda fell, cut: {"terminals": fell, "episode_terminals": fell | cut} | NO_NEXT,
        lambda fell, cut: {"terminals": fell, "episode_starts": np.roll(fell | cut, 1)} | NO_NEXT,
    ],
)
def test_every_usual_spelling_of_the_end_flags_is_read(flags):
    arrays = toy.logs(20, cliff=toy.CLIFF)
    given = flags(arrays["terminals"], arrays["timeouts"])
    same_steps(load_dataset(toy.without(arrays, "terminals", "timeouts") | given), arrays)


def test_dones_at_the_longest_length_are_a_time_limit():
    arrays = toy.logs(3, cliff=toy.CLIFF, seed=2)
    assert arrays["terminals"].sum() == 1
    dones = {"dones": arrays["terminals"] | arrays["timeouts"]}
    with pytest.warns(LeaseWarning, match="exactly 40 steps"):
        same_steps(load_dataset(toy.without(arrays, "terminals", "timeouts") | dones), arrays)


@pytest.mark.parametrize("dropped", [(), ("next_observations",), ("timeouts", "next_observations")])
def test_a_flag_that_stays_true_ends_one_episode(dropped):
    arrays = toy.logs(20) | {"terminals": np.arange(800) % 40 >= 35}
    with pytest.warns(LeaseWarning, match="stays true"):
        data = load_dataset(toy.without(arrays, *dropped))
    assert data.episode_lengths.tolist() == [40] * 20
    assert np.flatnonzero(data.terminations).tolist() == list(range(39, 800, 40))


def test_shifted_successors_do_not_cross_episodes():
    arrays = toy.logs(20)
    with pytest.warns(LeaseWarning, match="20 last steps"):
        data = load_dataset(arrays | {"next_observations": np.roll(arrays["observations"], -1, 0)})
    assert data.fingerprint == load_dataset(toy.without(arrays, "next_observations")).fingerprint


@pytest.mark.parametrize("key", ["observations", "next_observations"])
def test_half_precision_does_not_cut_episodes(key):
    arrays = toy.without(toy.logs(20), "timeouts")
    arrays |= {name: arrays[name] - 1000 for name in ("observations", "next_observations")}
    data = load_dataset(arrays | {key: arrays[key].astype(np.float16)})
    assert data.episode_lengths.tolist() == [40] * 20


def test_arrays_stacked_by_episode_are_read():
    arrays = toy.logs(3, 5)
    stacked = {key: values.reshape(3, 5, *values.shape[1:]) for key, values in arrays.items()}
    longer = np.concatenate([stacked["observations"], stacked["next_observations"][:, -1:]], axis=1)
    for given_arrays in (stacked, {"observations": longer, "actions": stacked["actions"]}):
        assert load_dataset(given_arrays).fingerprint == load_dataset(arrays).fingerprint
    padded = {key: stacked[key].copy() for key in ("observations", "actions")}
    padded["observations"][1, 2:] = padded["actions"][1, 2:] = 0
    with pytest.warns(LeaseWarning, match="Left out 3 of 15"):
        assert load_dataset(padded).episode_lengths.tolist() == [5, 2, 5]


def test_nan_rewards_count_as_none():
    np.savez("logs.npz", **GOOD | {"rewards": np.full(15, np.nan)})
    assert load_dataset("logs.npz").rewards is None
    with pytest.warns(LeaseWarning, match=r"1 rows \(first: 7\)"):
        assert load_dataset(spoil("rewards", 1e300)).rewards is None


RAMP = BARE | {"actions": np.linspace(-1, 2, 15)}


@pytest.mark.filterwarnings("ignore::lease_envs.LeaseWarning")
@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ((-1, 1.5), (-1, 1.5)),
        ((-1e30, 1e30), (-1, 2)),
        ((-3, np.inf), (-3, 2)),
        ((np.nan, 1), (-1, 1)),
        ((3, -3), (-1, 2)),
        ((0, 0), (-1, 2)),
    ],
)
def test_declared_limits_hold_and_odd_ones_give_way_to_the_logged_range(declared, expected):
    data = load_dataset(RAMP | dict(zip(("action_low", "action_high"), declared, strict=True)))
    assert (*data.action_low, *data.action_high) == expected
    np.testing.assert_allclose(data.actions.ravel(), RAMP["actions"].clip(*expected), atol=1e-6)


def test_clipping_warns_and_other_units_are_refused():
    with pytest.warns(LeaseWarning, match=r"'action\[0\]' runs from -1 to 2"):
        load_dataset(RAMP | {"action_low": [-1], "action_high": [1]})
    rng = np.random.default_rng(0)
    hops = BARE | {"observations": rng.random((15, 11)), "actions": rng.uniform(-200, 200, (15, 3))}
    with pytest.raises(LeaseError, match="other units"):
        load_data(TASKS["hopper-medium"], "own", hops, 1)


@pytest.mark.parametrize("value", [-9999, 1e6, 3.4e38])
def test_a_sentinel_is_named_by_channel_and_row(value):
    arrays = toy.without(toy.logs(50), "next_observations")
    arrays["observations"][1234, 1] = value
    with pytest.warns(LeaseWarning, match="'height' is .* 1 of 2,000 rows .*row 1234"):
        load_dataset(arrays, observation_names=["x", "height"])


def test_a_channel_that_float32_would_flatten_is_refused():
    arrays = toy.without(toy.logs(50), "next_observations")
    north = np.column_stack([np.ones(2000) / 3, 5.4e6 + np.arange(2000) * 1e-4])
    with pytest.raises(LeaseError, match=r"'observation\[1\]' lies near 5400000.* Subtract"):
        load_dataset(arrays | {"observations": north})
    data = load_dataset(arrays | {"observations": north - [0, 5.4e6]})
    assert len(np.unique(data.observations[:, 1])) == 2000


def test_keys_decide_how_dicts_are_flattened():
    assert flatten({"b": [3], "a": {"y": 2, "x": [[0, 1]]}}).tolist() == [0, 1, 2, 3]
    parts = {"b": BARE["observations"][:, 1], "a": BARE["observations"][:, :1]}
    data = load_dataset(BARE | {"observations": parts})
    assert (data.observation_names, data.channels.keys) == (("a[0]", "b"), {"a": (1,), "b": ()})
    np.testing.assert_array_equal(data.observations, BARE["observations"])


def test_a_discrete_space_keeps_choices_that_were_never_made():
    arrays = GOOD | {"actions": np.arange(15) % 2}
    name = toy.write_minari("two-v0", toy.episodes_of(arrays), None, spaces.Discrete(3))
    data = load_dataset(name)
    assert data.discrete and data.actions[:2].tolist() == [[1, 0, 0], [0, 1, 0]]
    assert load_dataset(arrays).actions.shape == (15, 2)


def test_a_minari_dataset_without_spaces_is_read_without_its_code(tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    name = toy.write_minari("bare-v0", toy.episodes_of(GOOD), spec=EnvSpec("Trap-v0", "trap:Env"))
    path = get_dataset_path(name) / "data/metadata.json"
    metadata = toy.without(json.loads(path.read_text()), "observation_space", "action_space")
    path.write_text(json.dumps(metadata))
    same_steps(load_dataset(name), GOOD)
