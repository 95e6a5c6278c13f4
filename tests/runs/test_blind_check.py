"""The blind check, its answers as labels, and real trials. The toy's reward is its height."""

import json
from pathlib import Path

import numpy as np
import pytest

import lease_envs
from lease_envs import LeaseError, LeaseWarning, Policy, cli, evaluate, load_build
from lease_envs.apps.labelling.launch import prepare_check
from lease_envs.evaluation.blind_check import Tally, check_path, read_check
from lease_envs.feedback.imagined import ImaginedLabels
from tests import toy
from tests.apps.test_labelling import answer

pytestmark = pytest.mark.usefixtures("builds")
BETTER, WORSE, UNKNOWN = "better than the logs", "worse than the logs", "cannot tell"


def run_that_pushes(up, folder="run"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    layer = np.zeros((2, 2), "f"), np.float32([0, up / 2.5 - 1])
    Policy.from_layers([layer], load_build("toy").data, squash="clip").save(folder)
    result = {"agent": "iql", "dataset": "toy", "settings": {}, "step": 1, "evaluations": []}
    Path(folder, "result.json").write_text(json.dumps(result))
    return folder


def pushes_up(_, actions):
    return actions[:, 1].mean()


def pushes_down(_, actions):
    return -actions[:, 1].mean()


def outcomes(share):
    """Exactly: the chance of each verdict, and the mean number of answers."""
    chances = dict.fromkeys([BETTER, WORSE, UNKNOWN], 0.0)
    answers = 0
    running = {0: 1.0}
    for count in range(41):
        following = {}
        for wins, chance in running.items():
            if (tally := Tally(wins, count - wins, 0, 99)).finished:
                chances[tally.verdict] += chance
                answers += chance * count
            else:
                following[wins] = following.get(wins, 0) + chance * (1 - share)
                following[wins + 1] = following.get(wins + 1, 0) + chance * share
        running = following
    assert not running
    return chances, answers


def test_the_test_decides_clear_cases_soon_and_seldom_a_fair_coin():
    assert [Tally(wins, 0, 0, 9).verdict for wins in (7, 8)] == [UNKNOWN, BETTER]
    assert Tally(0, 8, 0, 9).verdict == WORSE and Tally(0, 0, 33, 9).finished
    chances, answers = outcomes(0.84)
    assert chances[BETTER] > 0.97 and 12 < answers < 16
    assert outcomes(0.5)[0][BETTER] < 0.05 and outcomes(0.2)[0][WORSE] > 0.9


def test_a_failed_check_overrules_the_estimate_everywhere(capsys):
    run = run_that_pushes(3.5)
    assert evaluate("toy", {"run": run})["run"].verdict == BETTER
    check = lease_envs.check("toy", run, teacher=pushes_down)
    assert check.verdict == WORSE and check.wins <= 2 and len(check.labels) == check.answers < 15
    found = evaluate("toy", {"run": run})
    assert found["run"].verdict == WORSE and str(found).count("Blind check failed") == 1
    with pytest.raises(SystemExit, match="Blind check failed"):
        cli.main(["deploy", run, "policy.onnx"])
    cli.main(["report", "toy", "--runs", run])
    printed = capsys.readouterr().out
    assert "Keep the present controller.\n  lease build toy --update --labels run" in printed
    assert "Blind check failed" in Path("toy-report.html").read_text()

    run_that_pushes(3.4)  # Another policy in the same folder is unchecked.
    assert evaluate("toy", {"run": run})["run"].verdict == BETTER


def test_the_report_names_one_run_in_any_order_and_prefers_a_checked_one(capsys):
    runs = [run_that_pushes(up, f"{name}/run") for name, up in (("a", 3.4), ("b", 3.6), ("c", 1))]
    for order in (runs, runs[::-1]):
        cli.main(["report", "toy", "--runs", *order])
        assert capsys.readouterr().out.startswith("Check b/run, then deploy it.\n  lease label toy")
    assert lease_envs.check("toy", "a/run", teacher=pushes_up).verdict == BETTER
    cli.main(["report", "toy", "--runs", *runs])
    assert capsys.readouterr().out.startswith("Deploy a/run.\n  lease deploy a/run policy.onnx")
    cli.main(["deploy", "a/run", "policy.onnx"])
    assert "Blind check passed" in capsys.readouterr().out


def test_the_page_is_blind_goes_on_after_a_restart_and_stops_by_itself():
    run = Path(run_that_pushes(4.5))
    sides = []
    while len(sides) < 8:
        client = prepare_check("toy", run).app.test_client()
        shown = client.get("/api/pair").json
        first, second = (np.array(clip["values"]) for clip in shown["clips"])
        np.testing.assert_array_equal(first[:2, 0], second[:2, 0])
        hidden = [clip | {"values": 0, "title": 0, "length": 0} for clip in shown["clips"]]
        assert hidden[0] == hidden[1] and "of" not in shown["status"]["evidence"].split()
        sides.append("first" if first[3].std() < second[3].std() else "second")
        reply = answer(client, shown["pair"], sides[-1])
    assert {*sides} == {"first", "second"} and reply["pair"] is None
    assert "a person preferred the policy to the logs in 8 of 8" in reply["status"]["outcome"]
    assert not answer(client, shown["pair"] | {"number": 20}, "first")["stored"]
    assert "error" in answer(client, shown["pair"] | {"number": -1}, "first")
    assert client.post("/api/undo", json={"pair": shown["pair"]}).json["pair"] == shown["pair"]
    assert read_check(check_path(run, scripted=False)).wins == 7


@pytest.mark.long_chains
def test_answers_teach_the_reward_once_and_the_judge_stays(monkeypatch):
    def gentle(observations, actions):
        return toy.true_reward(observations, actions) - 30 * np.maximum(actions[:, 1] - 4.8, 0)

    run = run_that_pushes(5)
    before = evaluate("toy", {"run": run})
    check = lease_envs.check("toy", run, teacher=gentle)
    monkeypatch.setattr("lease_envs.runs.evaluation.fit_judge", lambda *_: pytest.fail())
    cli.main(["build", "toy", "--update"])
    updated = load_build("toy")
    assert len(updated.imagined_labels) == check.answers and len(updated.preferences) == 100
    after = evaluate("toy", {"run": run})
    gains = [found["run"].value - found.logs.value for found in (before, after)]
    assert check.verdict == WORSE and gains[1] < 0.8 * gains[0]
    assert lease_envs.update_build("toy", check.labels).fingerprint == updated.fingerprint
    assert lease_envs.update_build("toy", [run]).fingerprint == updated.fingerprint


def test_a_long_pair_is_thinned_evenly_and_keeps_its_past():
    data = load_build("toy").data.with_past(1)
    steps = np.arange(1000.0)[:, None] * [1, 2, 0, 0]
    labels = ImaginedLabels.unanswered([(steps[:500], steps)])
    pairs = labels.after(load_build("toy").preferences[:3].segments(data), data)
    assert pairs.side_lengths.tolist() == [[10, 10, 10, 100], [10, 10, 10, 200]]
    assert pairs.second[3, 7, :4].tolist() == [35, 70, 1, 2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["label", "toy", "--check", "nowhere"], "Cannot read a policy"),
        (["label", "toy", "--check", "run", "--labels", "a.csv"], "Leave out --labels"),
        (["label", "hop", "--check", "run"], "differ in their observations"),
        (["build", "toy", "--update", "--labels", "run"], "no check to learn from"),
        (["build", "toy", "--update"], "--labels or --dataset"),
        (["evaluate", "toy"], "--trial"),
    ],
)
def test_bad_input_is_explained(words, message):
    run_that_pushes(3)
    with pytest.raises(SystemExit, match=message):
        cli.main(words)


def test_a_damaged_check_is_never_taken_for_none():
    lease_envs.check("toy", run := run_that_pushes(3.5), teacher=pushes_down)
    check_path(run, scripted=True).write_text("{")
    with pytest.raises(SystemExit, match="Cannot read the check"):
        cli.main(["deploy", run, "policy.onnx"])


def trial_logs(height, episodes):
    logs = toy.logs(episodes, seed=5, cliff=toy.CLIFF)
    for key in ("observations", "next_observations"):
        logs[key] = logs[key] + np.float32([0, height])
    return logs


def test_a_trial_is_the_learned_return_of_real_episodes_and_says_how_many_more_it_needs(capsys):
    built = load_build("toy")
    logs = trial_logs(3, 30)
    found = lease_envs.trial("toy", logs)
    expected = built.reward(logs["observations"], logs["actions"]).sum() / 30
    assert found.value == pytest.approx(expected, rel=1e-4) and found.verdict == BETTER
    assert lease_envs.trial("toy", trial_logs(-3, 30)).verdict == WORSE
    same = lease_envs.trial("toy", built.data)
    assert same.value == same.logs and (same.verdict, same.more) == (UNKNOWN, None)
    cli.main(["evaluate", "toy", "--trial", str(toy.write_hdf5(Path("new.h5"), logs))])
    assert f"{found.value:,.1f}" in capsys.readouterr().out
    with pytest.raises(LeaseError, match="11 readings a step"):
        lease_envs.trial("toy", load_build("hop").data)


def test_the_episodes_still_needed_follow_from_the_gain_and_the_spread():
    from lease_envs.evaluation.trials import _compare_means

    old = np.tile([-2.0, 2.0], 5000)
    gain, half_width, more = _compare_means(np.array([1.0]), old)
    # 2 x sqrt(4 / n + 0.0004) falls under 1 at n = 17.
    assert (gain, more) == (1, 16) and half_width == pytest.approx(4, abs=0.001)


def test_new_logs_are_added_once_and_the_labels_stay():
    before = load_build("toy")
    labels = before.preferences
    steps = len(before.data)
    new = toy.logs(10, seed=5, cliff=toy.CLIFF)
    after = lease_envs.update_build("toy", dataset=new)
    assert after.preferences == labels and after.data.episode_names.tolist() == [*range(50)]
    np.testing.assert_array_equal(after.data.observations[steps:], new["observations"])
    assert after.ending.reason == "failure" and len(after.start_states) == 50
    assert after.manifest["results"]["dynamics"] != before.manifest["results"]["dynamics"]
    assert lease_envs.update_build("toy", dataset=new).fingerprint == after.fingerprint
    with pytest.warns(LeaseWarning, match="in the build already"):
        longer = lease_envs.update_build("toy", dataset=toy.logs(12, seed=5, cliff=toy.CLIFF))
    assert len(longer.start_states) == 52


def test_the_first_ends_in_new_logs_are_not_taken_for_falls():
    assert lease_envs.build("endless", toy.logs(), **toy.QUICK).ending.reason == "none"
    new = toy.logs(10, seed=5, cliff=toy.CLIFF)
    assert lease_envs.update_build("endless", dataset=new).ending.reason == "unknown"
