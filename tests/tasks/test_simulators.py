import pickle
import subprocess
import sys

import h5py
import numpy as np
import pytest

from lease_envs import LeaseError, load_policy, make_simulator
from lease_envs.tasks.bundled import ACTION_NOISE, POLICIES
from lease_envs.tasks.simulation import episode_returns, with_noise
from lease_envs.tasks.table import TASKS, hopper_fell


@pytest.mark.parametrize(("robot", "rows"), [("hopper", 761), ("halfcheetah", 2000)])
def test_real_slices_replay(shared, robot, rows):
    env = make_simulator(f"{robot}-medium").unwrapped
    with h5py.File(shared / f"d4rl-slices/{robot}_medium-v2.hdf5") as file:
        positions, velocities = file["infos/qpos"][:], file["infos/qvel"][:]
        # Hopper's velocities were stored clipped, so rows at the clip cannot be replayed.
        replayable = np.flatnonzero((abs(velocities) != 10).all(axis=1))
        assert len(replayable) == rows
        for row in replayable:
            env.set_state(positions[row], velocities[row])
            observation, reward, terminated, _, _ = env.step(file["actions"][row])
            assert abs(observation - file["next_observations"][row]).max() < 1e-4
            assert reward == pytest.approx(file["rewards"][row], abs=1e-4)
            assert terminated == file["terminals"][row]
        np.testing.assert_allclose(env.init_qpos, positions[0], atol=0.1)


def test_walker_has_d4rls_masses_and_friction():
    env = pickle.loads(pickle.dumps(make_simulator("walker2d-medium").unwrapped))
    # A cylinder of radius 0.05 and length 0.4 + 0.05, at a density of 1000.
    assert env.model.body("torso").mass[0] == pytest.approx(np.pi * 0.05**2 * 0.45 * 1000)
    assert env.model.geom("foot_geom").friction[0] == 0.9


@pytest.mark.parametrize("robot", ["door", "hammer", "pen"])
def test_adroit_rewards_match_the_real_slices(shared, robot):
    """The first steps of a real episode, replayed from its stored state."""
    env = make_simulator(f"{robot}-expert").unwrapped
    env.reset(seed=0)
    with h5py.File(shared / f"d4rl-slices/{robot}-expert-v1.hdf5") as file:
        state = {key: np.float64(file[f"infos/{key}"][0]) for key in env._state_space}
        env.set_env_state(state)
        rewards = [env.step(action)[1] for action in file["actions"][:3]]
        np.testing.assert_allclose(rewards, file["rewards"][:3], atol=5e-3)


@pytest.mark.parametrize("task", ["hopper-medium", "walker2d-medium", "pen-human"])
def test_termination_rules_agree_with_the_simulators(task):
    env, rule, ends = make_simulator(task), TASKS[task].robot.terminated, 0
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(600):
        observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
        assert rule(observation[None])[0] == terminated
        if terminated or truncated:
            env.reset()
            ends += terminated
    assert ends > 0


def test_hopper_falls_on_large_negative_values_and_nan():
    states = np.tile(np.eye(11)[0], (3, 1))
    states[1, 6], states[2, 6] = -101, np.nan
    assert hopper_fell(states).tolist() == [False, True, True]


def test_time_limits_are_d4rls():
    names = ("halfcheetah-medium", "pen-expert", "door-expert", "hammer-expert")
    assert [make_simulator(n).spec.max_episode_steps for n in names] == [1000, 100, 200, 200]


@pytest.mark.parametrize(
    ("policy", "low", "high"),
    [
        ("hopper-medium", 35, 65),
        ("hopper-expert", 95, 150),
        ("walker2d-medium", 35, 70),
        ("walker2d-expert", 90, 150),
        ("halfcheetah-medium", 35, 70),
        ("halfcheetah-expert", 70, 150),
    ],
)
@pytest.mark.slow
def test_bundled_policies_are_small_and_score_as_named(policy, low, high):
    path, task = POLICIES / f"{policy}.safetensors", TASKS[policy.replace("expert", "medium")]
    act = with_noise(load_policy(path), ACTION_NOISE, np.random.default_rng(0))
    episodes = 30 if "medium" in policy and "cheetah" not in policy else 10
    returns = episode_returns(act, [make_simulator(task.name) for _ in range(episodes)], 0)
    assert low <= task.robot.score(returns.mean()) <= high
    assert path.stat().st_size <= 300_000


def test_a_mistyped_task_gets_a_suggestion():
    with pytest.raises(LeaseError, match="Did you mean 'hopper-medium'"):
        make_simulator("hoper-medium")


def test_a_missing_adroit_extra_names_the_install_command():
    code = (
        "import sys, lease_envs; sys.modules['gymnasium_robotics'] = None\n"
        "try: lease_envs.make_simulator('door-human')\n"
        "except lease_envs.LeaseError as error: print(error)"
    )
    assert "pip install 'gymnasium-robotics" in subprocess.check_output(
        [sys.executable, "-c", code], text=True
    )
