"""A plant's whole job, from its logs to an ONNX file."""

import shutil
from pathlib import Path

import d3rlpy
import gymnasium
import minari
import numpy as np
import onnxruntime
import pytest
from gymnasium.utils.env_checker import check_env

import lease_envs
from lease_agents import bptt, improve, iql, ppo
from lease_agents.improve import candidates
from lease_envs import cli
from lease_envs.apps.labelling.launch import prepare
from lease_envs.builds import names
from lease_envs.dynamics.step_responses import step_responses
from lease_envs.identify.memory_length import memory_length
from lease_envs.integrations.d3rlpy import to_d3rlpy
from tests import plant, toy
from tests.apps.test_labelling import answer
from tests.conftest import use_store

DELAY = 3


def build(name, logs, **options):
    settings = plant.COLUMNS | plant.SMALL | {"mistake_rate": 0.15} | options
    return lease_envs.build(name, logs, **{"teacher": plant.near_setpoint} | settings)


@pytest.fixture(scope="module")
def _stored(tmp_path_factory, offline):
    folder = tmp_path_factory.mktemp("plant")
    with pytest.MonkeyPatch.context() as patch:
        use_store(patch, folder)
        logs = plant.logs(delay=DELAY).assign(Error=lambda frame: frame["SP"] - frame["PV"])
        build("tank", logs, observations=["PV", "SP", "Error"], max_change={"Valve": 20})
    return folder


@pytest.fixture
def tank(_stored, tmp_path):
    shutil.copytree(_stored, tmp_path, dirs_exist_ok=True)
    names.register_all()
    return lease_envs.load_build("tank")


def with_error(policy):
    return lambda x: policy(np.c_[x, x[:, 1] - x[:, 0]])


@pytest.mark.parametrize(("delay", "least", "most"), [(0, 0, 0), (3, 3, 8), (30, 30, 40)])
def test_memory_covers_the_dead_time_and_no_more(delay, least, most):
    data = lease_envs.load_dataset(plant.logs(steps=300, delay=delay), **plant.COLUMNS)
    assert least <= memory_length(lease_envs.find_roles(data)) <= most


def test_a_build_says_what_it_found_and_its_reward_sees_the_distance(tank, capsys):
    cli.main(["show", "tank"])
    printed = capsys.readouterr().out
    assert "PV: follows SP (found; see --setpoints)" in printed and "see --memory" in printed
    assert tank.manifest["results"]["main_inputs"][0]["input"] == "distance of PV from SP"
    assert tank.manifest["results"]["held_out"]["accuracy"]["selected"] > 0.93


def test_the_env_replays_set_points_recomputes_sums_and_keeps_the_limit(tank):
    env = gymnasium.make("LEASE-tank-v0")
    check_env(env.unwrapped)
    seen = [env.reset(seed=0)[0], *(env.step([100 * (t % 8 < 4)])[0] for t in range(99))]
    level, setpoint, error = np.transpose(seen)[:3]
    (start,) = [
        row for row in tank.data.episode_starts if tank.data.observations[row, 0] == level[0]
    ]
    np.testing.assert_array_equal(setpoint, tank.data.observations[start : start + 100, 1])
    np.testing.assert_allclose(error, setpoint - level, atol=1e-4)
    valves = np.array(seen)[1:, tank.states.observation_names.index("Valve, 1 ago")]
    assert 19.99 < abs(np.diff(valves)).max() <= 20


def test_the_dataset_holds_the_envs_observations_and_reads_back_as_the_logs(tank):
    dataset = minari.load_dataset("lease/tank-v0")
    assert dataset.observation_space == gymnasium.make("LEASE-tank-v0").observation_space
    np.testing.assert_array_equal(dataset[0].observations, tank.states.observations[:100])
    by_env, by_id = (
        lease_envs.load_training_set(*ids).data for ids in (["LEASE-tank"], [None, dataset.id])
    )
    assert by_env.channels == by_id.channels == tank.channels
    np.testing.assert_allclose(by_env.observations, by_id.observations, atol=1e-4)
    np.testing.assert_allclose(by_env.rewards, by_id.rewards, atol=1e-6)


def test_the_models_step_response_has_the_plants_sign_gain_and_dead_time(tank):
    (response,) = step_responses(tank.world, tank.states, 30)
    change = np.median(response.changes[..., 0], axis=0) / response.size
    assert abs(change[: DELAY + 1]).max() < 0.05 and change[DELAY + 1] == pytest.approx(
        0.25, abs=0.05
    )
    assert change[-1] == pytest.approx(1, abs=0.15)


def test_a_trial_is_read_as_the_logs_were_whatever_its_order_of_columns(tank):
    logs = plant.run(lambda readings: readings[:, 1:], runs=6, delay=DELAY, seed=4)
    logs = logs.assign(Error=logs["SP"] - logs["PV"])
    logs[logs.columns[::-1]].to_csv("week2.csv", index=False)
    found = lease_envs.trial("tank", "week2.csv")
    error = found.measures["Mean distance of PV from SP"].value
    assert found.episodes == 6 and error == pytest.approx(plant.error(logs), rel=0.02)
    reordered = lease_envs.trial("tank", logs, observations=["Error", "SP", "PV"])
    assert reordered.value == pytest.approx(found.value) and found.value > found.logs


def test_a_real_env_is_paid_as_the_logs_are(tank):
    class Replay(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-100, 100, (3,))
        action_space = tank.spaces[1]

        def reset(self, **_):
            self.rows = iter(tank.data.observations)
            return next(self.rows), {}

        def step(self, _):
            return next(self.rows), 0, False, False, {}

    env = lease_envs.LearnedReward(Replay(), "tank")
    env.reset()
    paid = [env.step(action)[1] for action in tank.data.actions[:20]]
    np.testing.assert_allclose(
        paid, minari.load_dataset("lease/tank-v0")[0].rewards[:20], atol=1e-4
    )


class Deployed:
    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        self.state = None

    def __call__(self, readings):
        size = self.session.get_inputs()[1].shape[1]
        state = np.zeros((len(readings), size), "f") if self.state is None else self.state
        inputs = {"observations": np.float32(readings), "state": state}
        actions, self.familiarity, self.state = self.session.run(
            ["actions", "familiarity", "next_state"], inputs
        )
        return actions


@pytest.mark.parametrize(
    ("agent", "options"),
    [(bptt, {"steps": 2}), (iql, {"steps": 30}), (ppo, {"steps": 2, "num_envs": 16})],
    ids=["bptt", "iql", "ppo"],
)
def test_every_policy_keeps_its_own_past_and_its_limit_also_in_onnx(tank, agent, options):
    args = agent.Args(env_id="LEASE-tank", hidden_units=16, eval_episodes=0, **options)
    folder = agent.train(args)["folder"]
    cli.main(["deploy", folder, "policy.onnx", "--force"])
    policy = lease_envs.load_policy(folder)
    deployed = Deployed("policy.onnx")
    readings = np.random.default_rng(0).uniform(0, 100, (30, 4, 3)).astype("f")
    ours, theirs = (np.array([act(step) for step in readings]) for act in (policy, deployed))
    np.testing.assert_allclose(ours, theirs, atol=0.01)
    assert (
        max(abs(np.diff(actions.astype(float), axis=0)).max() for actions in (ours, theirs)) <= 20
    )
    assert (policy(readings[0]) != ours[0]).any()
    policy.reset()
    np.testing.assert_array_equal(policy(readings[0]), ours[0])

    readings[0, :3, 0] = np.nan, np.inf, -1e30
    actions = np.array(
        [deployed(readings[0]), deployed.familiarity[:, None], deployed(readings[1])]
    )
    assert ((actions >= 0) & (actions <= 100)).all() and actions[1, :3].max() == 0
    logged = (
        policy.reading_features(tank.data.readings) - policy.coverage.mean
    ) / policy.coverage.std
    assert abs(policy.coverage.points[:, None] - logged).max(axis=2).min() > 1e-4


@pytest.mark.slow
def test_improve_beats_the_logs_of_one_long_run_with_its_own_candidates_and_margins():
    logs = plant.logs(runs=1, steps=4000)
    built = build("long", logs)
    assert built.piece_length == 100 and len(built.data.episode_lengths) == 1
    result = improve.train(improve.Args(env_id="LEASE-long", minutes=2))
    assert result["chosen"] in [candidate.name for candidate in candidates.first_round(built)]
    assert result["estimate"]["verdict"] == "better than the logs"
    policy = lease_envs.load_policy(result["folder"])
    assert not policy.doubts and plant.error(plant.run(policy)) < 0.5 * plant.error(logs)
    assert lease_envs.RunFolder(Path(result["folder"])).read_result() == result


def test_a_controller_with_state_is_reset_and_gets_the_readings_alone(tank):
    class Integrator:
        def reset(self):
            self.total = 50

        def __call__(self, readings):
            level, setpoint, _ = readings.T
            self.total = self.total + 0.05 * (setpoint - level)
            return self.total[:, None]

    controller = Integrator()
    on_env = tank.guide.act
    first = lease_envs.evaluate("tank", {"pi": controller, "guide": tank.guide})
    with pytest.raises(lease_envs.LeaseError, match=r"Remembering\(policy, build.channels\)"):
        lease_envs.evaluate("tank", {"env": on_env})
    offline = d3rlpy.algos.BCConfig().create()
    offline.build_with_dataset(to_d3rlpy("lease/tank-v0"))
    by_hand = lease_envs.Remembering(offline.predict, tank.channels)
    found = lease_envs.evaluate("tank", {"model": offline, "by hand": by_hand})
    assert found["model"].value == pytest.approx(found["by hand"].value, rel=1e-3)
    again = lease_envs.evaluate(
        "tank", {"remembering": lease_envs.Remembering(on_env, tank.channels), "pi": controller}
    )
    assert first["pi"] == again["pi"]
    assert again["remembering"].value == pytest.approx(first["guide"].value, rel=1e-3)
    controller.reset()
    real = plant.run(with_error(controller), delay=DELAY)
    assert first["pi"].measures["Mean distance of PV from SP"].value == pytest.approx(
        plant.error(real), rel=0.2
    )


@pytest.mark.slow
def test_a_limit_on_a_reading_is_trained_for_and_estimated():
    logs = plant.logs()
    build("kept", logs, keep="PV<55")
    folder = bptt.train(
        bptt.Args(env_id="LEASE-kept", steps=60, rollout_steps=20, eval_episodes=0)
    )["folder"]
    found = lease_envs.evaluate("kept", {"run": folder})
    broken = [
        estimate.measures["Steps that break PV<55"].value for estimate in (found.logs, found["run"])
    ]
    assert broken[0] == pytest.approx((logs["PV"] > 55).mean(), abs=0.01) and broken[0] > 0.15
    assert max(broken[1], (plant.run(lease_envs.load_policy(folder))["PV"] > 55).mean()) < 0.03


@pytest.mark.slow
def test_labels_that_dislike_chatter_give_a_reward_that_sees_it():
    noise = np.random.default_rng(0)
    sizes = noise.uniform(0, 15, (30, 1))
    logs = plant.run(lambda x: x[:, 1:] + sizes * noise.normal(size=(30, 1)))
    built = build("calm", logs, teacher=lambda _, actions: -abs(np.diff(actions[:, 0])).sum())
    assert built.manifest["results"]["main_inputs"][0]["input"] == "travel of Valve"
    assert built.channels.memory == 1 and built.reward_sees_travel


def test_other_roles_are_other_inputs():
    settings = toy.TINY | {"dynamics_steps": 5, "refinement": "fewer"}
    first = build("roles", plant.logs(runs=5), **settings)
    assert build("roles", plant.logs(runs=5), **settings).fingerprint == first.fingerprint
    for stated in ({"memory": 2}, {"setpoints": "none"}, {"keep": "PV<50"}):
        with pytest.raises(lease_envs.LeaseError, match="roles, limits or memory"):
            build("roles", plant.logs(runs=5), **settings | stated)


@pytest.mark.slow
def test_a_build_with_memory_is_labelled_updated_and_compared(tank):
    channels = tank.channels
    client = prepare("tank", segment_length=20, seed=0).app.test_client()
    for _ in range(4):
        shown = client.get("/api/pair").json
        errors = [abs(np.array(clip["values"][2])).sum() for clip in shown["clips"]]
        assert answer(client, shown["pair"], "first" if errors[0] < errors[1] else "second")[
            "stored"
        ]
    updated = lease_envs.update_build("tank", "tank-labels.csv")
    assert len(updated.preferences) == 104 and updated.channels == channels
    assert updated.manifest["results"]["held_out"]["accuracy"]["selected"] > 0.93
    build(
        "plain",
        updated.data,
        observations=(),
        actions=(),
        episode=None,
        memory=1,
        structure="stated",
    )
    cli.main(["report", "tank", "--against", "plain"])
    page = Path("tank-report.html").read_text()
    assert "tank predicts the labels better than plain" in page and "distance of PV from SP" in page
