"""Builds that are killed, and builds that race."""

import signal
import subprocess
import sys

import minari
import pytest

from lease_envs import ModelEnv, build
from lease_envs.builds.names import build_names
from tests import toy

KILLED = """
import os, pathlib, pkgutil, signal, sys
import lease_envs
from tests import toy

owner, name = sys.argv[1].rsplit(".", 1)
owner, calls = pkgutil.resolve_name(owner), iter(range(1, 1000))
original = getattr(owner, name)

def die_afterwards(*args, **kwargs):
    result = original(*args, **kwargs)
    if next(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return result

setattr(owner, name, die_afterwards)
lease_envs.build(sys.argv[3], toy.logs(), replace=True, **toy.QUICK)
"""


def kill_after(function, call, name):
    result = subprocess.run([sys.executable, "-c", KILLED, function, str(call), name])
    assert result.returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("function", "call", "finished"),
    [
        ("lease_envs.algorithm.fit_dynamics", 1, False),
        ("lease_envs.builds.store.save_file", 3, False),
        ("lease_envs.builds.export.EpisodeBuffer", 20, True),
    ],
)
@pytest.mark.slow
def test_a_killed_build_leaves_nothing_half_done_and_blocks_nothing(
    tmp_path, function, call, finished
):
    kill_after(function, call, "victim")
    assert build_names() == ["victim"] * finished
    assert not minari.list_local_datasets()
    build("victim", toy.logs(), **toy.QUICK)
    assert minari.load_dataset("lease/victim-v0").total_steps == 1600
    assert not list(tmp_path.glob("*/*/.*.draft"))


def test_a_replacement_killed_between_its_renames_gives_the_old_build_back(builds):
    old = minari.load_dataset("lease/toy-v0").storage.metadata["lease"]["fingerprint"]
    kill_after("pathlib.Path.rename", 1, "toy")
    assert ModelEnv("toy", fingerprint=old).reset()[0].shape == (2,)


RACER = """
import gymnasium, minari
from lease_envs.builds import making
from lease_envs.settings import PRESETS
from tests import toy

PRESETS["fast"] = PRESETS["fast"].updated(bundled_steps=2000, **toy.QUICK)
learn = making.learn
making.learn = lambda *args, **options: print("trained") or learn(*args, **options)
start, _ = gymnasium.make("LEASE-hopper-medium-v0").reset(seed=0)
print(start.tolist(), minari.load_dataset("lease/hopper-medium-v0").total_steps)
"""


@pytest.mark.slow
def test_four_processes_asking_for_one_env_make_one_build():
    command = [sys.executable, "-c", RACER]
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    outputs = [racer.communicate()[0].splitlines() for racer in racers]
    assert [racer.returncode for racer in racers] == [0] * 4
    assert sum(lines.count("trained") for lines in outputs) == 1
    assert len({lines[-1] for lines in outputs}) == 1
    assert list(minari.list_local_datasets()) == ["lease/hopper-medium-v0"]
