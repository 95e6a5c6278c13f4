"""Take the docs' pictures of the labelling page and the report, in Chromium.

python -m benchmarks.pictures
"""

import io
import shutil
import tempfile
import threading
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, sync_playwright

import lease_envs
from benchmarks.records import ROOT
from lease_envs.apps.labelling.launch import prepare
from lease_envs.apps.report.page import write_report

IMAGES = ROOT / "docs" / "images"
TASK = "hopper-medium-expert"
SPEED = 5
CHANNELS = [f"{SPEED}=Forward speed (m/s)", "0=Height (m)"]
READY = "body[aria-busy=false]"


def capture(page: Page, width: int) -> Image.Image:
    image = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    return image.resize((width, width * image.height // image.width), Image.Resampling.LANCZOS)


def labelling(page: Page, folder: Path) -> None:
    """A script answers by speed; the pictures show the pairs after its first 45 answers."""
    server = prepare(TASK, labels=folder / "labels.csv", chosen_channels=CHANNELS, seed=0).listen(
        "127.0.0.1", 0
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    page.set_viewport_size({"width": 1160, "height": 680})
    with page.expect_response("**/api/pair*") as reply:
        page.goto(f"http://127.0.0.1:{server.socket.getsockname()[1]}")
    frames = []
    for count in range(48):
        page.wait_for_selector(READY)
        for step in range(0, 50, 2) if count >= 45 else ():
            page.locator(".scrub").fill(str(step))
            page.wait_for_timeout(40)
            frames.append(capture(page, 760))
        first, second = (sum(clip["values"][SPEED]) for clip in reply.value.json()["clips"])
        with page.expect_response("**/api/answer*") as reply:
            page.keyboard.press("1" if first > second else "2")
    page.wait_for_selector(READY)
    page.screenshot(path=IMAGES / "labelling.png")
    frames[0].save(
        IMAGES / "labelling.webp", save_all=True, append_images=frames[1:], duration=66, loop=0
    )
    server.shutdown()


def report(page: Page, folder: Path) -> None:
    write_report(lease_envs.build(TASK).name, folder / "report.html", chosen_channels=CHANNELS)
    page.set_viewport_size({"width": 920, "height": 1400})
    page.goto((folder / "report.html").as_uri())
    page.wait_for_timeout(800)
    capture(page, 920).save(IMAGES / "report.webp", quality=85)


if __name__ == "__main__":
    IMAGES.mkdir(exist_ok=True)
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as scratch:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        labelling(browser.new_page(), Path(scratch))
        report(browser.new_page(), Path(scratch))
