"""Judging policies without a simulator. The toy's reward is its height, which action 1 raises."""

from dataclasses import replace
from types import SimpleNamespace

import d3rlpy
import gymnasium
import numpy as np
import pytest
from stable_baselines3 import PPO

from lease_agents import iql
from lease_envs import (
    LeaseError,
    LeaseWarning,
    build,
    cli,
    evaluate,
    evaluator,
    load_build,
    load_dataset,
    load_policy,
)
from lease_envs.base.devices import CPU
from lease_envs.evaluation.estimates import Estimate
from lease_envs.evaluation.interval import ModelError, RewardUncertainty, reward_margin
from lease_envs.evaluation.rollouts import calibrate, judged_length, logged_episodes
from lease_envs.integrations.d3rlpy import to_d3rlpy
from lease_envs.runs.evaluation import judge_of
from tests import toy
from tests.agents.test_agents import train

pytestmark = pytest.mark.usefixtures("builds")


def push(sideways, up):
    return lambda observations: np.tile([sideways, up], (len(observations), 1))


def real_return(stored, policy):
    """The learned reward of the toy's true steps, from each logged start."""
    states, total, alive = stored.start_states, 0, True
    for _ in range(40):
        total = total + alive * stored.reward(states, actions := policy(states))
        states = toy.step(states, actions)
        alive &= states[:, 0] <= toy.CLIFF
    return total.mean()


def test_estimates_follow_the_real_returns_under_a_learned_termination_rule():
    stored = load_build("toy")
    policies = {
        "up": push(2.5, 3.2),
        "still": push(2.5, 2.5),
        "down": push(2.5, 1.7),
        "off": push(4, 2.5),
    }
    found = evaluate("toy", policies)
    for name, policy in policies.items():
        assert found[name].low < real_return(stored, policy) < found[name].high
        assert found[name].value == pytest.approx(real_return(stored, policy), rel=0.05)
    assert [e.verdict[:6] for e in found.values()] == ["better", "cannot", "worse ", "worse "]
    assert found["up"].beats(found["still"]) and not found["still"].beats(found["up"])
    assert found["off"].length == pytest.approx(20, abs=2) and found["up"].trusted
    episode = found["off"].imagined[0]
    assert len(episode.actions) < 35 and episode.observations[-1, 0] > toy.CLIFF - 0.5
    assert evaluate("toy", policies) == found


def test_a_policy_that_leaves_the_data_is_not_trusted():
    found = evaluate("toy", {"far": push(0, 5)})["far"]
    assert found.unfamiliar > 0.3 and not found.trusted and found.verdict == "cannot tell"


def test_the_judge_shares_no_weights_with_the_env_and_is_trained_once(monkeypatch):
    stored = load_build("toy")
    own = judge_of(stored, CPU).world.dynamics.weights[1]
    assert abs(own[:, None] - stored.dynamics.weights[1]).mean((2, 3)).min() > 0.05
    monkeypatch.setattr("lease_envs.runs.evaluation.fit_judge", lambda *_: pytest.fail())
    assert evaluate("toy", {}).clone.trusted


@pytest.mark.parametrize("fault", ["drift", "early ends"])
def test_a_judge_that_cannot_reproduce_the_logs_says_that_it_cannot_tell(fault):
    judge = replace(judge_of(load_build("toy"), CPU), held_out=np.arange(40))
    assert judge({"up": push(2.5, 3.2)})["up"].trusted
    if fault == "drift":
        judge.world.dynamics.change_mean[1] += 0.09
    else:
        judge = replace(
            judge,
            world=replace(
                judge.world, ends=replace(judge.world.ends, rule=lambda x: x[:, 1] > 1000)
            ),
        )
    found = judge({"up": push(2.5, 3.2)})
    assert found["up"].verdict == "cannot tell" and "failed its validation" in found.check


@pytest.mark.slow
def test_too_few_episodes_or_random_labels_give_no_verdict():
    build("few", toy.logs(5), **toy.TINY)
    with pytest.warns(LeaseWarning, match="no better than chance"):
        build(
            "coin", toy.logs(), mistake_rate=0.5, **toy.TINY | {"folds": 3, "refinement": "fewer"}
        )
    for name, reason in (("few", "only 5 episodes"), ("coin", "no better than chance")):
        found = evaluate(name, {"up": push(2.5, 3.2)})["up"]
        assert not found.trusted and reason in found.reason


def test_logged_returns_are_held_to_one_horizon():
    flags = {"terminals": np.arange(11) == 1, "timeouts": np.isin(np.arange(11), [4, 10])}
    data = load_dataset({"observations": np.arange(11.0), "actions": np.zeros(11), **flags})
    world = SimpleNamespace(
        logged_rewards=lambda data, rows: data.observations[rows, 0],
        ends=SimpleNamespace(reason="failure"),
    )
    found = logged_episodes(data, world, np.arange(3), 4)
    # The second episode earned 2, 3 and 4, and its missing step is credited with the last of them.
    assert (found.returns.tolist(), found.lengths.tolist()) == ([1, 13, 26], [2, 4, 4])
    assert (judged_length(data, 100), judged_length(data, 5)) == (
        100,
        5,
    )  # A fall shows all its future.


def test_the_horizon_reaches_as_far_as_the_longest_tenth_of_the_episodes():
    ends = np.cumsum([2] * 18 + [7, 9, 40]) - 1
    steps = np.arange(ends[-1] + 1.0)
    flags = {"terminals": steps < 0, "timeouts": np.isin(steps, ends)}
    data = load_dataset({"observations": steps, "actions": 0 * steps, **flags})
    assert (judged_length(data, 100), judged_length(data, 5)) == (7, 5)


def test_calibration_takes_out_noise_that_ends_episodes_too_soon():
    judge, rng = judge_of(load_build("toy"), CPU), np.random.default_rng(0)
    judge.world.dynamics.noise_scale[:] = 1
    judge.world.dynamics.biases[-1][..., 2:] += 30  # The largest variance that it can predict.
    judge.world.dynamics.noise_scale[:] = 8
    assert (
        calibrate(judge.world, judge.imitator, np.arange(40), length=40, by="lengths", rng=rng)
        < 0.35
    )


def test_other_libraries_policies_are_judged_as_they_act():
    plain, guided = (
        PPO("MlpPolicy", gymnasium.make("LEASE-toy-v0", guided=g), seed=0) for g in (False, True)
    )
    other = d3rlpy.algos.BCConfig().create()
    other.build_with_dataset(to_d3rlpy("lease/toy-v0"))
    guide = guided.get_env().get_attr("guide")[0]
    by_hand = {
        "plain": lambda x: plain.predict(x, deterministic=True)[0],
        "guided": lambda x: guide(
            x, guided.predict(guide.guided_observations(x), deterministic=True)[0]
        ),
        "d3rlpy": other.predict,
    }
    assert evaluate("toy", {"plain": plain, "guided": guided, "d3rlpy": other}) == evaluate(
        "toy", by_hand
    )


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda x: np.zeros((len(x), 3)), r"returned shape \(96, 3\).*actions \[N, 2\]"),
        (lambda x: x * np.nan, "NaN"),
        (lambda x: x[:, 7], "failed: index 7"),
        (42, "is a int"),
        ("nowhere", "Cannot read a policy"),
    ],
)
def test_a_bad_policy_is_named(policy, message):
    with pytest.raises(LeaseError, match=message):
        evaluate("toy", {"mine": policy})


def test_a_run_without_a_simulator_ends_in_an_estimate_that_is_never_a_score(capsys):
    result = train(iql, eval_episodes=1)
    expected = evaluate("toy", {"run": load_policy(result["folder"])})["run"]
    assert result["return"] is result["score"] is None
    assert result["estimate"]["value"] == expected.value
    assert (
        capsys.readouterr().out.splitlines()[-1].startswith("Estimate from the model, not a real")
    )
    cli.main(["evaluate", "toy", result["folder"]])
    row = capsys.readouterr().out.splitlines()[3]
    assert row.startswith(result["folder"]) and f"{expected.value:.1f}" in row


def test_a_gain_on_steps_unlike_any_labelled_clip_is_not_counted():
    stored = load_build("toy")
    heights = stored.data.observations[:, 1]
    labels = stored.preferences
    low = labels[(np.maximum(heights[labels.first], heights[labels.second]) < 1000.5).all(axis=1)]
    samples = RewardUncertainty.of(stored.reward, stored.states, low, stored.imagined_labels)
    samples = replace(
        samples, squared_radius=judge_of(stored, CPU).reward_uncertainty.squared_radius
    )
    steps = stored.data.inputs(np.argsort(heights)[-10:])
    assert samples.unlabelled_gain(steps) == pytest.approx(samples.gains(steps).mean(), rel=0.01)
    assert samples.unlabelled_gain(stored.data.inputs(low.first[0])) == 0


def test_a_gain_that_some_reward_samples_lack_is_neither_better_nor_chosen():
    judge = judge_of(load_build("toy"), CPU)
    policies = {"up": push(2.5, 3.2), "still": push(2.5, 2.5)}
    sure = judge(policies)
    assert sure["up"].verdict == "better than the logs" and sure["up"].surely_beats(sure["still"])
    judge.reward_uncertainty.reward.model.weights[::2] *= 3
    judge.reward_uncertainty.reward.model.weights[1::2] *= -1
    found = judge(policies)
    assert found["up"].value == sure["up"].value and found["up"].verdict == "cannot tell"
    assert "up: The gain is uncertain: under some rewards" in str(found) and not sure["up"].obstacle
    assert found["up"].beats(found["still"]) and not found["up"].surely_beats(found["still"])


@pytest.mark.parametrize(("gain", "replaces"), [(3.0, False), (5.0, True)])
def test_where_episodes_terminate_a_small_gain_does_not_replace_the_clone(builds, gain, replaces):
    build = load_build("toy")
    clone = evaluate(build, {"clone": build.guide})["clone"]
    assert 3.3 < clone.model_error.termination_risk < 4.5  # A tenth of 38 steps, at about 1 a step.
    assert replace(clone, returns=clone.returns + gain).surely_beats(clone) == replaces


def test_policies_that_come_one_by_one_get_the_estimates_that_they_get_together():
    policies = {"up": push(2.5, 3.2), "down": push(2.5, 1.7)}
    judge = evaluator("toy")
    found = {name: judge({name: policy})[name] for name, policy in reversed(policies.items())}
    assert found == evaluate("toy", policies)


@pytest.mark.parametrize(("gain", "sure"), [(4.9, False), (5.1, True)])
def test_the_models_and_the_rewards_errors_add_as_squares(gain, sure):
    clone = Estimate(value=0, low=0, high=0, length=1, unfamiliar=0, returns=np.zeros((1, 3, 4)))
    doubts = {"model_error": ModelError(bias=3), "sample_gains": np.array([0.0, 8.0])}
    assert replace(clone, returns=clone.returns + gain, **doubts).surely_beats(clone) == sure


@pytest.mark.parametrize(("against", "sure"), [(1, True), (6, True), (7, False)])
def test_a_choice_ignores_a_tenth_of_the_reward_samples(against, sure):
    samples = np.where(np.arange(64) < against, -1.0, 18.0)
    returns = np.zeros((1, 3, 4))
    clone = Estimate(
        value=0, low=0, high=0, length=1, unfamiliar=0, returns=returns, sample_gains=0
    )
    found = replace(clone, returns=returns + samples.mean(), sample_gains=samples)
    assert found.surely_beats(clone) == sure
    assert reward_margin(samples, 0) == samples.mean() + 1


def test_an_episode_goes_beyond_the_labels_only_on_the_side_that_the_reward_prefers():
    stored = load_build("toy")
    labels = stored.preferences
    top = stored.data.observations[np.append(labels.first, labels.second), 1].max()
    extremes = np.tile(np.float32([[1000, 1000, 2, 2], [1001, top, 3, 3]]), (4, 1, 1))
    extremes[1, 1, 1] += 0.01  # Higher than any labelled step.
    extremes[2, 0, 1] = 900
    extremes[3, 1, 0] = 1100
    beyond = judge_of(stored, CPU).reward_uncertainty.goes_beyond(extremes)
    assert beyond.tolist() == [False, True, False, False]


@pytest.mark.slow
def test_a_policy_that_stops_short_of_the_goal_is_not_better():
    def teacher(seen, _):
        return seen[:, 0]

    build(
        "goal", toy.logs(80, cliff=1002), ends="success", teacher=teacher, **toy.TINY | {"folds": 3}
    )
    found = evaluate(
        "goal", {"short": lambda x: np.c_[2.5 + 5 * (1001.3 - x[:, 0]), 0 * x[:, 0] + 2.5]}
    )
    assert found.logs.measures["Episodes that succeed"].value > 0.2
    assert found["short"].verdict != "better than the logs"
    assert found["short"].evidence.obstacle.name == "GOAL"


def test_a_model_that_the_report_distrusts_gives_no_verdict():
    stored = load_build("toy")
    stored.manifest["results"]["dynamics"]["held_out_error"] = 1e9
    found = evaluate(stored, {"up": push(2.5, 3.2)})["up"]
    assert found.verdict == "cannot tell" and "plan-test" in found.reason
