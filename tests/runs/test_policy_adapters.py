"""A policy is judged as it was trained, or refused."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from stable_baselines3 import PPO, SAC, TD3
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize
from torch import nn

from lease_envs import LeaseError, Policy, build, evaluate, load_build, load_dataset
from lease_envs.integrations.sb3 import ModelVecEnv
from lease_envs.runs.policy_adapters import adapt_policy
from tests import toy

pytestmark = pytest.mark.usefixtures("builds")
STATES = np.float32([[1000, 1001], [1002, 999]])


def saved_and_loaded(model):
    model.save("model.zip")
    return PPO.load("model.zip")


def acts(policy, name="toy"):
    return adapt_policy("mine", policy, load_build(name))


def test_a_guided_model_that_was_saved_and_loaded_keeps_its_guide_and_reach():
    env = gymnasium.make("LEASE-toy-v0", guided=True, reach=5)
    model = PPO("MlpPolicy", env, seed=0)
    model.policy.action_net.bias.data += 0.5
    seen = [env.reset(options={"observation": state})[0] for state in STATES]
    expected = env.unwrapped.guide(STATES, model.predict(np.array(seen), deterministic=True)[0])
    np.testing.assert_allclose(acts(saved_and_loaded(model))(STATES), expected)
    with pytest.raises(LeaseError, match=r"(not this|another) build's"):
        acts(saved_and_loaded(model), "toy-paper")


def test_plain_off_policy_models_and_rescaled_actions_are_judged_as_they_act():
    env = wrappers.RescaleAction(gymnasium.make("LEASE-toy-v0"), np.float32(-1), np.float32(1))
    for kind in (SAC, TD3):
        model = kind("MlpPolicy", env, buffer_size=50, policy_kwargs={"net_arch": [4]}).learn(3)
        expected = [*map(env.action, model.predict(STATES, deterministic=True)[0])]
        np.testing.assert_allclose(acts(model)(STATES), expected, atol=1e-5)


def test_an_off_policy_model_that_lost_its_vec_normalize_is_refused():
    options = {"buffer_size": 50, "policy_kwargs": {"net_arch": [4]}}
    SAC("MlpPolicy", VecNormalize(ModelVecEnv("toy", 1)), **options).learn(20).save("scaled")
    SAC("MlpPolicy", ModelVecEnv("toy", 1), **options).learn(20).save("plain")
    assert acts(SAC.load("plain"))(STATES).shape == (2, 2)
    with pytest.raises(LeaseError, match="VecNormalize"):
        acts(SAC.load("scaled"))


def test_a_model_under_wrappers_that_cannot_be_followed_is_refused():
    model = PPO("MlpPolicy", wrappers.NormalizeObservation(gymnasium.make("LEASE-toy-v0")))
    with pytest.raises(LeaseError, match=r"in the env .*NormalizeObservation"):
        acts(model)
    with pytest.raises(LeaseError, match="not this build's"):
        acts(saved_and_loaded(model))


@pytest.mark.slow
def test_a_wrapper_is_found_in_another_process():
    def make():
        return wrappers.NormalizeObservation(gymnasium.make("lease_envs:LEASE-toy-v0"))

    with closing(SubprocVecEnv([make], "spawn")) as envs:
        model = PPO("MlpPolicy", envs)
        with pytest.raises(LeaseError, match="NormalizeObservation"):
            acts(model)


def test_vec_normalize_is_followed_and_refused_once_it_is_lost():
    envs = VecNormalize(ModelVecEnv("toy", 2))
    model = PPO("MlpPolicy", envs, n_steps=8, batch_size=16, n_epochs=1).learn(16)
    expected = model.predict(envs.normalize_obs(STATES), deterministic=True)[0]
    np.testing.assert_array_equal(acts(model)(STATES), expected)
    with pytest.raises(LeaseError, match="VecNormalize"):
        acts(saved_and_loaded(model))
    with pytest.raises(LeaseError, match="VecFrameStack"):
        acts(PPO("MlpPolicy", VecFrameStack(ModelVecEnv("toy", 2), 3)))


def test_a_recurrent_model_gets_its_state_back_until_it_is_reset(monkeypatch):
    def predict(observations, state=None, deterministic=False):
        state = 1 if state is None else state + 1
        return np.full((len(observations), 2), state), state

    model = PPO("MlpPolicy", gymnasium.make("LEASE-toy-v0"))
    monkeypatch.setattr(model, "predict", predict)
    adapted = acts(model)
    assert [adapted(STATES)[0, 0] for _ in range(3)] == [1, 2, 3]
    adapted.reset()
    assert adapted(STATES)[0, 0] == 1


def test_a_stored_policy_is_matched_to_the_builds_channels_by_name():
    names = {"observation_names": ["east", "north"], "action_names": ["right", "up"]}
    build("named", logs := toy.logs(5), **names, **toy.TINY | {"refinement": "fewer"})
    swapped = logs | {
        key: logs[key][:, ::-1] for key in ("observations", "actions", "next_observations")
    }
    data = load_dataset(swapped, **{key: value[::-1] for key, value in names.items()})
    policy = Policy.from_network(nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2)), data)
    expected = policy({"east": STATES[:, 0], "north": STATES[:, 1]})[:, ::-1]
    np.testing.assert_array_equal(acts(policy, "named")(STATES), expected)
    other = Policy.from_network(
        nn.Sequential(nn.Linear(2, 2)), toy.named(data, ["north", "height"])
    )
    with pytest.raises(LeaseError, match="'height'"):
        evaluate("named", {"other": other})


def test_options_reach_the_envs_of_a_vec_env():
    envs = ModelVecEnv("toy", 2)
    envs.set_options([{"observation": state} for state in STATES])
    np.testing.assert_array_equal(envs.reset(), STATES)
    assert (envs.reset() != STATES).all()
