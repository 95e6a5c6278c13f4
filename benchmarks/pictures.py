"""Make the docs' pictures: a plant before and after, the labelling page and the report.

    python -m benchmarks.pictures

They show the field benchmark's heaters, and reuse its build and its run if there are any.
"""

import contextlib
import io
import shutil
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from playwright.sync_api import Page, sync_playwright

import lease_envs
from benchmarks.field import job
from benchmarks.field.plants import HEATERS, heater_loops
from benchmarks.field.sets import Controller, record
from benchmarks.records import ROOT, SEEDS
from lease_envs.apps.labelling.launch import prepare
from lease_envs.apps.report.page import write_report

IMAGES = ROOT / "docs" / "images"
SEED = SEEDS[0]
FOLDER = Path(f"runs/field/heaters-{SEED}")
ANSWERS = 45
READY = "body[aria-busy=false]"


def with_units(data: lease_envs.Transitions) -> lease_envs.Transitions:
    """As the header and the time column of a table would give them."""
    channels = replace(
        data.channels,
        readings=tuple(replace(channel, unit="°C") for channel in data.channels.readings),
        actions=tuple(replace(channel, unit="%") for channel in data.channels.actions),
    )
    return replace(data, channels=channels.as_stated(), rate=1 / 5)


def before_and_after(policy: lease_envs.Policy) -> None:
    """The first episode of the logs, and the policy in the simulator with the same set points."""
    controllers: dict[str, Callable[[np.random.Generator], Controller]] = {
        "Before: the logged PI loops": heater_loops,
        "After 100 comparisons": lambda _: policy,
    }
    figure = Figure((10, 3), dpi=130, layout="constrained")
    plots = figure.subplots(1, 2, sharey=True)
    for plot, (title, controller) in zip(plots, controllers.items(), strict=True):
        episode = record(HEATERS.simulator(), controller, 1)
        minutes = np.arange(len(episode["rewards"])) * 5 / 60
        for heater, colour in enumerate(("tab:red", "tab:blue")):
            temperatures, setpoints = episode["observations"][:, heater::2].T
            plot.plot(minutes, temperatures, color=colour, label=f"Heater {heater + 1}")
            plot.step(minutes, setpoints, "--", color=colour, linewidth=1, label="Its set point")
            plot.fill_between(minutes, temperatures, setpoints, color=colour, alpha=0.12)
        plot.set(title=f"{title}, {-episode['rewards'].mean():.1f} °C off", xlabel="Minutes")
        plot.spines[["top", "right"]].set_visible(False)
    plots[0].set_ylabel("°C")
    plots[1].legend(loc="lower right", ncols=2, frameon=False)
    figure.savefig(IMAGES / "heaters.webp", pil_kwargs={"quality": 90})


def save(page: Page, name: str) -> None:
    Image.open(io.BytesIO(page.screenshot())).convert("RGB").save(IMAGES / name, quality=90)


def labelling(page: Page, data: lease_envs.Transitions) -> None:
    """The pair after a script's first answers."""
    server = prepare("heaters-page", dataset=data, seed=0).listen("127.0.0.1", 0)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    page.set_viewport_size({"width": 1160, "height": 720})
    with page.expect_response("**/api/pair*") as reply:
        page.goto(f"http://127.0.0.1:{server.socket.getsockname()[1]}")
    assert HEATERS.teacher is not None
    for _ in range(ANSWERS):
        page.wait_for_selector(READY)
        clips = (np.transpose(clip["values"]) for clip in reply.value.json()["clips"])
        first, second = (HEATERS.teacher(clip[:, :4], clip[:, 4:]).sum() for clip in clips)
        with page.expect_response("**/api/answer*") as reply:
            page.keyboard.press("1" if first > second else "2")
    page.wait_for_selector(READY)
    save(page, "labelling.webp")
    server.shutdown()


def report(page: Page, name: str) -> None:
    run = Path("runs/best")
    lease_envs.check(name, run, teacher=HEATERS.teacher, mistake_rate=0.15)
    write_report(name, path := Path("report.html"), [run])
    page.set_viewport_size({"width": 920, "height": 1500})
    page.goto(path.resolve().as_uri())
    page.wait_for_selector("polyline")
    save(page, "report.webp")


def main() -> None:
    build = job.make_build("heaters", HEATERS, HEATERS.logs(), SEED, FOLDER)
    run = Path(job.improved(build, FOLDER)["folder"]).resolve()
    before_and_after(lease_envs.load_policy(run))
    data = with_units(build.data)
    lease_envs.build(build.name, data, FOLDER / "labels.csv", seed=SEED)
    with (
        sync_playwright() as playwright,
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
    ):
        shutil.copytree(run, "runs/best")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        labelling(browser.new_page(), data)
        report(browser.new_page(), build.name)


if __name__ == "__main__":
    main()
