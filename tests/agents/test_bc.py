"""Cloning in chunks of actions, from the logs to the ONNX file."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from scipy.signal import lfilter

import lease_envs
from lease_agents import bc
from lease_agents.improve import candidates, selection
from lease_envs import Chunking, LeaseError, Policy, cli, load_dataset, load_policy
from lease_envs.evaluation.verdict import Evidence
from lease_envs.identify import demonstrations
from lease_envs.runs.policy_adapters import adapt_policy
from tests import hands, toy


def planning(data, offsets):
    """A policy that plans these offsets [T, A], whatever it sees."""
    data = data.with_past(1)
    network = torch.nn.Linear(len(data.features), offsets.size).requires_grad_(False)
    network.weight.zero_()
    network.bias.copy_(torch.tensor(offsets.ravel()))
    chunking = Chunking.of(data, len(offsets))
    return Policy.from_network(network, data, derived=True, chunking=chunking)


def in_onnx(policy, readings):
    policy.save("policy.safetensors")
    cli.main(["deploy", "policy.safetensors", "policy.onnx"])
    model = onnxruntime.InferenceSession("policy.onnx")
    state = np.zeros((1, model.get_inputs()[1].shape[1]), np.float32)
    found = []
    for row in np.float32(readings):
        inputs = {"observations": row[None], "state": state}
        actions, state = model.run(["actions", "next_state"], inputs)
        found.append(actions[0])
    return np.array(found)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ({}, [[2, 1], [3, 0], [4, 0], [5, 7], [6, 6]]),
        ({"action[1]": 2}, [[2, 1], [3, 0], [4, 0], [5, 2], [6, 4]]),
    ],
)
def test_a_plan_is_followed_to_its_end_within_the_limits(limit, expected):
    data = load_dataset(hands.arrays(8), action_low=0, action_high=20, max_change=limit)
    policy = planning(data, np.float32([[1, -1], [2, -2], [3, -3]]))
    readings = [[1, 2], [9, 9], [9, 9], [4, 8], [9, 9]]
    np.testing.assert_allclose(in_onnx(policy, readings), expected, atol=1e-4)
    stored = load_policy("policy.safetensors")
    for _ in range(2):
        stored.reset()
        np.testing.assert_allclose([*map(stored, readings)], expected, atol=1e-4)
    with pytest.raises(LeaseError, match="call reset"):
        stored(readings)


def test_an_angle_is_planned_the_short_way_round():
    angles = np.arange(0, 3600, 7.0)[:, None]
    logs = {"observations": angles % 360, "actions": (angles + 20) % 360}
    data = load_dataset(
        logs, episode_length=100, angles="observation[0]", action_low=0, action_high=360
    )
    chunking = Chunking.of(data, 2)
    offsets = chunking.offsets(data.channels, np.float32([[350]]), np.float32([[[355], [10]]]))
    assert chunking.anchors == (0,) and offsets.ravel().tolist() == [5, 20]
    np.testing.assert_allclose(in_onnx(planning(data, offsets[0]), [[350], [0]]), [[355], [10]])


def test_only_positions_have_anchors_and_only_hands_persist():
    reaching = load_dataset(hands.arrays(40, faults=False))
    pushed = load_dataset(toy.logs())
    assert Chunking.of(reaching, 8).anchors == (0, 1)
    assert Chunking.of(pushed, 8).anchors == (None, None)
    assert (
        demonstrations.residual_autocorrelation(pushed)
        < demonstrations.HUMAN_AUTOCORRELATION
        < demonstrations.residual_autocorrelation(reaching)
    )


def test_the_clone_leaves_out_the_faults_reaches_and_is_judged_with_its_queue():
    data = load_dataset(hands.arrays(60))
    build = lease_envs.build("reach", data, hands.ratings(data, 40), **toy.QUICK)
    assert candidates.first_round(build)[0] == candidates.BC
    assert (bc.weights_of(build, bc.Args()) > 0).tolist() == [n % 4 > 0 for n in range(60)]
    args = bc.Args(env_id="LEASE-reach", steps=400, hidden_units=64, eval_episodes=0)
    policy = load_policy(bc.train(args)["folder"])
    judged = adapt_policy("bc", replace(policy), build)
    places = np.float32([[9, 11], [11, 9]])
    for _ in range(50):
        in_judge = judged(places)
        places = policy(places)
        np.testing.assert_array_equal(places, in_judge)
    assert abs(places).max() < 0.6


@pytest.mark.parametrize("has_contacts", [True, False])
def test_a_model_of_demonstrations_is_trusted_only_without_contacts(has_contacts):
    rng = np.random.default_rng(0)
    targets = lfilter([1], [1, -1.8, 0.82], rng.normal(size=(3000, 2)), axis=0)
    hand = np.roll(targets, 1, axis=0)
    is_touched = hand[:, 0] > 0 if has_contacts else True
    puck = lfilter([0, 1], [1, -0.8], rng.normal(size=3000) * is_touched)
    data = load_dataset({"observations": np.c_[hand, puck], "actions": targets}, episode_length=50)
    settings = toy.QUICK | {"dynamics_steps": 300}
    build = lease_envs.build("puck", data, hands.ratings(data, 40), **settings)
    assert build.holds_demonstrations
    assert build.model_doubt == (demonstrations.FORGIVING if has_contacts else "")
    assert (candidates.first_round(build) == [candidates.BC]) == has_contacts
    if has_contacts:
        halving = {"halving": lambda readings: readings[:, :2] / 2}
        assert demonstrations.FORGIVING in lease_envs.evaluate(build, halving)["halving"].reason


def test_the_clone_sees_one_past_step_unless_its_checkpoint_saw_the_builds_memory():
    data = load_dataset(hands.arrays(20), memory=4)
    lease_envs.build("reach", data, hands.ratings(data, 20), **toy.QUICK)
    args = bc.Args(env_id="LEASE-reach", steps=4, episode_weighting=False, eval_episodes=0)
    assert load_policy(bc.train(args)["folder"]).channels.memory == 1
    folder = Path(bc.train(replace(args, history=4, stop_after=2))["folder"])
    state = torch.load(folder / "checkpoint.pt")
    del state["settings"]["history"]  # As commit 2187fc2 wrote it.
    torch.save(state, folder / "checkpoint.pt")
    assert bc.train(replace(args, resume=folder))["step"] == 4
    assert load_policy(folder).channels.memory == 4


def test_a_clone_of_people_gives_way_only_to_what_also_beats_the_logs():
    def estimate(value, gain_sign=0):
        bare = lease_envs.Estimate(value=value, low=0, high=0, length=1, unfamiliar=0)
        return replace(
            bare, returns=np.full((1, 3, 8), value), evidence=Evidence(gain_sign=gain_sign)
        )

    found = {selection.CLONE: estimate(5), "bc": estimate(1), "ppo": estimate(9)}
    assert selection.choose(found) == "bc"
    assert selection.choose(found | {"ppo": estimate(9, gain_sign=1)}) == "ppo"


def test_a_quicker_pace_takes_each_episodes_steps_in_turn():
    values = np.arange(9.0)[:, None]
    logs = {"observations": values, "actions": values, "timeouts": np.isin(values[:, 0], [4, 8])}
    quick, rows = bc.subsampled(load_dataset(logs), 2)
    assert rows.tolist() == quick.actions.ravel().tolist() == [0, 2, 4, 1, 3, 6, 8, 5, 7]
    assert quick.episode_lengths.tolist() == [3, 2, 2, 2]
    assert quick.next_observations.ravel().tolist() == [2, 4, 4, 3, 3, 8, 8, 7, 7]
