"""Only a real simulator gives a real score, and keys decide the order of observations."""

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation, RescaleAction
from stable_baselines3 import SAC
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from lease_agents import iql
from lease_envs import LearnedReward, LeaseError, Refiner, build, load_build
from lease_envs.integrations.sb3 import RefineCallback
from tests import toy
from tests.agents.test_agents import train

PART = spaces.Box(-np.inf, np.inf, (1,))


class Keyed(gymnasium.Env):
    """The toy, with its height under the key that sorts last but is listed first."""

    observation_space = spaces.Dict([("up", PART), ("side", PART)])
    action_space = spaces.Box(0, 5, (2,))

    def observe(self):
        return {"up": self.state[1:].copy(), "side": self.state[:1].copy()}

    def reset(self, *, seed=None, options=None):
        self.state, self.steps = np.float32([999, 1001]), 0
        return self.observe(), {}

    def step(self, action):
        self.state, self.steps = np.float32(toy.step(self.state, action)), self.steps + 1
        return self.observe(), 0.0, False, self.steps == 10, {}


@pytest.fixture
def keyed():
    episodes = list(toy.episodes_of(toy.logs()))
    for episode in episodes:
        both = episode["observations"]
        episode["observations"] = {"up": both[:, 1:], "side": both[:, :1]}
    return build(
        "keyed", toy.write_minari("keyed-v0", episodes, Keyed.observation_space), **toy.PAPER
    )


def test_keys_decide_whatever_order_an_env_flattens_them_in(keyed):
    for env in (Keyed(), FlattenObservation(Keyed())):
        (env := LearnedReward(env, "keyed")).reset()
        assert (
            env.step(np.float32([2, 3]))[1]
            == keyed.reward([999, 1001], [2, 3])
            != keyed.reward([1001, 999], [2, 3])
        )


def test_the_callback_follows_wrappers(keyed):
    stacks = {
        "dicts": lambda: LearnedReward(Keyed(), "keyed"),
        "flattened inside": lambda: LearnedReward(FlattenObservation(Keyed()), "keyed"),
        "flattened outside": lambda: FlattenObservation(LearnedReward(Keyed(), "keyed")),
        "rescaled": lambda: RescaleAction(
            LearnedReward(Keyed(), "keyed"), np.float32(-1), np.float32(1)
        ),
    }
    for name, make in stacks.items():
        envs, asked = VecFrameStack(DummyVecEnv([make]), 3), []
        kind = "MlpPolicy" if "flattened" in name else "MultiInputPolicy"
        learner = SAC(
            kind, envs, buffer_size=50, learning_starts=99, policy_kwargs={"net_arch": [8]}, seed=0
        )
        callback = RefineCallback(refiner := Refiner("keyed", 80, horizon=2, generated_pairs=50))
        learner.learn(30, callback)
        buffer, states = learner.replay_buffer, np.float32([999, 1001])
        for action, reward in zip(
            (buffer.actions[:10, 0] + 1) * 2.5, buffer.rewards[:10, 0], strict=True
        ):
            assert reward == pytest.approx(refiner.reward(states, action), abs=1e-3)
            states = np.float32(toy.step(states, action))
        learner.predict = lambda seen, deterministic, a=asked, e=envs: (
            a.append(seen) or e.action_space.high[None],
            None,
        )
        assert callback._act(np.float32([[999, 1001]])).tolist() == [[5, 5]]
        expected = {"up": [[1001] * 3], "side": [[999] * 3]}
        np.testing.assert_equal(asked[0], [[1001, 999] * 3] if kind == "MlpPolicy" else expected)
        assert refiner.record["pairs_kept"] > 0


def test_a_learned_env_is_never_taken_for_a_simulator(builds):
    gymnasium.register("Disguised-v0", "lease_envs:ModelEnv", kwargs={"name": "toy"})
    for name in ("LEASE-toy-v0", "lease_envs:LEASE-hopper-medium", "Disguised-v0"):
        with pytest.raises(LeaseError, match="names a learned env"):
            train(iql, eval_env_id=name, eval_episodes=1)
    minari.combine_datasets([minari.load_dataset("lease/toy-v0")] * 2, "both-v0")
    assert train(iql, env_id=None, dataset_id="both-v0", eval_episodes=1)["return"] is None


def test_a_dataset_recorded_through_a_monitor_is_scored():
    env, episodes = Monitor(gymnasium.make("Pendulum-v1")), list(toy.episodes_of(toy.logs(3)))
    for episode in episodes:
        episode["observations"] = episode["observations"][:, [0, 1, 1]] - 1000
        episode["actions"] = episode["actions"][:, :1] / 2 - 1
    name = toy.write_minari(
        "watched-v0", episodes, env.observation_space, env.action_space, env.spec
    )
    assert -2000 < train(iql, env_id=None, dataset_id=name, eval_episodes=1)["return"] < 0


def test_replacing_a_build_takes_nothing_from_a_running_refiner(builds):
    refiner = Refiner("toy-paper", total_steps=4)
    build("toy-paper", toy.logs(10), replace=True, **toy.TINY)
    assert len(refiner.step(1, lambda x: np.full((len(x), 2), 2.5))) == 1600


def test_a_saved_build_keeps_the_seed_of_its_labels(builds):
    train(iql, "toy-paper", refine=True, seed=7, save_build="tuned")
    assert load_build("tuned").settings.seed == 0
