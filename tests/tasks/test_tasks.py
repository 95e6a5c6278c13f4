"""Every task from data to a few steps of each agent, and the real crowd's labels."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as check_sb3_env

from lease_agents import cql, iql
from lease_envs import build, cli, load_policy, make_simulator
from lease_envs.builds.build import load_build
from lease_envs.tasks.table import TASKS
from tests import toy
from tests.conftest import DOOR_CROWD

ALWAYS = ("walker2d-medium", "halfcheetah-medium", "pen-human", "hammer-human")
ADROIT_FILES = {
    "pen-human": "d4rl-slices/pen-human-v1.hdf5",
    "hammer-human": "d4rl-slices/hammer-human-v1.hdf5",
    "door-human": "recorded/door-human.hdf5",
    **{f"{robot}-expert": f"recorded/{robot}-expert.hdf5" for robot in ("pen", "door", "hammer")},
}


def train_both(name):
    sizes = {"steps": 8, "hidden_units": 16, "batch_size": 16, "eval_episodes": 1}
    return [agent.train(agent.Args(env_id=f"LEASE-{name}", **sizes)) for agent in (iql, cql)]


@pytest.mark.filterwarnings("ignore::lease_envs.LeaseWarning")
@pytest.mark.parametrize(
    "task",
    [
        pytest.param(task, id=name, marks=[] if name in ALWAYS else pytest.mark.slow)
        for name, task in TASKS.items()
    ],
)
def test_a_task_builds_passes_both_checkers_and_trains(task, request):
    assert gymnasium.spec(f"LEASE-{task.name}-v0").max_episode_steps == task.robot.max_episode_steps
    dataset = None
    if not task.bundled_policies:
        dataset = request.getfixturevalue("shared") / ADROIT_FILES[task.name]
    settings = toy.TINY | {"dynamics_steps": 50, "bundled_steps": 1000, "test_labels": 100}
    results = build("trial", dataset, task=task.name, **settings).manifest["results"]
    assert results["held_out"]["accuracy"]["selected"] > 0.65
    env = gymnasium.make("LEASE-trial-v0").unwrapped
    check_env(env)
    check_sb3_env(env)
    by_iql, by_cql = train_both("trial")
    assert np.isfinite([by_iql["score"], by_cql["score"]]).all()
    assert by_iql["settings"]["expectile"] == (0.8 if dataset else 0.7)


def test_the_door_crowd_builds_from_minari_and_trains_both_agents(shared, door_minari, capsys):
    labels = ["--labels", str(shared / DOOR_CROWD), "--num-labels", "100", "--test-labels", "200"]
    data = ["--task", "door-human", "--dataset", door_minari]
    cli.main(["build", "door-crowd", *data, *labels, *toy.flags(toy.QUICK)])
    printed, stored = capsys.readouterr().out, load_build("door-crowd")
    accuracy = stored.manifest["results"]["held_out"]["accuracy"]["pretrained"]
    assert accuracy > 0.7 and f"{accuracy:.3f}" in printed
    assert "100 with 11 ties (Uni-RLHF's crowd)" in printed
    for result in train_both("door-crowd"):
        # The score is that of the saved policy in the door's simulator, on D4RL's scale.
        simulator, policy = make_simulator("door-human"), load_policy(result["folder"])
        observation, total = simulator.reset(seed=1_000_000)[0], 0
        for _ in range(200):
            observation, reward, *_ = simulator.step(policy(observation))
            total += reward
        assert result["score"] == pytest.approx((total + 56.512833) / 29.3708214, abs=1e-3)
