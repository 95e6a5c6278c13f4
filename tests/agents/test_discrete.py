"""Discrete actions, from CartPole's logs to a policy."""

import itertools

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import lease_envs
from benchmarks.field.sets import record
from lease_agents import cql, iql, ppo, rebrac
from tests import toy
from tests.agents.test_losses import BATCH, PLAIN, make_linear


def cartpole():
    """Two episodes of three are random, and the third balances, but for one step in ten."""
    slips = itertools.cycle([0.1, 1, 1])

    def controller(rng):
        slip = next(slips)
        return lambda x: rng.integers(2) if rng.random() < slip else int(x @ [0.1, 0.5, 3, 1] > 0)

    return record(gymnasium.make("CartPole-v1"), controller, 84)


def upright(observations, actions):
    return -abs(observations[:, 2])


@pytest.mark.slow
def test_cartpole_from_logs_to_policies_that_balance():
    logs = toy.without(cartpole(), "rewards")
    built = lease_envs.build("pole", logs, teacher=upright, **toy.TINY | {"cloning_steps": 150})
    env, envs = gymnasium.make("LEASE-pole-v0"), gymnasium.make_vec("LEASE-pole-v0", 2)
    check_env(env.unwrapped)
    assert (
        env.action_space
        == minari.load_dataset("lease/pole-v0").action_space
        == gymnasium.spaces.Discrete(2)
    )
    env.reset(options={"observation": np.zeros(4)})
    envs.reset(options={"observation": np.zeros(4)})
    # A push changes the cart's speed by 0.195.
    speeds = [env.step(1)[0][1], *envs.step([0, 1])[0][:, 1]]
    assert speeds == pytest.approx([0.195, -0.195, 0.195], abs=0.03)
    with pytest.raises(lease_envs.LeaseError, match="whole number below 2"):
        env.step(0.5)
    real = lease_envs.LearnedReward(gymnasium.make("CartPole-v1"), "pole")
    start, _ = real.reset(seed=0)
    assert real.step(1)[1] == pytest.approx(built.reward(start, 1))

    options = {"env_id": "LEASE-pole", "hidden_units": 32, "eval_env_id": "CartPole-v1"}
    for agent, steps in ((iql, 800), (cql, 800), (ppo, 2)):
        assert agent.train(agent.Args(**options, steps=steps))["return"] >= 475
    found = lease_envs.evaluate(
        "pole", {"guide": built.guide, "left": lambda x: np.zeros(len(x), int)}
    )
    assert found["guide"].value > 5 * found["left"].value
    with pytest.raises(lease_envs.LeaseError, match="continuous actions"):
        rebrac.train(rebrac.Args(**options))


@pytest.mark.parametrize(
    ("agent", "steps"), [(iql, 200), (cql, 200), (ppo, 3)], ids=["iql", "cql", "ppo"]
)
def test_every_agent_learns_the_choice_that_the_labels_want(agent, steps):
    """Each episode leans to one of three keys, and the teacher likes the last."""
    rng = np.random.default_rng(0)
    leanings = np.repeat(np.arange(40) % 3, 40)
    choices = np.where(rng.random(1600) < 0.7, leanings, rng.integers(3, size=1600))
    states = rng.normal(size=(1600, 2))
    logs = {"observations": states, "actions": choices, "timeouts": np.arange(1600) % 40 == 39}
    lease_envs.build("keys", logs, teacher=lambda _, actions: actions == 2, **toy.TINY)
    args = agent.Args(env_id="LEASE-keys", hidden_units=16, steps=steps, eval_episodes=0)
    actions = lease_envs.load_policy(agent.train(args)["folder"])(states)
    assert actions.dtype.kind == "i" and (actions == 2).mean() > 0.9


def test_the_discrete_losses():
    batch = BATCH._replace(actions=torch.eye(2))
    args = cql.Args(**PLAIN, cloning_weight=2)
    agent = cql.Agent(1, 2, args, discrete=True)
    make_linear(agent.critics, [1.0, 0.0, 2.0], [1.0, 0.0, 2.0])  # Q = s, or s + 2 for action 1.
    make_linear(agent.targets, [1.0, 0.0, 4.0], [9.0, 0.0, 0.0])
    make_linear(agent.actor, [0.0, 0.0])
    found = {key: value.item() for key, value in cql.discrete_loss(agent, batch, args)[1].items()}
    critic, penalty = (1 - (1 + 0.5 * 5)) ** 2 + (4 - 3) ** 2, 2 * np.log1p(np.exp(2)) - 2
    assert [*found.values()] == pytest.approx([critic, 5 * penalty, -2.5, 1, 2.5], rel=1e-5)

    agent = iql.Agent(1, 2, iql.Args(**PLAIN), discrete=True)
    make_linear(agent.actor, [1.0, 0.0])
    expected = (np.e * np.log1p(np.exp(-1)) + np.log1p(np.exp(2))) / 2
    assert iql.actor_loss(agent, batch, torch.tensor([1.0, 0]), 1).item() == pytest.approx(expected)
