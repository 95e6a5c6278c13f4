"""The page and the report on two loops, on 40 channels, and on things that move in a plane."""

import re
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import lease_envs
from lease_agents import pid
from lease_envs import cli, load_dataset
from tests import hands, plant, wide_plant
from tests.apps.browsing import PHONE, first_rows, press, visit

TWO = ["Level 1 [cm]", "Valve 1 [%]", "Level 2 [cm]", "Valve 2 [%]"]


def build(name, loops, others=0):
    options = wide_plant.columns(loops) | plant.SMALL | {"memory": 1, "dynamics_steps": 60}
    teacher = wide_plant.near_targets(loops)
    return lease_envs.build(name, wide_plant.logs(loops, others), teacher=teacher, **options)


def titles(within):
    return within.locator("section").first.locator("figcaption span").all_text_contents()


def cells(table):
    return [row.locator("td").all_inner_texts() for row in table.locator("tr").all()[1:]]


def test_both_loops_are_on_the_page_also_one_whose_set_point_is_a_constant(page, serve):
    logs = wide_plant.logs(2)
    columns = wide_plant.columns(2) | {"setpoints": ["Level 1*=Target 1*", "Level 2*=50"]}
    visit(page, serve(load_dataset(logs, **columns), segment_length=30))
    assert titles(page) == TWO
    row = first_rows(page, 100)[0]
    gap = (logs["Level 2 [cm]"] - 50).abs()[row : row + 30].mean()
    caption = page.locator(".panel-gap figcaption").nth(1).inner_text()
    assert "set point 50 cm" in caption
    assert float(re.search(r"mean gap (\S+)", caption)[1]) == pytest.approx(gap, abs=0.06)


def test_any_of_40_channels_opens_from_the_overview_and_stays_open(page, serve):
    data = load_dataset(logs := wide_plant.logs(6, 22), **wide_plant.columns(6))
    visit(page, serve(data))
    tiles = page.locator(".overview button")
    names = {*tiles.all_text_contents()}
    assert names == {name for name in data.input_names if "Target" not in name}
    for size in (PHONE, {"width": 1280, "height": 760}):
        page.set_viewport_size(size)
        assert page.locator(".answers:visible").bounding_box()["y"] < size["height"] - 40
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
    tiles.get_by_text("Sensor 22").click()
    press(page, "t")
    assert titles(page)[-1] == "Sensor 22 [bar]"
    page.locator(".scrub").fill("4")
    shown = page.locator("section").first.locator("figure output").last.inner_text()
    expected = logs["Sensor 22 [bar]"][first_rows(page, 100)[0] + 4]
    assert float(shown.removesuffix(" bar")) == pytest.approx(expected, abs=0.006)


def test_the_report_shows_both_loops_under_the_users_titles(page, tmp_path):
    build("two", 2)
    pid.train(pid.Args(env_id="LEASE-two", steps=8, run_folder=Path("my run $(date)")))
    cli.main(["report", "two", "--runs", "my run $(date)", "--channels", "Level 2*=Sump", "Valve*"])
    page.goto((tmp_path / "two-report.html").as_uri())
    assert "Level 2" not in page.locator("body").inner_text()

    rows = {(row[0], row[1]): row[2:] for row in cells(page.locator("#process table"))}
    for pair, dead_time in {(TWO[1], TWO[0]): 2, (TWO[3], "Sump (cm)"): 0}.items():
        gain, constant, delay = (float(cell.split()[0]) for cell in rows[pair])
        assert (gain, delay) == (pytest.approx(1, abs=0.03), dead_time)
        assert constant == pytest.approx(-2 / np.log(0.75), rel=0.04)
        assert "cm per %" in rows[pair][0] and rows[pair][2].endswith("± 1 s")
    assert "no clear effect" in rows[TWO[1], "Sump (cm)"][0]
    assert page.locator("#responses figure").count() == 4

    measures = {title: logged for title, logged, _ in cells(page.locator("#measures"))}
    largest = wide_plant.logs(2).groupby("run")[TWO[3]].diff().abs().max()
    assert measures[f"Largest move of {TWO[3]}"] == f"{largest:.3g} %" and len(measures) == 6
    # The logs' controller has no feedback, so a changed gain adds a bounded offset to its error.
    present = [float(row[2].split()[0]) for row in cells(page.locator("#changed"))]
    assert len(present) == 8 and min(present) > 5 and max(present) < 16
    text = page.locator("body").inner_text()
    assert "Valve 2 [%] controls Sump (cm)." in text and "100 to 100 steps" in text
    assert "--check 'my run $(date)'" in page.locator(".verdict pre").first.inner_text()
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    for table in ("#measures", "#changed"):
        assert page.locator(table).bounding_box()["width"] <= PHONE["width"]


@pytest.mark.slow
def test_a_wide_plants_report_has_every_loop_and_actuator_and_opens_any_channel(page, tmp_path):
    built = build("wide", 6, 22)
    Path("run").mkdir()
    built.guide.save("run")
    result = '{"agent": "bc", "dataset": "x", "settings": {}, "step": 1, "evaluations": []}'
    Path("run/result.json").write_text(result)
    cli.main(["report", "wide", "--runs", "run"])
    page.goto((tmp_path / "wide-report.html").as_uri())
    for part in ("#measures", "#responses", "#process"):
        text = page.locator(part).inner_text()
        assert all(f"{kind} {i}" in text for kind in ("Level", "Valve") for i in range(1, 7))
    assert page.locator("#process tr:has(td)").count() == 6 * len(built.channels.measured)
    player = page.locator(".player").first
    player.locator(".overview button").get_by_text("Sensor 9").click()
    assert titles(player)[-1] == "Sensor 9 [bar]"
    expect(player.locator("figure").last.locator("polyline")).to_have_count(2)


def test_pusht_has_one_frame_a_heading_and_the_goal_and_its_angle_has_no_cliff(page, serve, shared):
    data = load_dataset(shared / "real-logs/pusht/pusht_lowdim.zarr.zip")
    angles = data.observations[:, 4]
    wraps = abs(np.diff(angles)) > 6
    episodes = [*map(str, np.unique(data.episode_of_row[1:][wraps & (data.ages[1:] > 0)])[:3])]
    visit(page, serve(data, mode="episodes", episodes=episodes))
    frames = set()
    for _ in episodes:
        path = page.locator(".panel-path")
        ticks = {t.text_content(): t.get_attribute("x") for t in path.locator(".across").all()}
        frames.add(str(ticks))
        zero, scale = float(ticks["0"]), (float(ticks["200"]) - float(ticks["0"])) / 200
        x, _, turned = map(
            float, re.findall(r"-?[\d.]+", path.locator(".end").get_attribute("transform"))
        )
        # The T's goal is the middle of the board, turned by an eighth.
        assert ((x - zero) / scale, -turned) == pytest.approx((256, 45), abs=3)
        expect(path.locator(".mover path")).to_have_count(1)
        points = page.locator(".panel-trend polyline.colour0").get_attribute("points")
        heights = np.array([point.split(",")[1] for point in points.split()], float)
        assert abs(np.diff(heights)).max() < 300
        press(page, "3")
    assert len(frames) == 1


def test_the_ranking_plots_the_channel_that_it_blames(page, tmp_path):
    logs = hands.table([*range(60)])
    rng = np.random.default_rng(0)
    for joint in range(8):
        logs[f"joint{joint}"] = 1e-3 * np.sin(logs.index / 9 + joint)
    logs["joint5"] += (logs["take"] % 4 == 1) * rng.normal(0, 3e-4, len(logs))
    logs = logs[logs["take"] % 4 > 0]
    stars = {take: 1 if take % 4 == 1 else 5 for take in range(40) if take % 4}
    Path("stars.csv").write_text(
        "episode,rating\n" + "\n".join(f"{k},{v}" for k, v in stars.items())
    )
    columns = {"observations": ["x", "y", "joint*"], "actions": "to_*", "episode": "take"}
    ranking = lease_envs.rank(logs, "stars.csv", "ranked", **columns)
    assert "most of all in joint5" in ranking.reasons[ranking.scores.argmin()]
    page.goto((tmp_path / "ranked/ranking.html").as_uri())
    assert "joint5" in titles(page.locator(".player").first)
