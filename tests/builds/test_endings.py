"""An end is not always a fall. The toy's episodes end where its first coordinate passes 1003."""

import gymnasium
import minari
import numpy as np
import pytest

from lease_envs import build, episode_weights, evaluate
from tests import toy
from tests.runs.test_evaluation import push

SETTINGS = toy.TINY | {"folds": 3, "refinement": "fewer"}
RUSH = push(4, 2.5)


def short_of_the_end(observations):
    return np.where(observations[:, :1] < 1002.3, RUSH(observations), 2.5)


def eastwards(observations, actions):
    return observations[:, 0]


def test_where_labels_prefer_nearing_the_end_reaching_it_is_better():
    built = build("goal", toy.logs(cliff=toy.CLIFF), teacher=eastwards, **SETTINGS)
    assert tuple(built.ending) == ("success", "the labels")
    found = evaluate(built, {"reach": RUSH, "stop": short_of_the_end})
    assert found["reach"].verdict == "better than the logs" and found["reach"].beats(found["stop"])
    assert found["reach"].measures["Episodes that succeed"].value > 0.9
    weights = episode_weights(built.world.logged_rewards(built.data), built.data)
    ended = built.data.end_reasons != "cut off"
    assert weights[ended].mean() > 3 * weights[~ended].mean()


def test_where_labels_dislike_nearing_it_the_end_is_a_failure():
    built = build("cliff", toy.logs(cliff=toy.CLIFF), teacher=lambda x, _: -x[:, 0], **SETTINGS)
    assert tuple(built.ending) == ("failure", "the labels")
    assert evaluate(built, {"reach": RUSH})["reach"].verdict == "worse than the logs"


def test_where_nothing_says_why_no_policy_gains_by_its_length():
    built = build("unsaid", toy.logs(cliff=toy.CLIFF), **SETTINGS)
    assert built.ending.reason == "unknown"
    found = evaluate(built, {"reach": RUSH, "stop": short_of_the_end})
    assert found["stop"].length > 1.5 * found["reach"].length
    assert not found["reach"].beats(found["stop"]) and not found["stop"].beats(found["reach"])
    assert {estimate.verdict for estimate in found.values()} == {"cannot tell"}


@pytest.mark.slow
def test_where_some_ends_succeed_and_some_fail_a_failure_costs_more_than_any_delay():
    logs = toy.logs(150, cliff=1002)
    logs["success"] = logs["terminals"] & (logs["next_observations"][:, 1] > 1000)
    built = build("both", logs, teacher=eastwards, **SETTINGS)
    policies = {"win": push(4, 3.3), "wait": push(2.5, 2.5), "lose": push(4, 1.7)}
    found = evaluate(built, policies)
    assert found["win"].value > found["wait"].value > found["lose"].value
    last = np.array([episode.rewards[-1] for episode in minari.load_dataset("lease/both-v0")])
    np.testing.assert_array_equal(last < -50, built.data.end_reasons == "failed")


def test_no_penalty_makes_a_fall_worth_more_than_going_on(builds):
    env = gymnasium.make("LEASE-toy-v0", uncertainty_penalty=1000)
    env.reset(seed=0)
    assert env.step([2.5, 2.5])[1] == pytest.approx(0)
