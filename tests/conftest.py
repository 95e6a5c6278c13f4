import contextlib
import http.server
import os
import shutil
import socket
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

import lease_envs
from lease_envs.builds import names
from tests import toy

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
DOOR_CROWD = "uni-rlhf/crowdsource_human_labels/door-human-v1_human_labels"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
threadpool_limits(1)


def use_store(patch, folder):
    patch.setenv("LEASE_HOME", str(folder / "lease"))
    patch.setenv("MINARI_DATASETS_PATH", str(folder / "minari"))
    patch.setenv("D4RL_DATASET_DIR", str(folder / "d4rl"))


@pytest.fixture(scope="session", autouse=True)
def offline(tmp_path_factory):
    """Every download goes to a loopback port that this run holds and that refuses connections."""
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        for name in ("LEASE_D4RL_URL", "LEASE_UNI_RLHF_URL", "HF_ENDPOINT"):
            patch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PYTHONPATH", os.fspath(ROOT))
        use_store(patch, tmp_path_factory.mktemp("store"))
        yield


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    use_store(monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def short_chains(request, monkeypatch):
    """Most tests need some reward, and not a well sampled one."""
    of_rewards = request.path.parent.name in ("rewards", "identify", "feedback", "tests")
    if not (of_rewards or request.node.get_closest_marker("long_chains")):
        monkeypatch.setattr("lease_envs.rewards.posterior.ITERATIONS", 24)


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real data in ../shared/data is not here")
    return SHARED


@pytest.fixture
def door_minari(shared, tmp_path):
    shutil.copytree(shared / "minari", tmp_path / "minari", copy_function=shutil.copyfile)
    for folder in [tmp_path / "minari", *(tmp_path / "minari").rglob("*/")]:
        folder.chmod(0o755)
    return "D4RL/door/human-v2"


@pytest.fixture(scope="session")
def _prebuilt(tmp_path_factory, offline):
    folder = tmp_path_factory.mktemp("prebuilt")
    with pytest.MonkeyPatch.context() as patch:
        use_store(patch, folder)
        checked = toy.TINY | {"folds": 3}
        lease_envs.build("toy", toy.logs(cliff=toy.CLIFF), ends="failure", **checked)
        lease_envs.evaluate("toy", {"guide": lease_envs.load_build("toy").guide})

        lease_envs.build("toy-paper", toy.logs(), **toy.PAPER)
        hopper = {"task": "hopper-medium-expert", "bundled_steps": 3000}
        lease_envs.build("hop", **hopper, **toy.TINY)
    return folder


@pytest.fixture
def builds(_prebuilt, tmp_path):
    """Copies of three tiny builds: `toy` (with a cliff), `toy-paper` (without) and `hop`."""
    shutil.copytree(_prebuilt, tmp_path, dirs_exist_ok=True)
    names.register_all()


@contextlib.contextmanager
def serving(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
