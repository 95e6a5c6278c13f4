"""The agents' losses against values worked out by hand."""

import math

import pytest
import torch
from torch import tensor

from lease_agents import cql, iql
from lease_agents.data import Batch

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
PLAIN = {"hidden_layers": 1, "hidden_units": 2, "discount": 0.5, "precision": "float32"}
BATCH = Batch(
    observations=tensor([[1.0], [2.0]]),
    actions=tensor([[0.5], [-0.5]]),
    rewards=tensor([1.0, 3.0]),
    next_observations=tensor([[3.0], [4.0]]),
    continues=tensor([1.0, 0.0]),
)


def make_linear(networks, *members):
    """Make each member compute weights . x, through a hidden layer that stays positive."""
    with torch.no_grad():
        for index, weights in enumerate(members):
            weights = tensor(weights).reshape(networks.weights[0].shape[1], -1)
            outputs = weights.shape[1]
            networks.weights[0][index] = torch.nn.functional.pad(weights, (0, 2 - outputs))
            networks.weights[1][index] = torch.eye(2)[:, :outputs]
        networks.biases[0].fill_(20)
        networks.biases[1].fill_(-20)


def test_iql_losses():
    args = iql.Args(**PLAIN, expectile=0.7, inverse_temperature=3)
    agent = iql.Agent(1, 1, args)
    make_linear(agent.critics, [1.0, 2.0], [2.0, 0.0])  # Q = (2, 1) and (2, 4)
    make_linear(agent.targets, [2.0, 4.0], [3.0, 0.0])  # the lower target = (3, 2)
    make_linear(agent.value, [1.25])  # V = (1.25, 2.5), V' = (3.75, 5), advantage = (1.75, -0.5)
    make_linear(agent.actor, [0.25])
    agent.log_std.data.fill_(math.log(2))
    total, metrics = iql.total_loss(agent, BATCH, args)

    target = 1 + 0.5 * 3.75  # The second step terminates, so its target is its reward, 3.
    critic = ((2 - target) ** 2 + 4) / 2 + ((2 - target) ** 2 + 1) / 2
    value = (0.7 * 1.75**2 + 0.3 * 0.5**2) / 2
    errors = [0.5 - math.tanh(0.25), -0.5 - math.tanh(0.5)]
    surprise = [error**2 / 8 + math.log(2) + LOG_SQRT_2PI for error in errors]
    actor = (100 * surprise[0] + math.exp(-1.5) * surprise[1]) / 2  # exp(5.25) is held at 100.
    expected = {"critic_loss": critic, "value_loss": value, "actor_loss": actor, "q": 2.25}
    assert {k: v.item() for k, v in metrics.items()} == pytest.approx(expected, rel=1e-4)
    assert total.item() == pytest.approx(critic + value + actor, rel=1e-4)
    total.backward()
    # Only the value loss moves V's output bias: -2 x mean(weight x advantage).
    assert agent.value.biases[1].grad.item() == pytest.approx(-(0.7 * 1.75 - 0.3 * 0.5))


def test_cql_losses():
    args = cql.Args(**PLAIN, sampled_actions=1, cloning_weight=2)
    agent = cql.Agent(1, 1, args)
    make_linear(agent.critics, [1.0, 2.0], [2.0, 0.0])
    make_linear(agent.targets, [1.0, 1.0], [3.0, 0.0])
    make_linear(agent.actor, [0.25, 0.0])  # mean = s / 4, deviation 1
    agent.log_entropy_weight.data.fill_(math.log(0.5))
    noise = tensor([[0.0, 1.0], [-0.5, -1.0]])[..., None, None].expand(2, 2, 2, 1)
    total, metrics = cql.total_loss(agent, BATCH, noise, torch.full((1, 2, 1), 0.2), args)

    def draw(state, z):
        action = math.tanh(state / 4 + z)
        return action, -z * z / 2 - LOG_SQRT_2PI - math.log(1 - action**2)

    critics = [lambda s, a: s + 2 * a, lambda s, a: 2 * s]
    expected = dict.fromkeys(metrics, 0.0)
    bias_gradient = 0
    for s, a, following, target in ((1, 0.5, 3, 1 + 0.5 * (3 + draw(3, -0.5)[0])), (2, -0.5, 4, 3)):
        sampled = [(0.2, math.log(0.5)), draw(s, 1), draw(following, -1)]
        own, log_own = draw(s, 0)
        for q in critics:
            soft_maximum = math.log(sum(math.exp(q(s, b) - log_p) for b, log_p in sampled))
            expected["conservative_loss"] += 5 * (soft_maximum - q(s, a)) / 2
            expected["critic_loss"] += (q(s, a) - target) ** 2 / 2
            expected["q"] += q(s, a) / 4
            bias_gradient += q(s, a) - target
        expected["actor_loss"] += (0.5 * log_own - min(q(s, own) for q in critics)) / 2
        expected["cloning_loss"] += 2 * (own - a) ** 2 / 2
        expected["entropy_loss"] += -math.log(0.5) * (log_own - 1) / 2
    assert {k: v.item() for k, v in metrics.items()} == pytest.approx(expected, rel=1e-4)
    assert total.item() == pytest.approx(sum(expected.values()) - expected["q"], rel=1e-4)
    total.backward()
    # The penalty ignores a shift of Q, and the actor's loss must not reach the critics.
    assert agent.critics.biases[1].grad.sum().item() == pytest.approx(bias_gradient, abs=1e-3)


def test_the_penalty_has_a_temperature():
    sampled = tensor([[[2.0], [4.0]]])
    found = cql.conservative_loss(tensor([[1.0]]), sampled, tensor([[0.0], [-2.0]]), temperature=2)
    assert found.item() == pytest.approx(2 * math.log(math.exp(1) + math.exp(3)) - 1)
