"""New logs are held against the old: in an update, and in a trial."""

import shutil

import gymnasium
import minari
import numpy as np
import pandas as pd
import pytest

import lease_envs
from lease_agents import bc, iql
from lease_envs import LeaseError, LeaseWarning, cli
from lease_envs.builds import names
from tests import plant
from tests.conftest import use_store
from tests.data.exports import saved
from tests.test_plant import build

LOGS = plant.logs().assign(MODE="AUTO")
LATER = plant.logs(runs=10, seed=5).assign(MODE="AUTO", run=lambda frame: frame.run + 30)


@pytest.fixture(scope="module")
def _stored(tmp_path_factory, offline):
    folder = tmp_path_factory.mktemp("new-logs")
    with pytest.MonkeyPatch.context() as patch:
        use_store(patch, folder)
        build("tank", LOGS, where="MODE=AUTO")
    return folder


@pytest.fixture
def tank(_stored, tmp_path):
    shutil.copytree(_stored, tmp_path, dirs_exist_ok=True)
    names.register_all()
    return lease_envs.load_build("tank")


def tight(runs=20):
    return plant.run(lambda readings: readings[:, 1:], runs=runs, seed=4).assign(MODE="AUTO")


def test_a_takeover_counts_against_the_controller(tank):
    trial = tight()
    assert lease_envs.trial("tank", trial).verdict == "better than the logs"
    ran_away = (trial.run < 16) & (trial.index % 100 >= 30)
    trial = trial.assign(MODE=np.where(ran_away, "MAN", "AUTO"))
    found = lease_envs.trial("tank", saved(trial))
    assert found.verdict == "worse than the logs"
    assert found.taken_over == pytest.approx(16 * 70 / 2000) and "56.0%" in str(found)
    filtered = lease_envs.load_dataset(trial, **plant.COLUMNS, where="MODE=AUTO")
    with pytest.raises(LeaseError, match="operators took over"):
        lease_envs.trial("tank", filtered)


@pytest.mark.parametrize(
    ("columns", "convert"),
    [
        (["PV", "SP", "Valve"], lambda values: values / 100),
        (["Valve"], lambda values: values / 100),
        (["PV", "SP"], lambda values: values * 1000),
        (["PV", "SP"], lambda values: values + 273.15),
    ],
)
def test_logs_in_other_units_are_refused(tank, columns, convert):
    new = tight()
    new[columns] = convert(new[columns])
    with pytest.raises(LeaseError, match="Convert them to the build's units"):
        lease_envs.trial("tank", new)
    with pytest.raises(LeaseError, match="Convert them to the build's units"):
        lease_envs.update_build("tank", dataset=new)
    assert lease_envs.load_build("tank").fingerprint == tank.fingerprint


def test_the_builds_own_steps_are_no_part_of_a_trial(tank):
    with pytest.warns(LeaseWarning, match="1,000 of the trial's steps are in the build's logs"):
        mixed = lease_envs.trial("tank", pd.concat([LOGS[2000:], tight().eval("run = run + 30")]))
    alone = lease_envs.trial("tank", tight())
    assert (mixed.episodes, mixed.value) == (20, pytest.approx(alone.value))
    own = lease_envs.trial("tank", LOGS)
    assert own.verdict == "cannot tell" and "the build's own logs" in own.reason


def test_a_trial_refuses_a_flag_that_it_cannot_apply(tank):
    with pytest.raises(LeaseError, match="Leave out --keep"):
        lease_envs.trial("tank", tight(), keep="PV<60")


def test_an_overlapping_export_adds_each_step_once(tank):
    with pytest.warns(LeaseWarning, match="950 of the new steps are in the build already"):
        updated = lease_envs.update_build("tank", dataset=pd.concat([LOGS[2050:], LATER]))
    expected = pd.concat([LOGS, LATER])[["PV", "SP", "Valve"]].to_numpy(np.float32)
    np.testing.assert_array_equal(updated.data.inputs(slice(None)), expected)


def test_an_update_applies_its_limits(tank):
    limits = ["--keep", "PV<60", "--max-change", "Valve=2", "--action-high", "70"]
    cli.main(["build", "tank", "--update", "--dataset", saved(LATER), *limits])
    channels = lease_envs.load_build("tank").channels
    valve = channels.actions[0]
    assert (channels.readings[0].high, valve.max_change, valve.high) == (60, 2, 70)


@pytest.mark.parametrize("flags", [["--keep", "PV<60"], ["--dataset", "w.csv", "--folds", "2"]])
def test_an_update_refuses_a_flag_that_it_cannot_apply(tank, flags, capsys):
    saved(LATER, "w.csv")
    with pytest.raises(SystemExit) as stop:
        cli.main(["build", "tank", "--update", *flags])
    assert flags[-2] in f"{stop.value} {capsys.readouterr().err}"


def test_roles_are_found_again_when_a_constant_channel_begins_to_move():
    first = build("flow", LOGS.assign(Flow=3.0), observations=["PV", "SP", "Flow"])
    assert first.channels.readings[2].role == "exogenous"
    later = plant.logs(seed=5)
    flow = later.Valve.groupby(later.run).transform(lambda v: v.shift().ewm(alpha=0.6).mean())
    updated = lease_envs.update_build("flow", dataset=later.assign(Flow=flow.fillna(50) / 15))
    flow_channel = updated.channels.readings[2]
    assert (flow_channel.role, flow_channel.idle) == ("measured", False)


def test_a_limit_binds_the_policy_and_the_model_learns_what_happened():
    built = build("capped", LOGS, action_high=55, dynamics_steps=600)
    np.testing.assert_array_equal(built.data.actions[:, 0], LOGS.Valve.astype(np.float32))
    assert minari.load_dataset("lease/capped-v0")[0].actions.max() > 55
    env = gymnasium.make("LEASE-capped-v0")
    assert env.action_space.high.tolist() == [55]
    env.reset(seed=0)
    levels = [env.step([100])[0][0] for _ in range(60)]
    assert np.mean(levels[30:]) == pytest.approx(55, abs=1)
    small = {"env_id": "LEASE-capped", "steps": 200, "eval_episodes": 0}
    runs = [agent.train(agent.Args(**small))["folder"] for agent in (iql, bc)]
    for policy in (built.guide, *map(lease_envs.load_policy, runs)):
        assert 50 < policy(np.float32([[50, 90], [40, 70]])).max() <= 55
