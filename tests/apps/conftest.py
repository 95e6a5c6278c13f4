import re
import shutil
import threading

import pytest
from playwright.sync_api import sync_playwright

from lease_envs import load_dataset
from lease_envs.apps.labelling.launch import prepare
from tests import toy

DATA = load_dataset(toy.logs())


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        own, trouble = re.compile(r"http://127\.0\.0\.1:|data:|file:"), []
        context.on("request", lambda request: own.match(request.url) or trouble.append(request.url))
        context.on("weberror", lambda error: trouble.append(error.error))
        yield context.new_page()
        assert not trouble


@pytest.fixture
def serve():
    """Starts `lease label` in this process, in place of the one before, and gives its address."""
    servers = []

    def stop():
        for server in servers[-1:]:
            server.shutdown()
            server.server_close()

    def start(dataset=DATA, **options):
        stop()
        ready = prepare("mine", dataset=dataset, **{"segment_length": 10, "seed": 0} | options)
        servers.append(server := ready.listen("127.0.0.1", servers[-1].port if servers else 0))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.port}/"

    yield start
    stop()
