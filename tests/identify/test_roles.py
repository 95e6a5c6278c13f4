"""Roles, derived features and memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lease_envs import Channels, LeaseError, cli, find_roles, load_dataset
from lease_envs.data.features import Feature, Features, completed
from lease_envs.data.limits import within_max_change
from lease_envs.data.memory import Memory
from tests import plant, toy

NAMES = ["PV", "SP", "Error", "Ambient", "Heading", "Shifted"]


def busy_logs():
    rng = np.random.default_rng(0)
    frame = plant.logs(runs=40)
    frame["Error"] = frame["SP"] - frame["PV"]
    frame["Ambient"] = rng.normal(0, 0.3, len(frame)).cumsum()
    frame["Heading"] = (frame["Valve"].shift(fill_value=0).cumsum() / 3) % 360
    frame["Shifted"] = frame["PV"] ** 2 / 100 + 200
    return frame


def roles(channels):
    names = channels.reading_names
    return {
        "setpoints": {names[a]: names[b] for a, b in channels.setpoints.items()},
        "exogenous": {names[column] for column in channels.exogenous},
        "computed": {
            names[c]: {names[t]: w for t, w in channels.readings[c].terms}
            for c in channels.computed
        },
        "angles": {names[column]: turn for column, turn in channels.turns.items()},
    }


@pytest.mark.parametrize("seed", range(3))
def test_roles_are_found_in_any_order_among_irrelevant_channels(seed):
    names = np.random.default_rng(seed).permutation(NAMES).tolist()
    data = find_roles(load_dataset(busy_logs(), **plant.COLUMNS | {"observations": names}))
    assert roles(data.channels) == {
        "setpoints": {"PV": "SP"},
        "exogenous": {"SP", "Ambient"},
        "computed": {"Error": {"SP": 1, "PV": -1}},
        "angles": {"Heading": (0, 360)},
    }
    assert Channels.from_record(data.channels.record()) == data.channels


def test_what_is_stated_overrides_what_would_be_found():
    stated = {
        "observations": NAMES,
        "setpoints": {"Shifted": "SP"},
        "exogenous": "none",
        "angles": "none",
    }
    found = roles(find_roles(load_dataset(busy_logs(), **plant.COLUMNS | stated)).channels)
    assert (found["setpoints"], found["exogenous"], found["angles"]) == (
        {"Shifted": "SP"},
        {"SP"},
        {},
    )


def test_a_robot_whose_channels_all_answer_has_no_roles():
    assert not any(roles(find_roles(load_dataset(toy.logs())).channels).values())


def test_inspect_says_what_it_found(capsys):
    busy_logs().to_csv("plant.csv")
    cli.main(
        ["inspect", "plant.csv", "--observations", *NAMES, "--actions", "Valve", "--episode", "run"]
    )
    printed = capsys.readouterr().out
    assert "follows SP" in printed and "is -1 x PV +1 x SP" in printed and "--setpoints" in printed


def test_a_joint_that_only_jitters_is_idle():
    arrays = toy.logs()
    jitter = np.random.default_rng(0).uniform(0, 0.007, (1600, 1))
    arrays["observations"] = np.hstack(
        [arrays["observations"], arrays["observations"] ** 2 % 3, jitter]
    )
    names = [f"state.{joint}" for joint in ("a", "b", "c", "d", "shoulder")]
    data = find_roles(
        load_dataset(toy.without(arrays, "next_observations"), observation_names=names)
    )
    assert [channel.idle for channel in data.channels.readings] == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"setpoints": "PV=Sp2"}, "Did you mean 'SP'|Choose from"),
        ({"setpoints": "PV"}, "not understood"),
        ({"exogenous": "*"}, "Every reading"),
        ({"keep": "PV=85"}, "is not a limit"),
        ({"keep": ["PV<5", "PV>9"]}, "no room"),
        ({"max_change": {"Valve": 0}}, "above 0"),
        ({"max_change": {"Valve": 5}, "memory": 0}, "needs the last action"),
        ({"ends": "success"}, "none of these does"),
    ],
)
def test_a_wrong_statement_is_refused_with_its_cause(options, message):
    with pytest.raises(LeaseError, match=message):
        load_dataset(plant.logs(runs=2), **plant.COLUMNS | options)


def tiny(**options):
    arrays = {"observations": [[1, 10], [2, 10], [4, 20], [7, 20]], "actions": [0, 2.0, 4, 1]}
    names = {"observation_names": ["PV", "SP"], "action_names": ["Valve"]}
    return load_dataset(arrays | {"timeouts": [0, 0, 0, 1]}, setpoints="PV=SP", **names | options)


def test_an_observation_holds_the_readings_and_then_their_past():
    states = tiny(memory=2).with_past()
    assert states.observation_names[2:5] == (
        "PV, change over 1",
        "PV, change over 2",
        "Valve, 1 ago",
    )
    assert states.observations.tolist() == [
        [1, 10, 0, 0, 2, 2, 0],
        [2, 10, 1, 1, 0, 2, 0.5],
        [4, 20, 2, 3, 2, 0, 1],
        [7, 20, 3, 5, 4, 2, 1],
    ]


def test_features_are_the_same_on_arrays_and_tensors():
    states = tiny(memory=1).with_past()
    kinds = [("gap", 0, 1), ("distance", 0, 1), ("change", 0), ("travel", 0), ("action", 0)]
    features = Features(states.channels, tuple(Feature(*kind) for kind in kinds))
    expected = [[-9, 9, 0, 0, 0], [-8, 8, 1, 2, 2], [-16, 16, 2, 2, 4], [-13, 13, 3, 3, 1]]
    steps = states.inputs(slice(None))
    assert features(steps).tolist() == features(torch.tensor(steps)).tolist() == expected
    assert features.names[1:4] == ("distance of PV from SP", "change of PV", "travel of Valve")


def test_angles_differ_the_short_way_round_and_sums_are_recomputed():
    channels = Channels.named(["a", "sum", "b"], ["u"])
    angles = channels.with_reading(0, turn=(0, 360)).with_reading(2, turn=(0, 360))
    assert Features(angles, (Feature("gap", 0, 2),))(np.float32([[350, 0, 10]])).tolist() == [[-20]]
    summed = channels.with_reading(
        1, role="computed", terms=((2, 1), (0, -2)), offset=3
    ).with_reading(0, role="exogenous")
    assert completed(summed, np.float32([[5]]), np.float32([[7]])).tolist() == [[7, -6, 5]]


@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.integers(1, 5))
def test_stepping_gives_the_past_that_the_logs_have_and_none_spans_two_episodes(lengths, steps):
    rng = np.random.default_rng(0)
    rows = sum(lengths)
    ends = np.isin(np.arange(rows), np.cumsum(lengths) - 1)
    arrays = {
        "observations": rng.normal(size=(rows, 3)),
        "actions": rng.normal(size=(rows, 2)),
        "timeouts": ends,
    }
    states = load_dataset(arrays, exogenous="observation[1]", memory=steps).with_past()
    memory = Memory(states.channels)
    for row in range(rows):
        readings = states.readings[row, None]
        if row in states.episode_starts:
            seen = memory.begin(readings)
        else:
            seen = memory.advance(seen, states.actions[row - 1, None], readings)
        np.testing.assert_allclose(seen[0], states.observations[row], atol=1e-5)


@given(st.floats(-1e4, 1e4), st.floats(1e-2, 1e3), st.sampled_from([-1e5, 1e5]))
def test_max_change_holds_to_the_last_bit(last, limit, wanted):
    channels = Channels.named(["PV"], ["Valve"]).with_action_limits(
        np.array([-1e4]), np.array([1e4])
    )
    channels = replace(
        channels, memory=1, actions=(replace(channels.actions[0], max_change=limit),)
    )
    observations = np.float32([[0, 0, last, 1]])
    moved = within_max_change(Memory(channels), observations, np.float32([[wanted]])).item()
    assert limit - 4e-3 <= abs(moved - observations[0, 2].item()) <= limit
