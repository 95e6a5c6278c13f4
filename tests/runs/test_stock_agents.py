"""Stable-baselines3's agents in the guided env, and the policies that they become."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import PPO, SAC, TD3
from stable_baselines3.common.vec_env import VecNormalize

import lease_envs
from lease_envs import LeaseError, LeaseWarning, cli, load_build, load_policy, to_policy
from lease_envs.data.channels import Channel, Channels
from lease_envs.data.features import Features
from lease_envs.integrations.sb3 import ModelVecEnv, RefineCallback
from lease_envs.runs.policy_adapters import adapt_policy
from tests import plant, toy

pytestmark = pytest.mark.usefixtures("builds")
SMALL = {"buffer_size": 500, "batch_size": 8, "seed": 0}


def guided(name="toy", **keywords):
    return gymnasium.make(f"LEASE-{name}-v0", guided=True, **keywords)


def test_the_guided_env_gives_standardised_readings_and_then_the_guides_action():
    build, state = load_build("toy"), np.float32([1001, 999])
    logged = build.data.observations
    expected = np.r_[(state - logged.mean(0)) / logged.std(0), build.guide(state) / 2.5 - 1]
    expected *= 0.15
    envs = gymnasium.make_vec("LEASE-toy-v0", 2, guided=True, horizon=1, autoreset_mode="SameStep")
    for env in (guided(), envs):
        seen, _ = env.reset(options={"observation": state})
        np.testing.assert_allclose(np.atleast_2d(seen)[0], expected, atol=3e-4)
    assert envs.step(np.zeros((2, 2)))[4]["final_obs"][0] == pytest.approx(expected, abs=0.075)
    check_env(guided().unwrapped)


def test_the_builds_guide_serves_an_agent_on_raw_readings_and_refuses_any_other():
    guide, state = load_build("toy").guide, np.float32([[1001, 999]])
    np.testing.assert_array_equal(guided(standardise=False).unwrapped.guide.reach, guide.reach)
    np.testing.assert_allclose(guided().unwrapped.guide.reach, guide.reach / 2)
    with pytest.raises(LeaseError, match=r"env\.unwrapped\.guide"):
        guide.guided_observations(state)


def test_a_program_that_gives_an_agent_raw_readings_fails_and_never_acts_on_them():
    logs = plant.logs().eval("Error = SP - PV").eval("Sum = SP + PV")
    columns = plant.COLUMNS | {"observations": ["PV", "SP", "Error", "Sum"], "setpoints": "PV=SP"}
    build = lease_envs.build("tank", logs, teacher=plant.near_setpoint, **columns | plant.SMALL)
    agent = PPO("MlpPolicy", env := guided("tank"))
    assert len(build.channels.computed) == 2  # As many as the error and the action that are added.
    with pytest.raises(ValueError, match="Unexpected observation shape"):
        agent.predict(build.start_states)
    with pytest.raises(LeaseError, match="An observation holds 4 values"):
        build.guide(env.reset()[0], [0.0])


@pytest.mark.parametrize("kind", [PPO, SAC, TD3])
def test_the_policy_acts_as_the_agent_does_from_its_file_and_from_onnx(kind):
    agent = kind("MlpPolicy", env := guided(reach=5), **({"seed": 0} if kind is PPO else SMALL))
    for parameter in agent.policy.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    states = load_build("toy").start_states[:9]
    seen = np.array([env.reset(options={"observation": state})[0] for state in states])
    expected = env.unwrapped.guide(states, agent.predict(seen, deterministic=True)[0])
    assert abs(expected - load_build("toy").guide(states)).max() > 0.1

    agent.save("agent")
    to_policy("toy", kind.load("agent"), safeguard=False).save("agent.safetensors")
    np.testing.assert_allclose(load_policy("agent.safetensors")(states), expected, atol=1e-3)
    cli.main(["deploy", "agent.safetensors", "agent.onnx", "--force"])
    deployed = onnxruntime.InferenceSession("agent.onnx").run(None, {"observations": states})[0]
    np.testing.assert_allclose(deployed, expected, atol=1e-3)


def test_the_safeguard_keeps_a_correction_that_gains_and_drops_one_that_loses():
    def converted(push, **options):
        agent = PPO("MlpPolicy", guided(reach=0.6 if push > 0 else 4), seed=0)
        agent.policy.action_net.bias.data[1] = push
        return to_policy("toy", agent, **options)

    guide, states = load_build("toy").guide, load_build("toy").start_states
    with pytest.warns(LeaseWarning, match="applies 0% of the agent's corrections"):
        np.testing.assert_array_equal(converted(-1)(states), guide(states))
    assert converted(-1, safeguard=False).doubts
    gaining = converted(1)
    assert (gaining(states) - guide(states))[:, 1].mean() > 0.2
    assert gaining.doubts == lease_envs.evaluate("toy", {"it": gaining})["it"].decision.doubts


def test_other_agents_are_refused_with_the_remedy():
    with pytest.raises(LeaseError, match="guided=True"):
        to_policy("toy", PPO("MlpPolicy", gymnasium.make("LEASE-toy-v0")))
    scaled = SAC("MlpPolicy", VecNormalize(ModelVecEnv("toy", 1, guided=True)), **SMALL).learn(50)
    with pytest.raises(LeaseError, match="without wrappers such as VecNormalize"):
        to_policy("toy", scaled)
    scaled.save("scaled")
    with pytest.raises(LeaseError, match="trained under VecNormalize"):
        adapt_policy("mine", SAC.load("scaled"), load_build("toy"))
    SAC("MlpPolicy", guided(), **SMALL).learn(50).save("plain")
    assert adapt_policy("mine", SAC.load("plain"), load_build("toy"))(
        toy.logs()["observations"]
    ).any()


def test_refinement_relabels_a_buffer_of_standardised_observations():
    penalties = {"correction_penalty": 0, "disagreement_penalty": 0, "max_disagreement": None}
    agent = SAC("MlpPolicy", ModelVecEnv("toy-paper", 4, guided=True, **penalties), **SMALL)
    refiner = lease_envs.Refiner("toy-paper", 160, horizon=2)
    guide = guided("toy-paper").unwrapped.guide
    agent.learn(160, callback=RefineCallback(refiner))
    buffer = agent.replay_buffer
    standardised = buffer.observations[: buffer.pos, 0, :2] / 0.15
    states = standardised * guide.observation_std + guide.observation_mean
    expected = refiner.reward(states, guide(states, buffer.actions[: buffer.pos, 0]))
    assert refiner.record["pairs_kept"] > 0
    np.testing.assert_allclose(buffer.rewards[: buffer.pos, 0], expected, atol=1e-3)


def test_angles_and_computed_channels_are_recovered_from_a_policys_features():
    readings = (
        Channel("heading", turn=(0, 360)),
        Channel("twice", role="computed", terms=((2, 2.0),), offset=1),
        Channel("level"),
    )
    features = Features.for_policy(Channels(readings, (Channel("push", role="action"),)))
    observations = np.float32([[350, 7, 3], [90, -1, -1]])
    np.testing.assert_allclose(features.inverted(features(observations)), observations, atol=1e-3)
