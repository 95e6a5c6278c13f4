"""Reviewing and changing answers, and what the page does when a reply is lost or a check ends."""

import re
import threading
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import lease_envs
from lease_envs import LeaseError, load_dataset, load_preferences
from lease_envs.apps.labelling.launch import prepare, prepare_check
from tests import toy
from tests.apps.browsing import answers, first_rows, press, ready, visit
from tests.apps.test_labelling import answer
from tests.runs.test_blind_check import run_that_pushes

ARRAYS = toy.logs()
DATA = load_dataset(ARRAYS)


def with_one_slip(path):
    """Reverse the clearest of 60 answers, and return its index and its clips' first rows."""
    header, *lines = toy.write_labels(path, ARRAYS).read_text().split()
    rows = np.array([line.split(",")[:4] for line in lines], int).reshape(-1, 2, 2) @ [40, 1]
    index = np.ptp(ARRAYS["rewards"][rows[..., None] + np.arange(10)].sum(-1), axis=1).argmax()
    clips, word = lines[index].rsplit(",", 1)
    lines[index] = f"{clips},{'first' if word == 'second' else 'second'}"
    path.write_text("\n".join([f"{header},note", *(f"{line},kept" for line in lines)]) + "\n")
    return index, rows[index].tolist(), word


def test_a_slip_of_an_earlier_sitting_comes_first_and_is_changed_in_its_line(page, serve):
    index, rows, right = with_one_slip(path := Path("mine-labels.csv"))
    before = path.read_text()
    visit(page, serve()).keyboard.press("r")
    expect(page.locator("#said")).to_contain_text("Your other answers contradict it")
    ready(page)
    assert first_rows(page) == rows
    wrong = page.locator("[aria-current=true]:visible").get_attribute("data-answer")
    press(page, "1" if right == "first" else "2")
    expect(page.locator("#said")).to_contain_text("2 of 60")
    changed = [a != b for a, b in zip(before.split(), path.read_text().split(), strict=True)]
    assert np.flatnonzero(changed).tolist() == [index + 1] and wrong != right
    assert path.read_text().split()[index + 1].endswith(f",{right},kept")

    press(page, "u")
    expect(page.locator("#notice")).to_have_text("Your earlier answer is back.")
    assert path.read_text() == before and first_rows(page) == rows
    press(page, "r")
    expect(page.locator("#review")).to_be_hidden()
    press(page, "t")
    assert len(answers()) == 61


def test_an_answer_that_only_the_build_holds_is_changed_by_an_update():
    index, rows, right = with_one_slip(Path("old.csv"))
    lease_envs.build("mine", ARRAYS, "old.csv", **toy.QUICK)
    client = prepare("mine", segment_length=10).app.test_client()
    first, *others = client.get("/api/answers").json["answers"]
    assert first["suspected"] and len(others) == 59
    client.post("/api/change", json={"pair": first["subject"], "preferred": right})
    labels = lease_envs.update_build("mine", "mine-labels.csv").preferences
    assert len(labels) == 60 and labels.labels[index] == (right == "second")
    assert [labels.first[index, 0], labels.second[index, 0]] == rows


def test_a_changed_answer_follows_the_sides_of_each_line_that_holds_its_pair():
    lines = [toy.HEADER, "0,0,1,0,10,first", "1,0,0,0,10,second"]
    Path("mine-labels.csv").write_text("\n".join(lines))
    client = prepare("mine", dataset=DATA, segment_length=10).app.test_client()
    (given,) = client.get("/api/answers").json["answers"]
    assert (given["subject"]["first_episode"], given["answer"]) == (1, "second")
    client.post("/api/change", json={"pair": given["subject"], "preferred": "first"})
    assert answers() == ["second", "first"]


def test_a_typed_rating_is_changed_on_the_page_and_another_scale_is_refused(page, serve):
    (path := Path("mine-ratings.csv")).write_text("episode;rating\n3;2\n7;4.5\n")
    visit(page, serve(mode="episodes")).keyboard.press("r")
    expect(page.locator("#said")).to_contain_text("4.5 ★")
    ready(page)
    page.locator("#given").select_option(index=1)
    expect(page.locator("h3 small")).to_contain_text("episode 3")
    ready(page)
    press(page, "5")
    expect(page.locator("#review")).to_be_hidden()
    assert load_preferences(path, DATA).grades.tolist() == [5, 4.5]
    path.write_text("episode;rating\n3;20\n7;85\n")
    with pytest.raises(LeaseError, match="from 0 to 100, and the page gives 1 to 5"):
        prepare("mine", dataset=DATA, mode="episodes")


@pytest.mark.parametrize("arrives", [True, False])
def test_after_a_lost_reply_undo_leaves_the_answer_before_alone(page, serve, arrives):
    def lose(route):
        if route.request.post_data_json["preferred"] == "tie":
            return route.continue_()
        if arrives:
            route.fetch()
        return route.abort()

    page.route(re.compile(r"/api/answer\?"), lose)
    press(visit(page, serve()), "t")
    page.keyboard.press("1")
    expect(page.locator("#notice")).to_contain_text("does not answer")
    assert answers() == ["tie", "first"][: 1 + arrives]
    press(page, "u")
    expect(page.locator("#notice")).to_contain_text("was taken back")
    assert answers() == ["tie"]


def test_no_clip_of_a_skipped_pair_comes_back():
    toy.write_labels(Path("mine-labels.csv"), ARRAYS, 12)
    client = prepare("mine", dataset=DATA, segment_length=10, seed=0).app.test_client()
    reply = client.get("/api/pair").json
    starts = []
    for _ in range(12):
        pair = reply["pair"]
        starts += [
            40 * pair[f"{side}_episode"] + pair[f"{side}_start"] for side in ("first", "second")
        ]
        reply = answer(client, pair, "skip")
    assert np.diff(np.sort(starts)).min() >= 10


def test_a_finished_check_puts_its_buttons_away_and_gives_the_next_step(page, builds):
    run = Path(run_that_pushes(4.5, "my run"))
    server = prepare_check("toy", run).listen("127.0.0.1", 0)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with page.expect_response("**/api/pair*") as reply:
        visit(page, f"http://127.0.0.1:{server.port}/")
    for _ in range(8):
        first, second = (np.std(clip["values"][3]) for clip in reply.value.json()["clips"])
        with page.expect_response("**/api/answer*") as reply:
            page.keyboard.press("1" if first > second else "2")
        ready(page)
    server.shutdown()
    expect(page.locator("#outcome p")).to_contain_text("Blind check failed")
    expect(page.locator("#outcome pre")).to_contain_text("--update --labels 'my run'")
    expect(page.locator("footer button:visible")).to_have_text(["Undo U"])
