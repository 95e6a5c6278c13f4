"""The public API: what agents may import, and opening builds."""

import ast
import shutil
import subprocess
import sys

import gymnasium
import minari
import numpy as np
import pytest

import lease_envs
from lease_envs import LeaseError, load_build
from tests import toy
from tests.conftest import ROOT

AGENTS = {path.stem for path in ROOT.glob("lease_agents/*.py") if "AGENT =" in path.read_text()}


@pytest.mark.parametrize("path", sorted(ROOT.glob("lease_agents/**/*.py")), ids=lambda p: p.name)
def test_agents_use_only_public_names_and_no_other_agent(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = [*getattr(node, "module", "").split("."), *alias.name.split(".")]
                package, *rest = filter(None, parts)
                if package == "lease_envs":
                    assert len(rest) == 1 and rest[0] in lease_envs.__all__
                assert package != "lease_agents" or not AGENTS & {*rest}


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_opening_a_build_registers_its_env_and_writes_nothing(builds, tmp_path):
    shutil.copytree(tmp_path / "lease/builds/toy", tmp_path / "lease/builds/arrived")
    before = snapshot(tmp_path)
    assert "LEASE-arrived-v0" not in gymnasium.registry
    assert isinstance(load_build("arrived"), lease_envs.Build)
    assert gymnasium.make("LEASE-arrived-v0").spec.max_episode_steps == 40
    with pytest.raises(LeaseError, match="has not been built"):
        load_build("hopper-medium")
    assert snapshot(tmp_path) == before


def test_a_tasks_dataset_that_came_without_its_build_is_never_overwritten(builds, tmp_path):
    (tmp_path / "lease/builds/hop").rename(tmp_path / "lease/builds/hopper-medium-expert")
    lease_envs.load_training_set("LEASE-hopper-medium-expert")
    shutil.rmtree(tmp_path / "lease")
    before, dataset = snapshot(tmp_path), minari.load_dataset("lease/hopper-medium-expert-v0")
    for opening in (dataset.recover_environment, lambda: lease_envs.ModelEnv(dataset.id[6:-3])):
        with pytest.raises(LeaseError, match=r"[Cc]opy (its|the build's) folder"):
            opening()
    assert len(lease_envs.load_training_set(dataset_id=dataset.id).data) == dataset.total_steps
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_making_an_env_leaves_the_allocator_alone():
    code = """
import sys, gymnasium, lease_envs
from tests import toy
lease_envs.PRESETS["fast"] = lease_envs.PRESETS["fast"].updated(bundled_steps=500, **toy.QUICK)
sys.addaudithook(lambda event, arguments: event == "ctypes.dlsym" and print(arguments[1]))
gymnasium.make("LEASE-hopper-medium-v0")
print("made")
from lease_agents.acceleration import keep_freed_memory
keep_freed_memory()
"""
    making, training = subprocess.check_output([sys.executable, "-c", code]).split(b"made")
    assert b"mallopt" not in making and (b"mallopt" in training or sys.platform != "linux")


def test_a_rollout_is_a_chain_of_steps(builds):
    world, starts = load_build("toy").world, np.float32([[1000, 1000], [1002.5, 1000]])
    actions = np.float32([[9, 2.5], [4.5, 2.5]])
    found = world.rollout(starts, lambda _: actions, 6, np.random.default_rng(0))
    states, rng = starts, np.random.default_rng(0)
    for t in range(6):
        states, _, ended, *_ = world.step(states, actions, rng)
        np.testing.assert_array_equal(found.observations[:, t + 1], states)
        np.testing.assert_array_equal(found.terminations[:, t], ended)
    assert found.terminations.any(axis=1).tolist() == [False, True]
    assert found.actions[0, 0].tolist() == [5, 2.5]


def test_first_use_makes_the_guide_and_the_judge_only_for_who_needs_them(monkeypatch):
    quick = lease_envs.PRESETS["fast"].updated(bundled_steps=1500, **toy.TINY)
    monkeypatch.setitem(lease_envs.PRESETS, "fast", quick)
    assert gymnasium.make("LEASE-halfcheetah-medium-v0").reset()[0].shape == (17,)
    built = load_build("halfcheetah-medium")
    assert not [*built.folder.glob("guide*"), *built.folder.glob("judge*")]
    assert minari.load_dataset("lease/halfcheetah-medium-v0").total_steps == 2000
    assert gymnasium.make("LEASE-halfcheetah-medium-v0", guided=True).reset()[0].shape == (23,)
    assert built.guide(np.zeros(17)).shape == (6,)
    assert lease_envs.build("halfcheetah-medium").fingerprint == built.fingerprint
