"""Working the labelling page as a person does."""

import re
from pathlib import Path

from playwright.sync_api import expect

PHONE, LAPTOP = {"width": 375, "height": 667}, {"width": 1366, "height": 650}
expect.set_options(timeout=20_000)


def ready(page):
    page.wait_for_selector("body[aria-busy=false]")


def visit(page, address):
    page.goto(address)
    ready(page)
    return page


def press(page, key):
    with page.expect_response(re.compile("/api/")):
        page.keyboard.press(key)
    ready(page)


def answers(path="mine-labels.csv", column=5):
    return [line.split(",")[column] for line in Path(path).read_text().splitlines()[1:]]


def first_rows(within, length=40, first_episode=0):
    places = within.locator("h3 small").all_text_contents()
    numbers = [[*map(int, re.findall(r"\d+", place))] for place in places]
    return [length * (found[0] - first_episode) + found[-1] for found in numbers]
