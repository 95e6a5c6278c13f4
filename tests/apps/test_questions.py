"""What the page asks, and what it plots."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lease_envs
from lease_envs import LeaseWarning, find_roles, load_dataset, load_preferences
from lease_envs.apps.labelling.launch import prepare
from lease_envs.apps.player.panels import panels
from lease_envs.feedback.pools import Pool, clip_length, unlike_endings
from lease_envs.identify.pairing import planar_pairs
from tests import plant, toy
from tests.apps.test_labelling import answer, honest


def shown(data, *words, main=()):
    names = data.input_names
    found = [panel for panel in panels(data, words, main) if panel.shown]
    return [(panel.kind, *(names[c] for c in panel.columns), panel.title) for panel in found]


def two_loops():
    first, second = plant.logs(), plant.run(plant.cautious(np.random.default_rng(2)), seed=3)
    logs = first.join(second.drop(columns="run").add_suffix("2"))
    columns = {"observations": ["SP2", "PV", "SP", "PV2"], "actions": ["Valve2", "Valve"]}
    return load_dataset(logs, episode="run", setpoints=["PV=SP", "PV2=SP2"], **columns)


def test_each_measurement_lies_over_its_set_point_with_its_actuator_below():
    assert shown(two_loops()) == [
        ("gap", "PV", "SP", ""),
        ("trend", "Valve", ""),
        ("gap", "PV2", "SP2", ""),
        ("trend", "Valve2", ""),
    ]


def test_chosen_channels_keep_their_order_and_can_share_a_plot():
    assert shown(two_loops(), "Valve*", "SP", "PV=Level", "PV + PV2", "PV:PV2+SP:SP2=Map") == [
        ("trend", "Valve2", ""),
        ("trend", "Valve", ""),
        ("gap", "PV", "SP", "Level"),
        ("trend", "PV", "PV2", ""),
        ("path", "PV", "PV2", "SP", "SP2", "Map"),
    ]
    data = toy.named(load_dataset(toy.logs()), ["1", "a=b+c"], "xy")
    assert shown(data, "1", "a=b+c=d=e") == [("trend", "1", ""), ("trend", "a=b+c", "d=e")]
    assert shown(data, "action1=Up") == [("trend", "y", "Up")]
    with pytest.raises(lease_envs.LeaseError, match="no channel 'z'"):
        shown(data, "x+z")


@pytest.mark.parametrize(
    ("names", "pairs"),
    [(["pos_y", "pos_x"], [(1, 0)]), (["posX", "posY"], [(0, 1)]), (["vel_x", "vel_y"], [])],
)
def test_places_are_known_by_their_names(names, pairs):
    assert planar_pairs(toy.named(load_dataset(toy.logs()), names, "ab")) == pairs


def test_pusht_is_seen_from_above_with_its_angle(shared):
    data = find_roles(load_dataset(shared / "real-logs/pusht/pusht_lowdim.zarr.zip"))
    found = [(panel.kind, panel.columns) for panel in panels(data, (), ()) if panel.shown]
    assert found == [("path", (0, 1, 2, 3)), ("trend", (4,))]


def test_a_clip_is_three_time_constants_long_and_many_begin_before_a_step():
    data = load_dataset(plant.logs(steps=1000), setpoints="PV=SP", **plant.COLUMNS)
    gaps = np.zeros(len(data), "f")
    for row, kick in enumerate(np.random.default_rng(0).normal(size=len(data))):
        gaps[row] = np.exp(-1 / 40) * gaps[row - 1] + kick
    slow = replace(data, observations=data.observations[:, [1, 1]] + np.outer(gaps, [1, 0]))
    assert 100 <= clip_length(slow) <= 140 and clip_length(load_dataset(toy.logs())) == 40
    starts = Pool.of_clips(data, 20, np.random.default_rng(0)).starts
    assert (starts % 1000 % 34 == 31).mean() > 0.45


def test_no_pair_overlaps():
    page = prepare("mine", dataset=toy.logs(), episodes=["3"], segment_length=15, seed=0)
    client = page.app.test_client()
    pairs = [client.get("/api/pair").json["pair"] for _ in range(30)]
    assert min(abs(pair["first_start"] - pair["second_start"]) for pair in pairs) == 15


def test_whole_episodes_of_any_length_are_rated():
    logs = toy.logs(12, 2500, cliff=1030)
    data = load_dataset(logs)
    client = prepare("mine", dataset=logs, mode="episodes", seed=0).app.test_client()
    reply = client.get("/api/pair").json
    while reply["clip"]:
        (clip,) = reply["clips"]
        assert len(clip["values"][0]) == min(clip["length"], 2000)
        reply = client.post("/api/answer", json={"clip": reply["clip"], "rating": 3}).json
    labels = load_preferences("mine-ratings.csv", data)
    assert sorted(labels.lengths) == sorted(data.episode_lengths) and np.ptp(labels.lengths) > 2000


@pytest.mark.parametrize(
    ("flags", "reason"), [("111111", "success"), ("000000", "failure"), ("111101", "unknown")]
)
def test_a_few_ends_are_asked_about_and_give_the_build_its_reason(flags, reason):
    logs = toy.without(toy.logs(cliff=toy.CLIFF), "rewards")
    client = prepare("mine", dataset=logs, segment_length=10, seed=0).app.test_client()
    reply = client.get("/api/pair?endings").json
    for _ in range(5):
        body = {"pair": reply["pair"], "preferred": honest(reply)}
        reply = client.post("/api/answer?endings", json=body).json
    assert client.get("/api/pair").json["pair"]  # A script is not asked.
    for flag in flags:
        assert reply["clips"][0]["values"][0][-1] > toy.CLIFF - 0.3
        body = {"ending": reply["ending"], "success": flag}
        reply = client.post("/api/answer?endings", json=body).json
    assert reply["pair"] and reply["status"]["labels"] == 5
    assert lease_envs.build("mine", logs, "mine-labels.csv", **toy.QUICK).ending.reason == reason


def test_a_rare_kind_of_end_is_among_those_asked_about():
    data = load_dataset(toy.logs(200, cliff=toy.CLIFF))
    rare = np.flatnonzero(data.terminations)[17]
    data.next_observations[rare, 0] += 10
    assert data.episode_of_row[rare] in unlike_endings(data)


def test_an_undone_answer_leaves_the_build_but_a_new_file_of_that_name_takes_none_out():
    logs = toy.logs()
    path = toy.write_labels(Path("mine-labels.csv"), logs, 20)
    lease_envs.build("mine", logs, path, **toy.QUICK)
    header, *lines = path.read_text().splitlines()
    path.write_text("\n".join([header, *lines[:-1]]))
    with pytest.warns(LeaseWarning, match="no longer hold 1 of"):
        assert len(lease_envs.update_build("mine", path).preferences) == 19
    path.write_text(f"{header}\n0,1,2,3,7,first\n")
    assert len(lease_envs.update_build("mine", path).preferences) == 20


def test_a_file_that_was_moved_is_named():
    client = prepare("mine", dataset=toy.logs(), segment_length=10).app.test_client()
    pair = client.get("/api/pair").json["pair"]
    Path("mine-labels.csv").rename("moved.csv")
    assert "has been moved or deleted" in answer(client, pair, "tie")["error"]


def test_the_page_says_if_its_clips_fit_few_episodes():
    data = load_dataset(toy.logs(cliff=1000.5))
    whole = (data.episode_lengths == 40).sum()
    assert (
        f"Only {whole} of 40 episodes" in prepare("mine", dataset=data, segment_length=40).notes[0]
    )
