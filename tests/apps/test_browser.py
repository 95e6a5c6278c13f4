"""Both pages in real headless Chromium."""

import contextlib
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from lease_envs import LeaseWarning, build, cli, load_dataset
from lease_envs.builds.build import load_build
from tests import plant, toy
from tests.agents.test_agents import iql, train
from tests.apps.browsing import LAPTOP, PHONE, answers, first_rows, press, ready, visit
from tests.data.test_readers import write_lerobot

MARKUP = "<img src=x onerror=\"document.title='run'\"></script> & $^$ 速さ"
ARRAYS = toy.logs()
DATA = load_dataset(ARRAYS)
MIDDLE = "c => [...c.getContext('2d').getImageData(c.width / 2, c.height / 2, 1, 1).data]"


@contextlib.contextmanager
def labelling(*arguments):
    """Yields the page's address and the build command; ends by killing the server."""
    command = [sys.executable, "-m", "lease_envs", "label", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address, _, build = (server.stdout.readline() for _ in range(3))
            yield address.split()[1], shlex.split(build)
        finally:
            server.kill()


def test_label_by_keyboard_undo_kill_restart_and_build(page, builds):
    before = load_build("hop")
    earlier = before.preferences.labels.tolist()
    with labelling("hop", "--port", "0") as (address, _):
        assert address.startswith("http://127.0.0.1:")
        visit(page, address)
        expect(page.locator(".step")).to_contain_text("of 50")
        page.keyboard.press("Space")
        page.locator(".scrub").fill("30")
        expect(page.locator(".step")).to_have_text("step 31 of 50")
        for key in ("ArrowLeft", "t", "s", "ArrowRight"):
            press(page, key)
        place = page.locator("h3 small").all_text_contents()
        press(page, "ArrowLeft")
        press(page, "u")
        assert page.locator("h3 small").all_text_contents() == place
        expect(page.locator("#count")).to_have_text("103")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#notice")).to_contain_text("does not answer")
    ready(page)
    assert answers("hop-labels.csv") == ["first", "tie", "skip", "second"]

    with labelling("hop", "--port", address.split(":")[2].strip("/")) as (_, build):
        press(page, "ArrowRight")  # The open tab goes on with the pair that it shows.
        visit(page, address)
        expect(page.locator("#count")).to_have_text("104")
        page.get_by_role("button", name="First").click()
        expect(page.locator("#count")).to_have_text("105")
    cli.main(build[1:])
    after = load_build("hop")
    assert after.preferences.labels.tolist() == [*earlier, 0, 0.5, 1, 1, 0]
    assert after.settings == before.settings.updated(num_labels=105)
    assert after.manifest["data"] == before.manifest["data"]


def test_undo_takes_back_only_ones_own_answers_and_says_whether_it_did(page, serve):
    address = serve()
    press(visit(page, address), "t")
    press(page, "ArrowLeft")
    other = visit(page.context.new_page(), address)
    other.keyboard.press("u")
    expect(other.locator("#notice")).to_contain_text("no answer to take back")
    press(other, "ArrowRight")
    other.close()
    buttons = visit(page, address).locator("footer").bounding_box()
    press(page, "u")
    assert answers() == ["tie", "second"]
    expect(page.locator("#notice")).to_have_text("Your answer was taken back.")
    assert page.locator("footer").bounding_box() == buttons

    edited = Path("mine-labels.csv").read_text().replace(",tie,", ",first,")
    Path("mine-labels.csv").write_text(edited)
    press(page, "u")
    expect(page.locator("#notice")).to_contain_text("Nothing was taken back")
    assert answers() == ["first", "second"]


def test_a_double_click_or_a_held_key_answers_one_pair(page, serve):
    first = visit(page, serve()).get_by_role("button", name="First")
    for count, gap in enumerate((150, 600), 1):
        first.hover()
        for clicks in (1, 2):
            page.mouse.down(click_count=clicks)
            page.mouse.up(click_count=clicks)
            page.wait_for_timeout(gap)
        ready(page)
        assert len(answers()) == count
    for _ in range(3):  # The button has the focus, and each further `down` is a repeat.
        page.keyboard.down("Enter")
        ready(page)
    assert len(answers()) == 3
    with page.expect_response(re.compile("/api/")):
        page.keyboard.press("t")
    page.keyboard.press("t")
    ready(page)
    assert answers() == ["first"] * 3 + ["tie"]


def test_a_tab_left_open_on_other_data_is_refused(page, serve):
    visit(page, serve())
    address = serve(toy.logs(seed=1), labels=Path("other.csv"))
    press(page, "ArrowLeft")
    expect(page.locator("#notice")).to_contain_text("Reload this page")
    assert answers("other.csv") == answers() == []
    press(visit(page, address), "ArrowLeft")
    assert answers("other.csv") == ["first"]


@pytest.mark.parametrize(("wrong", "said"), [(0.15, "You can stop"), (0.5, "cannot predict")])
def test_advice_is_to_stop_for_a_labeller_who_errs_but_not_for_noise(page, serve, wrong, said):
    header, *lines = toy.write_labels(Path("mine-labels.csv"), ARRAYS, 200).read_text().split()
    rng, rows = np.random.default_rng(100), [f"{header},predicted"]
    errs = rng.permutation(67).repeat(3) < wrong * 67  # That share of the checks, too.
    for index, line in enumerate(lines):  # Each check holds the guess of a reward that is right.
        clips, right = line.rsplit(",", 1)
        word = ({"first", "second"} - {right}).pop() if errs[index] else right
        rows.append(f"{clips},{word},{right * (index % 3 == 2)}")
    Path("mine-labels.csv").write_text("\n".join(rows))
    expect(visit(page, serve()).locator("#advice")).to_contain_text(said)


def test_a_drawing_that_fails_leaves_page_and_file_in_agreement(page, serve):
    def draw(_):
        return np.full((30, 40, 3), [250, 0, 0], "uint8") if works else 1 / 0

    works = True
    press(visit(page, serve(draw=draw)), "t")
    assert page.locator(".picture").last.evaluate(MIDDLE) == pytest.approx([250, 0, 0, 255], abs=4)
    works = False
    press(page, "s")  # This pair may have been drawn ahead.
    shown = first_rows(page)
    press(page, "ArrowLeft")
    expect(page.locator(".missing").first).to_contain_text("ZeroDivisionError")
    expect(page.locator("#count")).to_have_text("2")
    assert first_rows(page) != shown and page.locator("figure").count() == 4
    press(page, "u")
    assert answers() == ["tie", "skip"] and first_rows(page) == shown


def test_a_hand_is_drawn_or_the_page_says_why_not(page, serve, shared):
    visit(page, serve(str(shared / "recorded/door-human.hdf5"), task="door-human"))
    colours = "c => new Set(new Uint32Array(c.getContext('2d').getImageData(0, 0, c.width, c.height).data.buffer)).size"  # noqa: E501
    assert page.locator(".picture").first.evaluate(colours) > 100
    visit(page, serve(str(shared / "recorded/pen-expert.hdf5"), task="pen-expert"))
    expect(page.locator("#note")).to_contain_text("needs the simulator's state")


@pytest.mark.parametrize("mode", ["pairs", "ratings"])
def test_plots_and_controls_are_all_in_view_on_small_screens(page, serve, mode):
    visit(page, serve(mode=mode))
    for size in (PHONE, LAPTOP, {"width": 320, "height": 640}):
        page.set_viewport_size(size)
        controls = page.locator("footer").bounding_box()
        assert controls["y"] + controls["height"] <= size["height"]
        assert page.locator(".scrub").bounding_box()["width"] > size["width"] / 5
        for button in page.locator(".answers:visible button").all():
            assert (box := button.bounding_box())["x"] + box["width"] <= size["width"]
        plots = [plot.bounding_box() for plot in page.locator(".plot").all()]
        assert len(plots) >= 4 and all(p["y"] + p["height"] <= controls["y"] for p in plots)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]


def test_the_keys_answer_after_other_controls_were_used(page, serve):
    visit(page, serve()).locator("#menu summary").click()
    page.get_by_label("Plot action[0]").uncheck()
    page.keyboard.press("ArrowRight")  # The menu covers the clips.
    page.keyboard.press("Escape")
    expect(page.locator("#hidden")).to_have_text("Not shown: action[0]")
    press(page, "ArrowLeft")
    page.get_by_label("Speed").click()
    page.keyboard.press("Escape")
    page.get_by_label("Speed").focus()
    press(page, "ArrowRight")
    page.locator(".scrub").click()
    press(page, "ArrowLeft")
    assert answers() == ["first", "second", "first"]
    assert page.get_by_label("Speed").input_value() == "1"


def test_plots_have_enough_digits_and_one_scale_that_fits_the_pair(page, serve):
    pressure = 101325 + np.repeat(np.arange(40), 40) / 8 + np.tile([0, 1 / 64], 800)
    data = replace(DATA, observations=np.c_[pressure, pressure].astype(np.float32))
    visit(page, serve(data, chosen_channels=["0"]))
    for _ in range(2):
        page.locator(".scrub").fill("3")
        values = [*map(float, page.locator("figure output").all_text_contents())]
        assert values == pytest.approx(pressure[np.add(first_rows(page), 3)], abs=0.006)
        low, high, *others = map(float, page.locator(".scale small").all_text_contents())
        assert others == [low, high] and low <= min(values) and max(values) <= high + 0.001
        assert high - low < 1.5 * np.ptp(values) + 0.15
        press(page, "t")


def test_channels_have_their_names_and_markup_stays_text(page, serve):
    data = toy.named(DATA, ["east", MARKUP], ["push", "pull"])
    address = serve(data, chosen_channels=[MARKUP, "pul*=Pull"])
    expect(visit(page, address).locator("figcaption span")).to_have_text([MARKUP, "Pull"] * 2)
    page.locator("#menu summary").click()
    page.get_by_label("Plot push").check()
    page.get_by_placeholder("push").fill("")
    page.keyboard.type("<b>thrust</b>")  # Its letters are also the keys for answers.
    titles = visit(page, address).locator("figcaption span")
    expect(titles).to_have_text([MARKUP, "Pull", "<b>thrust</b>"] * 2)
    assert page.locator("img, b").count() == 0 and page.title() == "Label mine"
    assert answers() == []


def test_clips_are_rated_with_the_number_keys(page, serve):
    visit(page, serve(mode="ratings"))
    (row,) = first_rows(page)
    for key in "4s1u2":
        press(page, key)
    assert answers("mine-ratings.csv", 1) == ["4", "skip", "2"]
    labels = build("rated", ARRAYS, "mine-ratings.csv", **toy.QUICK).preferences
    assert labels.grades.tolist() == [4, 2] and labels.first[0, 0] == row


def assert_frames_are_the_rows(player, length):
    """Row r of these logs holds r in its first channel, and a picture of brightness 8 r."""
    for step in (0, length - 1):
        player.locator(".scrub").fill(str(step))
        rows = np.add(first_rows(player, 10, 4), step)
        greys = [picture.evaluate(MIDDLE)[0] for picture in player.locator(".picture").all()]
        assert len(greys) > 1 and greys == pytest.approx(8 * rows, abs=3)
        assert [*map(float, player.locator("figure output").all_text_contents())] == [*rows]


@pytest.mark.slow
def test_the_frame_shown_is_the_rows_frame_on_the_page_and_in_the_report(page, serve, tmp_path):
    logs = write_lerobot(tmp_path / "robot", "v3.0")
    visit(page, serve(logs, segment_length=4, chosen_channels=["state.x"]))
    expect(page.locator("#note")).to_contain_text("not the picture")
    for key in "121":
        assert_frames_are_the_rows(page, 4)
        press(page, key)
    build("filmed", logs, "mine-labels.csv", **toy.QUICK)
    cli.main(["report", "filmed", "--channels", "state.x"])
    page.goto((tmp_path / "filmed-report.html").as_uri())
    (player := page.locator(".player").first).scroll_into_view_if_needed()
    expect(player.locator(".step")).to_contain_text("of 4")
    assert_frames_are_the_rows(player, 4)


def test_the_menu_changes_the_camera_and_keeps_the_pair(page, serve):
    def camera(grey):
        return lambda rows: np.full((len(rows), 8, 8, 3), grey, np.uint8)

    def seen():
        return page.locator(".picture").last.evaluate(MIDDLE)[0]

    visit(
        page, serve(replace(DATA, videos={"top": camera(50), "手首": camera(200)}), camera="手首")
    )
    shown, before = first_rows(page), seen()
    with page.expect_response(re.compile("/api/")):
        page.get_by_label("Camera").select_option("top")
    ready(page)
    assert (before, seen(), first_rows(page)) == (200, 50, shown)
    press(page, "ArrowLeft")
    assert seen() == 50 and answers() == ["first"]


def test_the_report_is_self_contained_fits_a_phone_and_markup_stays_text(page, builds, tmp_path):
    run = train(iql, "hop", eval_every=10, run_folder=Path("<b>run"))
    cli.main(["report", "hop", "--runs", run["folder"], "--channels", f"5={MARKUP}"])
    page.set_viewport_size(PHONE)
    page.goto((tmp_path / "hop-report.html").as_uri())
    page.locator("#extremes").scroll_into_view_if_needed()
    expect(page.locator("#extremes figcaption span").first).to_have_text(MARKUP)
    assert page.locator("#extremes .picture").first.evaluate(MIDDLE)[3] == 255
    text = page.locator("body").inner_text()
    assert "<b>run (iql on lease/hop-v0)" in text and "not D4RL's" in text
    assert f"score {run['score']:.1f}" in text and page.title() == "hop: what LEASE learned"
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_undo_waits_for_an_answer_on_its_way_and_a_copied_tab_has_none(page, serve):
    address = serve()
    press(visit(page, address), "t")
    held = []
    page.route("**/api/answer*", lambda route: held.append(route))
    with page.expect_request("**/api/answer*"):
        page.keyboard.press("ArrowLeft")
    page.keyboard.press("u")
    page.wait_for_timeout(100)
    held[0].continue_()
    expect(page.locator("#notice")).to_have_text("Your answer was taken back.")
    assert answers() == ["tie"]

    with page.expect_popup() as opened:  # As a duplicate does, it gets a copy of the storage.
        page.evaluate("open(location.href)")
    ready(copy := opened.value)
    copy.keyboard.press("u")
    expect(copy.locator("#notice")).to_contain_text("no answer to take back")
    expect(copy.locator(".tally strong")).to_have_text("1 label")


def test_a_loop_is_drawn_as_a_trend_display_in_seconds_and_units(page, serve):
    logs = plant.logs().rename(columns={"PV": "PV [°C]"})
    columns = plant.COLUMNS | {"observations": ["PV [°C]", "SP"], "setpoints": "PV*=SP"}
    visit(page, serve(load_dataset(logs, rate=0.2, **columns), segment_length=41))
    first = page.locator("section").first
    row = first_rows(first, 100)[0]
    gap = (logs["PV [°C]"] - logs["SP"]).abs()[row : row + 41].mean()
    words = first.locator("figcaption b").inner_text().split()
    assert float(words[2]) == pytest.approx(gap, abs=0.06) and words[3] == "°C"
    assert first.locator(".time small").all_text_contents() == ["s", "0", "50", "100", "150", "200"]
    expect(first.locator("figcaption span")).to_have_text(["PV [°C]", "Valve"])

    low, high = map(float, first.locator(".panel-gap .scale small").all_text_contents())
    for style, name in (("colour0", "PV [°C]"), ("setpoint", "SP")):
        points = first.locator(f".panel-gap polyline.{style}").get_attribute("points")
        heights = np.array([point.split(",")[1] for point in points.split()], float)
        drawn = high - heights / 1000 * (high - low)
        np.testing.assert_allclose(drawn, logs[name][row : row + 41], atol=0.02)


def test_the_page_asks_how_an_episode_ended_with_keys_of_its_own(page, serve):
    visit(page, serve(toy.logs(cliff=toy.CLIFF)))
    for key in "12121":
        press(page, key)
    expect(page.locator("h1:visible")).to_have_text("How did this episode end?")
    page.keyboard.press("1")
    for key in "gfu":
        press(page, key)
    assert answers("mine-labels.endings.csv", 1) == ["1"] and len(answers()) == 5


def test_in_print_every_clip_is_there_and_a_warning_is_dark_ink(page, builds, tmp_path):
    with pytest.warns(LeaseWarning, match="chance"):
        build("coin", ARRAYS, mistake_rate=0.5, **toy.QUICK | {"folds": 3})
    cli.main(["report", "coin"])
    page.goto((tmp_path / "coin-report.html").as_uri())
    page.emulate_media(media="print")
    players = page.locator(".player")
    assert [player.locator("polyline:visible").count() for player in players.all()] == [12, 12]
    assert page.locator("button:visible").count() == 0
    expect(page.locator(".verdict.bad h2").first).to_have_css("color", "rgb(125, 20, 20)")
