"""The adapters, against the real libraries, on values in the last episode."""

import runpy
import sys

import minari
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO, SAC

from lease_envs import LearnedReward, LeaseError, Refiner, build, make_simulator
from lease_envs.builds.build import load_build
from lease_envs.integrations.d3rlpy import to_d3rlpy
from lease_envs.integrations.sb3 import ModelVecEnv, RefineCallback
from lease_envs.integrations.torchrl import to_torchrl
from tests import toy
from tests.conftest import ROOT

pytestmark = pytest.mark.usefixtures("builds")


def steps_of(name):
    """What plain Minari holds: observations, actions, rewards, successors, terminations."""
    episodes = list(minari.load_dataset(name))
    assert {bool(episode.terminations[-1]) for episode in episodes} == {True, False}
    rows = [
        (e.observations[:-1], e.actions, e.rewards, e.observations[1:], e.terminations)
        for e in episodes
    ]
    return [np.concatenate(column) for column in zip(*rows, strict=True)]


def test_d3rlpy_gets_every_step_of_every_episode():
    buffer, (observations, actions, rewards, successors, ends) = (
        to_d3rlpy("lease/toy-v0"),
        steps_of("lease/toy-v0"),
    )
    assert buffer.transition_count == len(rewards)
    for row in range(len(rewards)):
        found = buffer.transition_picker(*buffer.buffer[row])
        assert (found.reward.item(), found.terminal) == (rewards[row], ends[row])
        np.testing.assert_array_equal(
            [found.observation, found.action], [observations[row], actions[row]]
        )
        if not ends[row]:
            np.testing.assert_array_equal(found.next_observation, successors[row])


def test_torchrl_gets_every_step_of_every_episode():
    buffer = to_torchrl("lease/toy-v0", batch_size=32)
    keys = [
        "observation",
        "action",
        ("next", "reward"),
        ("next", "observation"),
        ("next", "terminated"),
    ]
    for key, expected in zip(keys, steps_of("lease/toy-v0"), strict=True):
        np.testing.assert_array_equal(buffer[:][key].squeeze(-1), expected)
    assert buffer[:]["next", "done"].sum() == 40 and buffer[:]["episode"][-1] == 39
    batch = buffer.sample()
    np.testing.assert_array_equal(
        batch["next", "observation"], toy.step(batch["observation"], batch["action"])
    )


def drawn_by_d3rlpy(weights):
    np.random.seed(0)
    return to_d3rlpy("lease/toy-v0", weights=weights).sample_transition_batch(4000).observations


def drawn_by_torchrl(weights):
    torch.manual_seed(0)
    return to_torchrl("lease/toy-v0", 4000, weights=weights).sample()["observation"].numpy()


@pytest.mark.parametrize("drawn", [drawn_by_d3rlpy, drawn_by_torchrl])
def test_steps_are_drawn_by_their_episodes_weights(drawn):
    episodes = [e.observations[:-1] for e in minari.load_dataset("lease/toy-v0")]
    weights = np.zeros(40)
    weights[[5, 39]] = 1, 3
    seen = [row.tobytes() for row in drawn(weights)]
    light, heavy = ({row.tobytes() for row in episodes[index]} for index in (5, 39))
    assert set(seen) == light | heavy
    share = len(episodes[5]) / (len(episodes[5]) + 3 * len(episodes[39]))
    assert np.mean([row in light for row in seen]) == pytest.approx(share, abs=0.03)

    with pytest.raises(LeaseError, match="has 40 episodes"):
        drawn(weights[1:])
    for wrong in (0 * weights, weights - 0.01, weights * np.nan):
        with pytest.raises(LeaseError, match="finite and not negative"):
            drawn(wrong)


def test_the_vec_env_reports_the_true_last_observation_in_every_episode():
    envs = ModelVecEnv("toy", 2, max_episode_steps=30, report_uncertainty=True)
    envs.seed(0)
    observations, stored, ends = envs.reset(), load_build("toy"), []
    actions = np.float32([[4.5, 2.5], [2.5, 2.5]])
    for _ in range(90):
        successors, rewards, dones, infos = envs.step(actions)
        np.testing.assert_allclose(rewards, stored.reward(observations, actions), atol=1e-4)
        for i in np.flatnonzero(dones):
            assert (
                abs(infos[i]["terminal_observation"] - toy.step(observations[i], actions[i])).max()
                < 0.1
            )
            assert successors[i].tolist() in stored.start_states.tolist()
            ends.append((i, infos[i]["TimeLimit.truncated"]))
        observations = successors
    assert set(ends) == {(0, False), (1, True)} and ends.count((1, True)) == 3
    assert infos[1]["reward_uncertainty"] > 0


@pytest.mark.parametrize("name", ["toy-paper", "hop-paper"])
def test_the_callback_refines_once_and_relabels_the_replay_buffer(name):
    if name == "hop-paper":
        build(name, task="hopper-medium-expert", bundled_steps=3000, **toy.PAPER)
        env = LearnedReward(make_simulator("hopper-medium"), name)
    else:
        env = ModelVecEnv(name, 4)
    learner = SAC(
        "MlpPolicy", env, buffer_size=1000, batch_size=8, policy_kwargs={"net_arch": [8]}, seed=0
    )
    refiner = Refiner(name, total_steps=160, horizon=2)
    learner.learn(160, callback=RefineCallback(refiner))
    buffer = learner.replay_buffer
    steps = (
        buffer.observations[: buffer.pos],
        learner.policy.unscale_action(buffer.actions[: buffer.pos]),
    )
    assert refiner.record["pairs_kept"] > 0
    np.testing.assert_allclose(buffer.rewards[: buffer.pos], refiner.reward(*steps), atol=1e-4)
    assert abs(refiner.reward(*steps) - load_build(name).pretrained(*steps)).max() > 1e-3


def test_the_callback_refuses_an_env_with_its_own_reward():
    with pytest.raises(LeaseError, match="LearnedReward"):
        PPO("MlpPolicy", make_simulator("hopper-medium")).learn(
            1, RefineCallback(Refiner("hop", 9))
        )


@pytest.mark.parametrize(
    ("library", "expected"),
    [("sb3", "'pairs_made': 200"), ("d3rlpy", "1600 transitions"), ("torchrl", "1600 transitions")],
)
def test_the_examples_run(library, expected, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "toy-paper", "10"])
    runpy.run_path(str(ROOT / f"examples/with_{library}.py"))
    printed = capsys.readouterr().out
    assert (
        expected in printed
        and "ESTIMATED RETURN" in printed
        and "nan" not in printed.split("Trained")[-1]
    )
