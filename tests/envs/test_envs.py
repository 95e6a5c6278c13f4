import pickle
import subprocess
import sys

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

from lease_envs import LearnedReward, LeaseError, ModelEnv, ModelVectorEnv, make_simulator
from lease_envs.builds.build import load_build
from lease_envs.tasks.table import hopper_fell
from tests import toy

pytestmark = pytest.mark.usefixtures("builds")
STILL = np.float32([2.5, 2.5])


def play(env, seed, actions):
    return [env.reset(seed=seed)[0].tolist()] + [
        [np.asarray(part).tolist() for part in env.step(action)[:4]] for action in actions
    ]


def test_an_episode_starts_in_the_data_follows_the_model_and_meets_the_time_limit():
    stored = load_build("toy")
    for env in (gymnasium.make("LEASE-toy-v0"), ModelEnv("toy")):
        observation, _ = env.reset(seed=0)
        assert observation.tolist() in stored.data.observations[stored.data.episode_starts].tolist()
        for t in range(1, 41):
            action = np.array([2.0, 3.0])
            successor, reward, terminated, truncated, info = env.step(action)
            np.testing.assert_allclose(successor, toy.step(observation, action), atol=0.05)
            assert reward == pytest.approx(stored.reward(observation, action), abs=1e-5)
            assert (terminated, truncated, info) == (False, t == 40, {})
            observation = successor
    longer = gymnasium.make("LEASE-toy-v0", max_episode_steps=45)
    assert [step[3] for step in play(longer, 0, [STILL] * 45)[1:]] == [False] * 44 + [True]


def test_episodes_end_by_the_learned_rule_or_the_tasks():
    steps = play(ModelEnv("toy"), 0, [[4.5, 2.5]] * 30)[1:]
    assert next(state[0] for state, _, ended, _ in steps if ended) == pytest.approx(
        toy.CLIFF, abs=0.3
    )
    steps = play(ModelEnv("hop"), 0, [np.ones(3)] * 100)[1:]
    ends = [step[2] for step in steps]
    assert any(ends) and ends == hopper_fell(np.array([step[0] for step in steps])).tolist()


def test_a_seed_or_a_pickle_reproduces_an_episode():
    for make, action in ((ModelEnv, STILL), (lambda name: ModelVectorEnv(name, 3), [STILL] * 3)):
        runs = [play(make("toy"), seed, [action] * 5) for seed in (1, 1, 2)]
        assert runs[0] == runs[1] != runs[2]
    env = ModelEnv("toy")
    env.reset(seed=0)
    copy = pickle.loads(pickle.dumps(env))
    np.testing.assert_array_equal(env.step(STILL)[0], copy.step(STILL)[0])


@pytest.mark.parametrize("vector", [False, True])
def test_uncertainty_is_reported_and_charged_without_changing_the_episode(vector):
    def first_step(**options):
        env = ModelVectorEnv("toy", 7, **options) if vector else ModelEnv("toy", **options)
        env.reset(seed=0)
        return env.step([STILL] * 7 if vector else STILL)

    plain, told = first_step(), first_step(report_uncertainty=True)
    charged = first_step(uncertainty_penalty=2.0)
    dynamics, reward = told[4]["dynamics_uncertainty"], told[4]["reward_uncertainty"]
    assert np.all(dynamics > 0) and charged[4] == {}
    stored = load_build("toy")
    start = (
        (ModelVectorEnv("toy", 7) if vector else ModelEnv("toy")).reset(seed=0)[0].reshape(-1, 2)
    )
    members = stored.reward.model.members(np.hstack([start, np.tile(STILL, (len(start), 1))]))
    np.testing.assert_allclose(reward, members.std(axis=0, ddof=1) * stored.reward.scale, rtol=1e-2)
    np.testing.assert_allclose([told[0], charged[0]], [plain[0]] * 2, atol=2e-4, rtol=0)
    np.testing.assert_allclose(charged[1], plain[1] - 2 * (dynamics + reward), atol=1e-5)


def test_uncertainty_is_the_spread_of_the_mixture():
    mean, log_variance = np.array([[[1.0]], [[3.0]]]), np.log([[[2.0]], [[4.0]]])
    assert load_build("toy").dynamics.uncertainty(mean, log_variance) == pytest.approx([2])


def test_values_stay_finite_and_in_the_space_when_the_model_explodes():
    for env in (ModelEnv("toy-paper", True), ModelVectorEnv("toy-paper", 2, True)):
        env._rules.world.dynamics.change_std[:] = np.inf
        env.reset(seed=0)
        for _ in range(5):
            observation, reward, _, _, info = env.step(np.full(env.action_space.shape, 1e30))
            assert observation in env.observation_space
            assert np.isfinite([reward, info["dynamics_uncertainty"]]).all()


def test_misuse_is_refused():
    for env in (ModelEnv("toy"), ModelVectorEnv("toy", 2)):
        with pytest.raises(LeaseError, match="Call reset"):
            env.step(env.action_space.sample())
        env.reset()
        with pytest.raises(LeaseError, match="NaN"):
            env.step(env.action_space.sample() * np.nan)
        with pytest.raises(LeaseError, match=r"shape \(3,\)"):
            env.step(np.zeros(3))
    with pytest.raises(LeaseError, match="Did you mean 'toy'"):
        ModelEnv("toyy")
    with pytest.raises(LeaseError, match="uncertainty_penalty"):
        ModelEnv("toy", uncertainty_penalty=np.nan)


@pytest.mark.parametrize("count", [1, 7, 1001])
def test_any_number_of_envs_steps_each_row_by_its_own_action(count):
    envs = gymnasium.make_vec("LEASE-toy-v0", num_envs=count)
    assert isinstance(envs, ModelVectorEnv)
    observations, _ = envs.reset(seed=0)
    actions = np.random.default_rng(0).uniform(1, 4, (count, 2))
    successors, rewards, *_ = envs.step(actions)
    np.testing.assert_allclose(successors, toy.step(observations, actions), atol=0.06, rtol=0)
    np.testing.assert_allclose(rewards, load_build("toy").reward(observations, actions), atol=1e-4)


@pytest.mark.parametrize("count", [1, 7])
def test_each_row_gets_a_uniformly_random_elite(count):
    stored, rng = load_build("toy"), np.random.default_rng(0)
    world, data = stored.world, stored.data
    world.dynamics.biases[-1][:, 0, 0] += 5 * np.arange(5)  # Now a step shows which elite made it.
    before, actions = data.observations[:count], data.actions[:count]
    every = before + world.dynamics.raw(world.dynamics.gaussian(data.inputs(slice(count)))[0])
    steps = [world.step(before, actions, rng).observations for _ in range(500)]
    for row in np.transpose([abs(every - step).sum(-1).argmin(axis=0) for step in steps]):
        assert np.bincount(row, minlength=5).min() > 65


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_no_transition_spans_a_reset(mode):
    """Env 0 terminates at step 2, and env 1 meets the time limit at step 5."""
    envs = gymnasium.make_vec("LEASE-toy-v0", 2, autoreset_mode=mode, max_episode_steps=5)
    starts = load_build("toy").start_states.tolist()
    envs.reset(seed=0)
    envs.state_dict()["states"][0, 0] = toy.CLIFF - 0.3
    observations, resting, ends = envs.state_dict()["states"].numpy().copy(), np.zeros(2, bool), []
    for t in range(1, 7):
        actions = np.float32([[5 if t == 2 else 2.5, 2.5], [2.5, 3]])
        envs.state_dict()["states"][0, 0] += 0.2 * (t == 2)
        observations[0, 0] += 0.2 * (t == 2)
        successors, rewards, terminated, truncated, info = envs.step(actions)
        ended = terminated | truncated
        ends += [(t, i, bool(terminated[i])) for i in np.flatnonzero(ended)]
        for i in range(2):
            restarted = resting[i] or (ended[i] and mode == AutoresetMode.SAME_STEP)
            assert (successors[i].tolist() in starts) == restarted
            if resting[i]:
                assert rewards[i] == 0
            else:
                reached = info["final_obs"][i] if restarted else successors[i]
                assert abs(reached - toy.step(observations[i], actions[i])).max() < 0.1
        observations, resting = successors, ended & (mode == AutoresetMode.NEXT_STEP)
        if ended.any() and mode == AutoresetMode.DISABLED:
            with pytest.raises(LeaseError, match="has ended"):
                envs.step(actions)
            observations, _ = envs.reset(options={"reset_mask": ended})
            np.testing.assert_array_equal(observations[~ended], successors[~ended])
    assert ends == [(2, 0, True), (5, 1, False)]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_tensor_interface_equals_the_array_one(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    first, second = (ModelVectorEnv("hop", 4, device=device) for _ in range(2))
    first.reset(seed=0), second.reset_tensors(seed=0)
    arrays, tensors = (
        first.step(np.ones((4, 3))),
        second.step_tensors(torch.ones(4, 3, device=device)),
    )
    for array, tensor in zip(arrays[:4], tensors[:4], strict=True):
        assert tensor.device.type == device
        np.testing.assert_array_equal(array, tensor.cpu())


@pytest.mark.parametrize("name", ["toy", "toy-paper"])
def test_env_and_dataset_pay_the_same_reward_for_the_same_step(name):
    env, episode = ModelEnv(name), minari.load_dataset(f"lease/{name}-v0")[39]
    for t in (0, len(episode) - 1):
        env.reset(options={"observation": episode.observations[t]})
        assert env.step(episode.actions[t])[1] == pytest.approx(episode.rewards[t], abs=1e-5)


def test_the_wrapper_puts_the_learned_reward_on_a_real_env():
    env, plain = (
        LearnedReward(make_simulator("hopper-medium"), "hop"),
        make_simulator("hopper-medium"),
    )
    for seed in (0, 1):
        observation, _ = env.reset(seed=seed)
        plain.reset(seed=seed)
        for action in np.random.default_rng(seed).uniform(-1, 1, (5, 3)):
            expected = load_build("hop").reward(observation, action)
            observation, reward, _, _, info = env.step(action)
            assert (reward, info["original_reward"]) == (expected, plain.step(action)[1])
    with pytest.raises(LeaseError, match="built on 2 and 2"):
        LearnedReward(plain, "toy")


def test_import_registers_builds_but_needs_no_torch_and_writes_nothing(tmp_path, monkeypatch):
    code = (
        "import sys, gymnasium; env = gymnasium.make('lease_envs:LEASE-toy'); env.reset();"
        "env.step([1, 1]); print(env.spec.max_episode_steps, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "40 False\n"
    monkeypatch.setenv("LEASE_HOME", str(tmp_path / "untouched"))
    subprocess.run([sys.executable, "-c", "import lease_envs"], check=True)
    assert not (tmp_path / "untouched").exists()
