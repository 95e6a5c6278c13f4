"""The main path in real headless Firefox: label, build, and read the report."""

import shutil
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from lease_envs import build, cli, load_dataset
from lease_envs.apps.labelling.launch import prepare
from tests import plant

driver = pytest.importorskip("marionette_driver")
By, Wait, Keys = driver.By, driver.Wait, driver.keys.Keys


@pytest.fixture
def firefox(tmp_path):
    if (program := shutil.which("firefox-esr") or shutil.which("firefox")) is None:
        pytest.skip("Firefox is not installed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"marionette.port": port, "network.dns.disabled": "true"}
    (profile := tmp_path / "profile").mkdir()
    (profile / "user.js").write_text(
        "".join(f'user_pref("{k}", {v});' for k, v in settings.items())
    )
    # The driver's own launcher forks, which can hang in a process that has threads.
    with subprocess.Popen([program, "--headless", "--marionette", "--profile", profile]) as process:
        try:
            browser = driver.marionette.Marionette(port=port)
            browser.raise_for_port(timeout=120)
            browser.start_session()
            yield browser
            browser.delete_session()
        finally:
            process.kill()


def test_label_undo_build_and_report(firefox):
    def texts(selector):
        return [found.text for found in firefox.find_elements(By.CSS_SELECTOR, selector)]

    def press(key, count):
        firefox.actions.sequence("key", "keyboard").send_keys(key).perform()
        Wait(firefox, 30).until(lambda _: texts("[aria-busy=false] #count") == [str(count)])

    data = load_dataset(plant.logs(), **plant.COLUMNS)
    server = prepare("tank", dataset=data, seed=0).listen("127.0.0.1", 0)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    firefox.navigate(f"http://127.0.0.1:{server.port}/")
    Wait(firefox, 30).until(lambda _: texts("[aria-busy=false] #count") == ["0"])
    for count in range(1, 9):
        first, second = (float(text.split()[-1]) for text in texts("figcaption b"))
        press(Keys.LEFT if first < second else Keys.RIGHT, count)
    firefox.refresh()
    Wait(firefox, 30).until(lambda _: texts("[aria-busy=false] #count") == ["8"])
    press("u", 7)
    server.shutdown()

    built = build(
        "tank", data, "tank-labels.csv", **plant.SMALL | {"dynamics_steps": 30, "folds": 0}
    )
    labels = built.preferences
    errors = [abs(data.readings[rows] @ [1, -1]).mean(1) for rows in (labels.first, labels.second)]
    assert len(labels) == 7 and ((errors[0] > errors[1]) == labels.labels).all()
    cli.main(["report", "tank"])
    firefox.navigate(Path("tank-report.html").resolve().as_uri())
    Wait(firefox, 30).until(lambda _: len(texts("#extremes figcaption b")) == 6)
    gaps = [float(text.split()[-1]) for text in texts("#extremes figcaption b")]
    assert max(gaps[:3]) < min(gaps[3:])
    assert firefox.find_element(By.CSS_SELECTOR, "#extremes polygon").rect["width"] > 100
