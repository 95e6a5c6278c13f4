"""The guided env, its keywords, and the agents that train in the model."""

import csv
import json
import pickle
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from statistics import NormalDist

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from lease_agents import flags, improve, ppo, rebrac
from lease_agents.data import Batch
from lease_agents.improve import candidates, search, selection
from lease_envs import (
    Estimate,
    LeaseError,
    ModelEnv,
    ModelVectorEnv,
    build,
    load_build,
    load_policy,
)
from lease_envs.envs.rules import Rules
from lease_envs.evaluation.verdict import Evidence
from tests import toy
from tests.agents.test_agents import weights
from tests.agents.test_losses import BATCH, PLAIN, make_linear

pytestmark = pytest.mark.usefixtures("builds")
SMALL = {"env_id": "LEASE-toy", "hidden_units": 32, "eval_episodes": 0}
SIZES = {
    ppo: SMALL
    | {
        "preset": "fast",
        "num_envs": 64,
        "rollout_steps": 16,
        "batch_size": 256,
        "episode_steps": 20,
    },
    rebrac: SMALL | {"batch_size": 64, "model_share": 0.5},
}
both = pytest.mark.parametrize("agent", SIZES, ids=["ppo", "rebrac"])


def one_step(vector, state, action, name="toy", **keywords):
    keywords["standardise"] = False
    env = ModelVectorEnv(name, 2, **keywords) if vector else ModelEnv(name, **keywords)
    first, _ = env.reset(seed=0, options={"observation": state})
    np.testing.assert_array_equal(np.reshape(first, (-1, 2))[-1], np.float32(state))
    step = env.step([action] * 2 if vector else action)[:4]
    return [part[0] for part in step] if vector else step


@pytest.mark.parametrize("vector", [False, True])
def test_an_action_is_a_bounded_correction_to_the_guide(vector):
    stored, state = load_build("toy"), np.float32([1000, 1001])
    guide, width = stored.guide, stored.data.action_high - stored.data.action_low
    np.testing.assert_allclose(
        guide(state, [-0.25, -7]),
        np.maximum(guide(state) - guide.reach * [0.25, 1] * width / 2, 0),
        atol=1e-5,
    )
    plain = {"guided": True, "disagreement_penalty": 0, "noise": 0, "model_spread": 0}
    reached, reward, *_ = one_step(vector, state, [-0.25, -7], **plain, correction_penalty=0)
    np.testing.assert_allclose(reached, toy.step(state, guide(state, [-0.25, -1])), atol=0.02)
    assert reward == pytest.approx(stored.reward(state, guide(state, [-0.25, -1])), abs=1e-4)
    # The correction is clipped to (-0.25, -1), whose mean square is 17 / 32.
    charged = one_step(vector, state, [-0.25, -7], **plain)[1]
    assert charged == pytest.approx(reward - 0.3 * 17 / 32 * abs(reward), abs=1e-5)
    assert guide(state)[1] > 3  # The good episodes push upwards; the logs' mean is 2.5.


def test_guided_episodes_are_short_and_start_at_logged_states():
    env = gymnasium.make("LEASE-toy-v0", guided=True, horizon=3, standardise=False)
    logged = load_build("toy")
    check_env(env.unwrapped)
    starts = [env.reset(seed=seed)[0].tolist() for seed in range(30)]
    assert all(start in logged.data.observations.tolist() for start in starts)
    assert 2 < sum(start in logged.start_states.tolist() for start in starts) < 15
    assert [env.step([0, 0])[3] for _ in range(3)] == [False, False, True]
    copy = pickle.loads(pickle.dumps(env.unwrapped))
    np.testing.assert_array_equal(copy.step([0, 0])[0], env.step([0, 0])[0])


@pytest.mark.parametrize(
    ("transform", "ends"), [("positive", True), ("raw", True), ("negative", False)]
)
def test_leaving_the_data_costs_and_never_makes_an_end_attractive(transform, ends):
    build("signed", toy.logs(), reward_transform=transform, **toy.TINY | {"refinement": "fewer"})
    far, keywords = [985, 985], {"name": "signed", "guided": True}
    _, reward, ended, _ = one_step(False, far, [0, 0], **keywords)
    free = one_step(False, far, [0, 0], **keywords, disagreement_penalty=0)[1]
    assert ended == ends and reward < free - 0.2 and (reward >= 0) == ends
    assert not one_step(False, [1000, 1001], [0, 0], **keywords)[2]


@pytest.mark.parametrize("spread", [1, 3])
def test_an_episode_keeps_its_own_mixture_of_the_elites(spread):
    networks = toy.QUICK | {"dynamics_training": "paper"}  # Exact lines would not differ.
    stored, count = build("nets", toy.logs(), **networks), 4000
    state, action = np.float32([1001, 1000]), np.float32([5, 0])
    dynamics = stored.dynamics
    elites = dynamics.raw(dynamics.gaussian(np.r_[state, action][None])[0][:, 0])
    envs = ModelVectorEnv("nets", count, model_spread=spread, noise=0, precision="float32")

    def change():
        envs.load_state_dict(envs.state_dict() | {"states": torch.tensor(state).repeat(count, 1)})
        return envs.step(np.tile(action, (count, 1)))[0] - state

    envs.reset(seed=0)
    first, again = change(), change()
    np.testing.assert_array_equal(first, again)
    np.testing.assert_allclose(
        first.mean(0), elites.mean(0), atol=0.1 * spread * elites.std(0).max()
    )
    np.testing.assert_allclose(first.std(0), spread * elites.std(0), rtol=0.06)
    envs.reset(options={"reset_mask": np.arange(count) < 100})
    moved = (change() != first).any(axis=1)
    assert moved[:100].mean() > 0.9 and not moved[100:].any()
    single = ModelEnv("nets", model_spread=spread, noise=0)
    firsts = [
        single.reset(seed=i, options={"observation": state}) and single.step(action)[0]
        for i in range(300)
    ]
    np.testing.assert_allclose(np.std(firsts, 0, float), spread * elites.std(0), rtol=0.2)


@pytest.mark.parametrize(("calibrated", "plain", "guided"), [(0, 0, 0.5), (1, 1, 1)])
def test_a_guided_env_has_noise_even_where_calibration_left_none(calibrated, plain, guided):
    stored = replace(load_build("toy"))  # A copy, whose cached parts can be changed.
    vars(stored)["dynamics"] = replace(stored.dynamics, noise_scale=np.full(1, calibrated, "f"))
    found = (Rules.of(stored, kind, {}).world.dynamics.noise_scale for kind in (False, True))
    assert [scale.item() for scale in found] == [plain, guided]


def test_a_margin_ends_episodes_near_a_fall():
    stored, count = load_build("hop"), 4000
    state, action = stored.start_states[0].copy(), np.zeros((count, 3), "f")
    state[1] = 0.18
    shares = []
    for margin in (0, 0.5):
        envs = ModelVectorEnv("hop", count, margin=margin, noise=0, model_spread=1e-6)
        envs.reset(seed=0, options={"observation": state})
        reached, _, ended, *_ = envs.step(action)
        shares.append(ended.mean())
    pitch = NormalDist(reached[0, 1], 0.5 * stored.dynamics.input_std[1])
    assert shares == [0, pytest.approx(1 - pitch.cdf(0.2), abs=0.03)] and shares[1] > 0.1


def test_odd_keywords_are_honoured_or_refused():
    envs = gymnasium.make_vec("LEASE-toy-v0", 2, max_episode_steps=-1, render_mode=None)
    envs.reset(seed=0)
    assert not any(envs.step(np.full((2, 2), 2.5))[3].any() for _ in range(45))
    for keywords, message in (
        ({"raech": 1}, "Did you mean 'reach'"),
        ({"noise": -1}, "noise is -1"),
    ):
        with pytest.raises(LeaseError, match=message):
            ModelEnv("toy", **keywords)
    for bad in ([1000], [np.nan, 1000], [0, 0], "here"):
        with pytest.raises(LeaseError, match="first observation"):
            envs.reset(options={"observation": bad})


def test_ppos_advantages_and_losses():
    errors, ended = (
        torch.tensor([[1.0], [2.0], [4.0], [8.0]]),
        torch.tensor([[0], [1], [0], [0]]) > 0,
    )
    assert ppo.advantages_of(errors, ended, 0.5).ravel().tolist() == [2, 2, 8, 8]
    args = ppo.Args(**PLAIN, exploration=1.0)
    agent = ppo.Agent(1, 1, args)
    make_linear(agent.actor, [0.75])  # The means are 0.75 and 1.5.
    make_linear(agent.critic, [10.0])  # The values are 2 and 4.
    ratios, corrections = torch.tensor([1.5, 1.5]), torch.tensor([[0.75], [1.5]])
    batch = ppo.Batch(
        BATCH.observations,
        corrections,
        -ratios.log(),
        torch.tensor([2.0, -1]),
        torch.tensor([2.0, 8]),
    )
    expected = {"actor_loss": -(1.2 * 2 - 1.5) / 2, "bound_loss": 0.125, "critic_loss": 200}
    assert {k: v.item() for k, v in ppo.total_loss(agent, batch, args)[1].items()} == pytest.approx(
        expected, rel=1e-4
    )


def test_rebracs_losses(monkeypatch):
    args = rebrac.Args(**PLAIN, cloning_weight=2, critic_cloning_weight=4)
    agent = rebrac.Agent(1, 1, args)
    make_linear(agent.actor, [0.25])
    make_linear(agent.target_actor, [0.0])
    monkeypatch.setattr(
        agent, "q", lambda _, s, a, frozen=False: torch.stack([s + a, 2 * s])[..., 0]
    )
    # The next action is 0.5, its noise being held there: 1 from the logged one, which costs 4.
    noise, one = torch.full((2, 1), 9.0), torch.ones(())
    _, found = rebrac.total_loss(agent, Batch(*BATCH), torch.full((2, 1), -0.5), noise, one, args)
    target = 1 + 0.5 * (3.5 - 4)
    critic = ((1.5 - target) ** 2 + 1.5**2 + (2 - target) ** 2 + 1) / 2
    cloning = (np.tanh(0.25) - 0.5) ** 2 + (np.tanh(0.5) + 0.5) ** 2
    expected = {"critic_loss": critic, "actor_loss": -1, "cloning_loss": cloning, "q": 2.25}
    assert {k: v.item() for k, v in found.items()} == pytest.approx(expected, rel=1e-5)


@both
def test_an_agent_goes_beyond_the_clone(agent):
    steps = {ppo: 25, rebrac: 1000}[agent]
    own = (
        {"learning_rate": 1e-2}
        if agent is ppo
        else {"cloning_weight": 0.002, "actor_learning_rate": 3e-3}
    )
    policy = load_policy(
        agent.train(agent.Args(**SIZES[agent], **own, steps=steps, discount=0.9))["folder"]
    )
    states = load_build("toy").start_states
    assert policy(states)[:, 1].mean() > load_build("toy").guide(states)[:, 1].mean() + 0.5


@both
def test_a_resumed_run_equals_an_unbroken_one(agent):
    sizes = SIZES[agent] | {"env_id": "LEASE-toy-paper", "steps": {ppo: 8, rebrac: 110}[agent]}
    args = agent.Args(**sizes, refine=True)
    whole, part = agent.train(args), agent.train(replace(args, stop_after=args.steps // 2))
    resumed = agent.train(flags.parse(agent.AGENT, agent.PRESETS, ["--resume", part["folder"]]))
    assert torch.equal(weights(whole), weights(resumed)) and whole["refinement"]["pairs_kept"]


def test_without_evidence_the_clone_is_kept():
    starts = np.array([[0, 100, 200, 300]] * 2)  # What a start gives, it gives to every policy.

    def estimate(gains, trusted=True):
        returns = starts + np.array(gains)
        return Estimate(
            value=returns.mean(),
            low=0,
            high=0,
            length=9,
            unfamiliar=0,
            evidence=Evidence(estimate_problem="" if trusted else "Wild."),
            returns=returns[None],
        )

    found = {
        improve.CLONE: estimate(0),
        "by luck": estimate([9, -7, 9, -7]),
        "in one member": estimate([[20], [0]]),
        "wild": estimate(99, trusted=False),
    }
    assert found["in one member"].lead(found[improve.CLONE]) == pytest.approx(10 - 1.28 * 10)
    assert selection.choose(found) == improve.CLONE
    found |= {"first": estimate([[9], [3]]), "a little more": estimate(7)}
    assert selection.choose(found) == "first"  # 7 - 6 is less than 1.28 * 3
    assert selection.choose(found | {"clearly more": estimate(10), "less": estimate(8)}) == (
        "clearly more"
    )


def test_where_episodes_end_no_candidate_trusts_the_model():
    ends, endless = (candidates.first_round(load_build(name)) for name in ("toy", "toy-paper"))
    assert candidates.REBRAC in ends and candidates.REBRAC not in endless
    for c in ends + endless:
        presets = import_module(f"lease_agents.{c.agent}").PRESETS
        args = flags.parse(c.agent, presets, c.flags.split())
        if c in ends and c.agent == "ppo":
            assert args.margin and args.model_spread and args.disagreement_penalty >= 2


def test_improve_resumes_and_chooses_without_true_rewards(monkeypatch, capsys):
    small = " ".join(
        toy.flags(
            toy.without(SIZES[ppo], "env_id") | {"learning_rate": 1e-2, "reach": 1, "discount": 0.9}
        )
    )
    listed = [candidates.Candidate("tiny", "ppo", 15, small)]
    monkeypatch.setattr(search, "first_round", lambda _: listed)
    monkeypatch.setattr("lease_envs.evaluation.judge.RISK", 0.02)  # So few steps gain little.
    (load_build("toy").folder / "true_rewards.safetensors").unlink()
    first = improve.train(improve.Args(env_id="LEASE-toy", minutes=1e-4, run_folder="run"))
    assert first["chosen"] == improve.CLONE and "the clone is kept" in capsys.readouterr().out
    states = load_build("toy").start_states
    np.testing.assert_array_equal(load_policy("run")(states), load_build("toy").guide(states))
    result = improve.train(
        flags.parse("improve", improve.PRESETS, ["--resume", "run", "--minutes", "5"])
    )
    rows = [*csv.DictReader(Path("run/candidates.csv").read_text().splitlines())]
    assert [(row["candidate"], row["steps"], row["chosen"]) for row in rows][1] == (
        "tiny",
        "15",
        "True",
    )
    np.testing.assert_array_equal(
        load_policy("run")(states), load_policy("run/candidates/tiny")(states)
    )
    assert (
        json.loads(Path("run/result.json").read_text())["estimate"] == result["candidates"]["tiny"]
    )
