"""Both pages in real headless Chromium."""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from lease_envs import cli
from lease_envs.builds.build import load_build
from tests import toy
from tests.test_agents import iql, train

MARKUP = "<img src=x onerror=\"document.title='run'\"> & $^$"
expect.set_options(timeout=20_000)


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page, trouble = playwright.chromium.launch(executable_path=chromium).new_page(), []
        own = re.compile(r"http://127\.0\.0\.1:|data:|file:")
        page.on("request", lambda request: own.match(request.url) or trouble.append(request.url))
        page.on("pageerror", lambda error: trouble.append(error))
        yield page
        assert not trouble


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


def press(page, key):
    with page.expect_response(re.compile("/api/")):
        page.keyboard.press(key)
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def test_label_by_keyboard_undo_kill_restart_and_build(page, builds):
    def words():
        return [line.split(",")[5] for line in Path("hop-labels.csv").read_text().splitlines()[1:]]

    with labelling("hop", "--port", "0") as (address, _):
        assert address.startswith("http://127.0.0.1:")
        page.goto(address)
        expect(page.locator("#step")).to_contain_text("of 50")
        page.keyboard.press("Space")
        page.locator("#scrub").fill("30")
        expect(page.locator("#step")).to_have_text("step 31 of 50")
        page.locator("#scrub").blur()
        for key in ("ArrowLeft", "t", "s", "ArrowRight"):
            press(page, key)
        place = page.locator("h2 small").all_text_contents()
        press(page, "ArrowLeft")
        press(page, "u")
        assert page.locator("h2 small").all_text_contents() == place
        expect(page.locator("#count")).to_have_text("3")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#notice")).to_contain_text("does not answer")
    assert words() == ["first", "tie", "skip", "second"]

    with labelling("hop", "--port", address.split(":")[2].strip("/")) as (_, build):
        press(page, "ArrowRight")  # The open tab goes on with the pair that it shows.
        page.reload()
        expect(page.locator("#count")).to_have_text("4")
        page.get_by_role("button", name="First").click()
        expect(page.locator("#count")).to_have_text("5")
    cli.main([*build[1:], *toy.flags(toy.TINY)])
    assert load_build("hop").preferences.labels.tolist() == [0, 0.5, 1, 1, 0]


def test_own_data_shows_named_plots_and_drawn_frames_and_markup_stays_text(page, tmp_path):
    toy.write_hdf5(tmp_path / "logs.h5", toy.logs())
    red = "import numpy\ndef red(o): return numpy.full((30, 40, 3), [250, 0, 0], 'uint8')"
    (tmp_path / "pictures.py").write_text(red)
    options = [
        "--dataset",
        "logs.h5",
        "--segment-length",
        "9",
        "--draw",
        "pictures:red",
        "--port",
        "0",
    ]
    with labelling("mine", *options, "--channels", f"observation[1]={MARKUP}") as (address, _):
        page.goto(address)
        expect(page.locator("#step")).to_contain_text("of 9")
        expect(page.locator("figcaption span")).to_have_text([MARKUP] * 2)
        pixel = "c => [...c.getContext('2d').getImageData(50, 50, 1, 1).data]"
        assert page.locator(".picture").last.evaluate(pixel) == pytest.approx(
            [250, 0, 0, 255], abs=4
        )
        page.locator("summary").click()
        page.get_by_label("Plot action[0]").check()
        page.get_by_placeholder("action[0]").fill("")
        page.keyboard.type("<b>thrust</b>")  # Its letters are also the keys for answers.
        page.reload()
        expect(page.locator("figcaption span")).to_have_text([MARKUP, "<b>thrust</b>"] * 2)
        assert page.locator("img, b").count() == 0 and page.title() == "Label mine"
    assert len(Path("mine-labels.csv").read_text().splitlines()) == 1


def test_the_report_is_self_contained_and_markup_stays_text(page, builds, tmp_path):
    run = train(iql, "hop", eval_every=10, run_folder=Path("<b>run"))
    cli.main(["report", "hop", "--runs", run["folder"], "--channels", f"5={MARKUP}"])
    page.goto((tmp_path / "hop-report.html").as_uri())
    text = page.locator("body").inner_text()
    assert MARKUP in text and "<b>run (iql on lease/hop-v0)" in text and "not D4RL's" in text
    assert f"score {run['score']:.1f}" in text and page.title() == "hop: what LEASE learned"
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 11
