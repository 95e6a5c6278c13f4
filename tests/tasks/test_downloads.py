"""The d4rl source and Minari's remote, against servers on loopback."""

import functools
import hashlib
import http.server
import json
import pickle
import shutil
import subprocess
import sys
import threading
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest

from lease_envs import LeaseError, build, load_task_data
from lease_envs.tasks import downloads
from lease_envs.tasks.table import TASKS
from tests import toy
from tests.conftest import serving

HOPPER = TASKS["hopper-medium"]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A server of small stand-ins for hopper-medium's files, with their checksums swapped in."""
    root, data = tmp_path / "mirror", load_task_data(HOPPER.name, 2000)
    arrays = {"observations": data.observations, "actions": data.actions}
    arrays |= {"terminals": data.terminations, "timeouts": data.truncations}
    rng = np.random.default_rng(0)
    for name in downloads.CHECKSUMS:
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if name == HOPPER.d4rl_file:
            toy.write_hdf5(path, arrays)
        elif "/hopper-medium-v2" in name:
            values = rng.integers(*((0, 1700) if "indices" in name else (-1, 2)), 400)
            path.write_bytes(pickle.dumps(values, protocol=4))
        else:
            continue
        monkeypatch.setitem(
            downloads.CHECKSUMS, name, hashlib.sha256(path.read_bytes()).hexdigest()
        )
    with serving(functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)) as url:
        monkeypatch.setenv("LEASE_D4RL_URL", url)
        monkeypatch.setenv("LEASE_UNI_RLHF_URL", url)
        yield root


@pytest.mark.filterwarnings("ignore::lease_envs.LeaseWarning")
def test_the_d4rl_source_downloads_once_and_takes_the_crowds_first_hundred(mirror):
    stored = build("paper", task="hopper-medium", source="d4rl", **toy.QUICK)
    labels = stored.manifest["labels"]
    assert (labels["origin"], labels["count"], labels["held_out"]) == ("Uni-RLHF's crowd", 100, 200)
    assert (stored.manifest["source"], stored.preferences.first.shape) == ("d4rl", (100, 200))
    shutil.rmtree(mirror)
    again = build("paper", task="hopper-medium", source="d4rl", **toy.QUICK)
    assert again.fingerprint == stored.fingerprint


@pytest.mark.parametrize("fault", ["truncated", "missing"])
def test_a_failed_download_keeps_nothing_and_says_what_to_do(mirror, tmp_path, fault):
    served = mirror / HOPPER.d4rl_file
    served.write_bytes(served.read_bytes()[:1000])
    if fault == "missing":
        served.unlink()
    message = r"hopper_medium-v2\.hdf5 from http://127\.0\.0\.1:\d+/gym_mujoco_v2/.*--dataset FILE"
    with pytest.raises(LeaseError, match=message):
        build("paper", task="hopper-medium", source="d4rl")
    assert not [path for path in (tmp_path / "lease/downloads").rglob("*") if path.is_file()]


def test_a_silent_server_and_a_cut_connection_leave_nothing_behind(tmp_path, monkeypatch):
    content, faults, over = b"steps" * 1000, ["cut", "silent"], threading.Event()

    class Flaky(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fault = faults.pop() if faults else None
            if fault == "silent":
                over.wait(30)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:100] if fault else content)

    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 1)
    monkeypatch.setitem(downloads.CHECKSUMS, HOPPER.d4rl_file, hashlib.sha256(content).hexdigest())
    with serving(Flaky) as url:
        monkeypatch.setenv("LEASE_D4RL_URL", url)
        for _ in range(2):
            with pytest.raises(LeaseError, match="Try again"):
                downloads.fetch_dataset(HOPPER)
        path = downloads.fetch_dataset(HOPPER)
        over.set()
    assert path.read_bytes() == content
    assert not faults and list(path.parent.iterdir()) == [path]


def test_d4rls_cache_is_reused_only_if_it_is_whole(mirror, tmp_path):
    (tmp_path / "d4rl").mkdir()
    cached = tmp_path / "d4rl/hopper_medium-v2.hdf5"
    shutil.copy(mirror / HOPPER.d4rl_file, cached)
    assert downloads.fetch_dataset(HOPPER) == cached
    cached.write_bytes(cached.read_bytes()[:1000])
    assert downloads.fetch_dataset(HOPPER).read_bytes() == (mirror / HOPPER.d4rl_file).read_bytes()


def test_an_unreachable_server_is_an_error_and_no_other_source_steps_in():
    with pytest.raises(LeaseError, match=r"Could not download door-human-v1\.hdf5"):
        build("door-human")


def test_checksums_cover_every_task_and_match_the_real_labels(shared):
    assert all(task.d4rl_file in downloads.CHECKSUMS for task in TASKS.values())
    labels = {k: v for k, v in downloads.CHECKSUMS.items() if k.endswith(".pkl")}
    assert len(labels) == 18
    for name, checksum in labels.items():
        assert hashlib.sha256((shared / "uni-rlhf" / name).read_bytes()).hexdigest() == checksum


def hub_handler(repository):
    """The few routes of the Hugging Face Hub that Minari uses, for one repository, `far`."""
    files = {
        str(p.relative_to(repository)): p.read_bytes() for p in repository.rglob("*") if p.is_file()
    }
    info = {
        "id": "farama-minari/far",
        "sha": "0" * 40,
        "siblings": [{"rfilename": f} for f in files],
    }
    tree = [{"type": "file", "path": f, "size": len(c), "oid": "0" * 40} for f, c in files.items()]

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            if "/resolve/" in path:
                body = files.get(path.split("/resolve/")[1].split("/", 1)[1])
            else:
                reply = [info] if path == "/api/datasets" else tree if "/tree/" in path else info
                body = json.dumps(reply).encode()
            self.send_response(404 if body is None else 200)
            self.send_header("X-Error-Code", "EntryNotFound" * (body is None))
            self.send_header("X-Repo-Commit", info["sha"])
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

    return Hub


def test_a_minari_id_that_is_not_local_is_fetched_through_minari(tmp_path, monkeypatch):
    toy.write_minari("far/logs-v0", toy.episodes_of(toy.logs(3)))
    (tmp_path / "minari/far/namespace_metadata.json").write_text('{"datasets": ["far/logs-v0"]}')
    handler = hub_handler(tmp_path / "minari/far")
    shutil.rmtree(tmp_path / "minari")
    code = """
import shutil, lease_envs
print("steps", len(lease_envs.load_dataset("hf://farama-minari/far/logs-v0")))
shutil.rmtree("minari")
print("steps", len(lease_envs.load_dataset("far/logs-v0")))
try: lease_envs.load_dataset("far/other-v0")
except lease_envs.LeaseError as error: print(error)
"""
    with serving(handler) as url:  # The hub's client reads its address when it is imported.
        monkeypatch.setenv("HF_ENDPOINT", url)
        printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.count("steps 120") == 2 and "Minari could not download it" in printed
    assert not (tmp_path / "minari/far/other-v0").exists()
