"""The labelling page's routes, and the file behind them."""

import re
import shlex
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from lease_envs import LeaseError, LeaseWarning, cli, load_dataset, load_preferences
from lease_envs.apps.labelling.launch import prepare
from lease_envs.data.options import ReadOptions
from lease_envs.rewards.active_queries import Predictions, advise, agreement
from tests import toy

ARRAYS = toy.logs()
DATA = load_dataset(ARRAYS)
LABELS = Path("mine-labels.csv")


@pytest.fixture
def start(tmp_path):
    logs = toy.write_hdf5(tmp_path / "logs.h5", toy.without(ARRAYS, "rewards"))
    return lambda **more: prepare(
        "mine", dataset=str(logs), **{"segment_length": 10, "seed": 0} | more
    )


def answer(client, pair, word):
    return client.post("/api/answer", json={"pair": pair, "preferred": word}).json


def honest(shown):
    first, second = (sum(clip["values"][1]) for clip in shown["clips"])
    return "first" if first > second else "second"


def test_quitting_and_reopening_loses_nothing_and_asks_nothing_twice(start):
    asked = []
    for words in (["first", "tie", "skip"], ["second", "first", "second"]):
        client = start().app.test_client()  # The same seed proposes the same pairs first.
        shown = client.get("/api/pair").json
        for word in words:
            asked.append(shown["pair"])
            shown = answer(client, shown["pair"], word)
    assert len({str(pair) for pair in asked}) == 6
    assert [shown["status"][key] for key in ("labels", "ties", "skips")] == [5, 1, 1]
    stored = load_preferences(LABELS, DATA)
    assert stored.labels.tolist() == [0, 0.5, 1, 0, 1]
    assert stored.second[-1, 0] == 40 * asked[-1]["second_episode"] + asked[-1]["second_start"]


def test_a_clip_holds_the_steps_that_its_pair_names(start):
    shown = start().app.test_client().get("/api/pair").json
    for side, clip in zip(("first", "second"), shown["clips"], strict=True):
        row = 40 * shown["pair"][f"{side}_episode"] + shown["pair"][f"{side}_start"]
        np.testing.assert_array_equal(
            np.transpose(clip["values"]), DATA.inputs(slice(row, row + 10))
        )


def test_tabs_and_servers_at_once_lose_nothing_and_duplicate_nothing(start):
    apps = [start().app, start(seed=1).app]

    def label_five(app):
        client, pairs = app.test_client(), []
        shown = client.get("/api/pair").json
        for _ in range(5):
            pairs.append(pair := shown["pair"])
            assert answer(client, pair, "first")["stored"]
            shown = answer(client, pair, "first")  # As after a reply that was lost.
            assert shown["stored"] and not answer(client, pair, "second")["stored"]
        return pairs

    with ThreadPoolExecutor(4) as pool:
        pairs = [pair for found in pool.map(label_five, apps * 2) for pair in found]
    assert len({str(pair) for pair in pairs}) == 20
    assert load_preferences(LABELS, DATA).labels.tolist() == [0] * 20


def test_random_checks_measure_the_reward_and_survive_a_restart(start):
    client, words = start().app.test_client(), []
    for count in (12, 9):
        shown = client.get("/api/pair").json
        for _ in range(count):
            words.append(honest(shown))
            shown = answer(client, shown["pair"], words[-1])
        client = start().app.test_client()  # Starting fits the reward to the file.
    status = client.get("/api/pair").json["status"]
    assert "predicted: 3 of 3" in str(status["evidence"])
    assert {*words[12:]} == {"first", "second"}


def test_a_users_own_file_keeps_its_form_and_undo_restores_its_bytes(start):
    header = "Note;Preferred;Length;First Episode;First Start;Second Episode;Second Start"
    original = f"Étude\r\n{header}\r\ncafé;First;10;0;0;1;0\r\n".encode("cp1252")
    LABELS.write_bytes(original)
    client = start().app.test_client()
    pair = client.get("/api/pair").json["pair"]
    answer(client, pair, "second")
    assert LABELS.read_bytes().startswith(original + b";second;10;")
    assert load_preferences(LABELS, DATA).labels.tolist() == [0, 1]
    undone = client.post("/api/undo", json={"pair": pair}).json
    assert (undone["pair"], undone["status"]["labels"], LABELS.read_bytes()) == (pair, 1, original)
    assert not client.post("/api/undo", json={"pair": pair}).json["removed"]


def test_an_answer_that_cannot_be_saved_is_an_error(start, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    client = start().app.test_client()
    monkeypatch.setattr("lease_envs.feedback.label_file.write_atomically", full)
    assert answer(client, client.get("/api/pair").json["pair"], "tie") == {
        "error": "No space left on device"
    }


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.example"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Host": "other.example"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_requests_made_by_other_sites_are_refused(start, headers):
    client = start().app.test_client()
    body = {"pair": client.get("/api/pair").json["pair"], "preferred": "first"}
    assert client.post("/api/answer", json=body, headers=headers).status_code == 403
    assert client.get("/api/pair", headers=headers).status_code == 403
    assert len(load_preferences(LABELS, DATA)) == 0


def test_bad_requests_change_nothing_and_no_other_file_is_served(start):
    client = start().app.test_client()
    pair = client.get("/api/pair").json["pair"]
    bodies = [[], {"pair": pair}, {"pair": pair, "preferred": "=1+1"}]
    for body in [*bodies, {"pair": pair | {"first_start": 39}, "preferred": "tie"}]:
        assert client.post("/api/answer", json=body).status_code == 400
    assert client.post("/api/answer", data="{}").status_code == 415
    assert len(LABELS.read_text().splitlines()) == 1
    for path in ("/mine-labels.csv", "/static/../server.py", "/static/%2e%2e/server.py"):
        assert client.get(path).status_code == 404


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segment_length": 41}, "too short"),
        ({"segment_length": 0}, "from 1 to 400"),
        ({"chosen_channels": ["observation[2]=Height"]}, "N up to 1"),
        ({"draw": lambda observation: observation}, "must return uint8"),
        ({"draw": lambda: None}, "function failed"),
        ({"camera": "wrist"}, "needs logs with a camera"),
        ({"episodes": ["40"]}, "from 0 to 39"),
    ],
)
def test_bad_options_are_refused_before_a_file_is_made(start, options, message):
    with pytest.raises(LeaseError, match=message):
        start(**options)
    assert not LABELS.exists()


def test_a_taken_port_is_explained(start):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(LeaseError, match="--port"):
        start().listen("127.0.0.1", taken.getsockname()[1])


def test_a_build_goes_on_from_its_own_labels(builds):
    page = prepare("hop", segment_length=5)
    shown = page.app.test_client().get("/api/pair").json
    assert len(shown["clips"][1]["shapes"]) == 5 and shown["status"]["labels"] == 100
    assert page.build_command == "lease build hop --update --labels hop-labels.csv"


def test_the_printed_command_repeats_how_the_logs_were_read(start, tmp_path):
    read = ReadOptions(observation_names=("a b", "c"), action_low=(-1.0, 0.0), rate=5.0)
    command = cli.parse(shlex.split(start(read=read).build_command)[1:])
    assert (command.read, command.replace) == (read, False)


def test_other_data_under_a_builds_name_is_not_added_to_it(builds):
    page = prepare("toy", dataset=toy.write_hdf5(Path("new.h5"), ARRAYS), segment_length=5)
    assert (
        page.build_command == "lease build toy --dataset new.h5 --replace --labels toy-labels.csv"
    )
    assert "replaces it" in page.notes[-1]
    assert prepare("toy-paper", dataset="new.h5", segment_length=5).build_command.count("--update")


def test_a_script_cannot_post_a_pair_of_other_data(start):
    pair = start().app.test_client().get("/api/pair").json["pair"]
    other = prepare("other", dataset=toy.logs(seed=1), segment_length=10).app.test_client()
    assert "Reload" in answer(other, pair, "first")["error"]


def test_a_tab_cannot_undo_the_same_answer_from_another(start):
    client = start().app.test_client()
    body = {"pair": client.get("/api/pair").json["pair"], "preferred": "tie"}
    owned = [client.post("/api/answer", json=body | {"tab": tab}).json["own"] for tab in "aba"]
    removed = [client.post("/api/undo", json=body | {"tab": tab}).json["removed"] for tab in "baa"]
    assert (owned, removed) == ([True, False, True], [False, True, False])


@pytest.mark.parametrize("mode", ["pairs", "ratings"])
def test_clips_come_only_from_the_chosen_episodes(start, mode):
    client = start(episodes=["3", "17"], mode=mode).app.test_client()
    clips = [clip for _ in range(12) for clip in client.get("/api/pair").json["clips"]]
    assert {clip["place"].split(",")[0] for clip in clips} == {"episode 3", "episode 17"}


def test_ratings_teach_the_reward_and_its_guesses_are_checked(start):
    for count in (12, 24):
        client = start(mode="ratings").app.test_client()  # Starting fits the reward to the file.
        shown = client.get("/api/pair").json
        for _ in range(count):
            stars = np.digitize(np.mean(shown["clips"][0]["values"][1]), 1000 + np.r_[-2, -1, 1, 2])
            body = {"clip": shown["clip"], "rating": int(stars) + 1}
            shown = client.post("/api/answer", json=body).json
    assert client.post("/api/answer", json=body | {"rating": 6}).status_code == 400
    status = start(mode="ratings").app.test_client().get("/api/pair").json["status"]
    assert status["labels"] == 36 and float(re.search(r"0\.\d+", status["evidence"])[0]) > 0.8
    assert len({*load_preferences("mine-ratings.csv", DATA).first[:, 0] // 40}) > 30


def test_advice_needs_a_steady_reward_and_checks_far_above_chance():
    assert agreement(np.array([1, 2, 3, 4]), np.array([1, 3, 2, 4])) == 5 / 6
    good, lucky = Predictions(60, 5.4, ""), Predictions(60, 2.5, "")
    assert advise(200, 0.99, good).stop and "still changing" in advise(200, 0.9, good).advice
    assert not advise(200, 1.0, lucky).stop and not advise(12, 1.0, good).stop


def test_pictures_are_made_ahead_and_an_answered_pair_is_not_shown_again(start):
    threads = []

    def draw(_):
        threads.append(threading.current_thread())
        return np.zeros((2, 2, 3), np.uint8)

    client = start(draw=draw).app.test_client()
    with client.get("/api/pair") as reply:  # Closing a reply starts the work on the next.
        first = reply.json["pair"]
    threads.clear()
    assert answer(client, first, "tie")["pair"] != first
    assert threading.current_thread() not in threads

    client = start(draw=draw, episodes=["0"], segment_length=20).app.test_client()
    with client.get("/api/pair") as reply:
        only = reply.json["pair"]
    assert answer(client, only, "tie")["pair"] is None


def test_a_humanoid_is_labelled_by_the_one_video_that_was_downloaded(shared):
    logs = shared / "real-logs/lerobot_v21_g1"
    with pytest.warns(LeaseWarning, match="partly"):
        client = prepare("g1", dataset=logs, segment_length=3, seed=0).app.test_client()
    shown = client.get("/api/pair").json
    with av.open(next(logs.rglob("episode_000029.mp4"))) as movie:
        frames = np.array([frame.to_ndarray(format="rgb24")[::8, ::8] for frame in movie.decode()])
    for side, clip in zip(("first", "second"), shown["clips"], strict=True):
        assert "episode 29," in clip["place"]
        for step in (0, 2):
            with urllib.request.urlopen(clip["images"][step]) as file:  # A data: address.
                errors = abs(frames - np.array(Image.open(file), np.int16)[::8, ::8])
            errors = errors.mean(axis=(1, 2, 3))
            # Where the robot stands still, JPEG's noise decides between neighbouring frames.
            assert (
                errors[shown["pair"][f"{side}_start"] + step]
                < 1.03 * errors.min()
                < np.median(errors)
            )
    assert answer(client, shown["pair"], "first")["stored"]
