import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lease_envs import LeaseError, LeaseWarning, build, cli, evaluate, load_dataset
from lease_envs.apps.report import clips, plots
from lease_envs.apps.report.clips import extreme_clips
from lease_envs.apps.report.page import write_report
from lease_envs.apps.report.plots import curve
from lease_envs.apps.report.runs import common_unit, read_run
from lease_envs.builds.build import load_build
from lease_envs.builds.comparison import compare
from lease_envs.dynamics.horizon_errors import HorizonErrors, errors_by_horizon
from lease_envs.rewards.reward import NetworkModel, Reward
from lease_envs.runs import advice
from tests import toy
from tests.agents.test_agents import iql, train
from tests.runs.test_blind_check import run_that_pushes

ARRAYS = toy.logs()
FEWER = toy.QUICK
CHECKED = FEWER | {"folds": 3}


def test_the_best_clips_are_truly_better_than_the_worst(builds):
    stored = load_build("toy")
    best, worst = (
        [stored.true_rewards[rows].mean() for rows in c] for c in extreme_clips(stored).values()
    )
    assert len(best) == 3 and min(best) > 2 and max(worst) < -2


def test_model_error_grows_with_the_horizon_but_stays_below_standing_still(builds):
    stored = load_build("toy-paper")
    model, still = errors_by_horizon(stored.world, stored.data, stored.held_out_rows, horizon=15)
    assert model.shape == (15,) and model[-1] > 2 * model[0] and (model < 0.3 * still).all()


def test_the_selection_plot_marks_the_pairs_that_were_kept(builds):
    stored = load_build("toy-paper")
    _, selected = (dots.get_offsets() for dots in plots.selection(stored).axes[0].collections)
    assert len(selected) == stored.manifest["results"]["refinement"]["pairs_kept"]
    assert np.all(selected[:, 0] > 0.6) and np.all(selected[:, 1] < 0.3)


def played(page, section):
    """The clips of each player in a section of the report."""
    part = page.split(f'<section id="{section}">')[1].split("</section>")[0]
    return [*map(json.loads, re.findall(r'application/json">(.*?)</script>', part))]


@pytest.mark.slow
def test_all_suspects_are_listed_by_line_with_their_clips(tmp_path):
    labels = toy.write_labels(tmp_path / "<i>labels.csv", ARRAYS, 150)
    header, *lines = labels.read_text().split()
    rows = np.array([line.split(",")[:4] for line in lines], int) @ [
        [40, 0],
        [1, 0],
        [0, 40],
        [0, 1],
    ]
    returns = ARRAYS["rewards"][rows[..., None] + np.arange(10)].sum(axis=-1)
    clearest = np.argsort(np.ptp(returns, axis=1))[-60::5].tolist()
    for index in clearest:
        clips, word = lines[index].rsplit(",", 1)
        lines[index] = f"{clips},{'first' if word == 'second' else 'second'}"
    labels.write_text("\n".join([header, "0,0,1,0,10,skip", *lines]))
    build("plain", toy.without(ARRAYS, "rewards"), labels, **CHECKED)
    write_report("plain", path := tmp_path / "report.html", chosen_channels=["1"])
    page = path.read_text()
    assert "against true reward" not in page and "Selection of generated" not in page
    listed = [int(line) - 3 for line in re.findall(r"&lt;i&gt;labels.csv, line (\d+)", page)]
    assert {*clearest} <= {*listed}
    for index, both in zip(listed, played(page, "suspects"), strict=True):
        logged = ARRAYS["observations"][rows[index, :, None] + np.arange(10), 1]
        np.testing.assert_allclose([clip["values"][1] for clip in both], logged, rtol=1e-7)


@pytest.mark.slow
def test_ratings_and_discrete_actions_are_reported_by_name():
    logs = toy.without(ARRAYS, "rewards") | {"actions": (ARRAYS["actions"][:, 1] > 2.5).astype(int)}
    stars = 1 + np.digitize(logs["actions"].reshape(40, 40).mean(axis=1), [0.2, 0.4, 0.6, 0.8])
    stars[best := logs["actions"].reshape(40, 40).sum(axis=1).argmax()] = 1
    Path("stars.csv").write_text(
        "episode,rating\n" + "".join(map("{},{}\n".format, range(40), stars))
    )
    logs = toy.without(logs, "next_observations") | {
        "observations": np.arange(1600.0)[:, None] % 40
    }
    build("stars", logs, "stars.csv", action_names=["休む", "push"], **CHECKED)
    write_report("stars", path := Path("report.html"), against="stars")
    page = path.read_text()
    assert "The action (0 is 休む, 1 is push)" in page and "cannot tell" in page
    assert f"stars.csv, line {best + 2}</b> says rating 1; the others find the clip better" in page
    assert [clip["length"] for clip in played(page, "suspects")[0]] == [40]


def test_random_labels_open_the_report_with_a_warning(tmp_path, capsys):
    labels, rng = toy.write_labels(tmp_path / "coins.csv", ARRAYS), np.random.default_rng(100)
    coins = re.sub(
        r"(first|second)$",
        lambda _: rng.choice(["first", "second"]),
        labels.read_text(),
        flags=re.M,
    )
    labels.write_text(coins)
    with pytest.warns(LeaseWarning):
        build("coins", ARRAYS, labels, **CHECKED)
    cli.main(["report", "coins"])
    page = Path("coins-report.html").read_text()
    assert re.search("<h2>(.*?)</h2>", page)[1] == "Do not trust this reward"
    assert "No label is contradicted" not in page and "Do not trust" in capsys.readouterr().out


def test_the_models_verdict_follows_its_errors(builds):
    stored, still = load_build("toy"), np.array([1, 2, 3, 1, 3, 3] * 3)
    assert HorizonErrors(np.array([0.6, 0.7, 0.8, 0.9, 2, 0.1] * 3), still).reach == 4

    def box(share, judges_problem=""):
        build = replace(stored)
        vars(build).update(manifest=stored.manifest)
        vars(build).update(horizon_errors=HorizonErrors(still * share, still))
        found = advice.on_model(build, judges_problem)
        assert (found.level == "bad") == bool(build.model_doubt)  # As every verdict has it.
        return found

    assert [box(share).level for share in (0.1, 0.9, 3)] == ["good", "doubt", "bad"]
    assert "worse than guessing" in box(1.2).reason and box(0.1, "It failed.").level == "doubt"
    stored.manifest["results"]["dynamics"]["held_out_error"] = 1e9
    assert box(0.1).level == "bad"


def test_the_headline_is_never_kinder_than_a_box_below_it(builds):
    care = advice.Advice("doubt", "Use this reward with care", "")
    boxes = [advice.Advice("good", "Fine", ""), care, advice.Advice("bad", "Do not", "")]
    assert advice.in_order(boxes) == boxes[::-1]
    estimates = evaluate("toy", {"run": run_that_pushes(3.5)})
    plain, careful = (advice.on_runs(load_build("toy"), estimates, boxes[:n]) for n in (1, 2))
    assert (plain.level, careful.level) == ("good", "doubt") and care.headline in careful.reason
    assert [line.split(":")[0] for line in plain.details[:2]] == [
        "Travel of action[0] a step",
        "Largest move of action[0]",
    ]
    assert any(line.startswith("Episode length") for line in plain.details)


def test_one_wide_band_does_not_flatten_the_curves():
    values = np.linspace(-1, 1, 5)
    curves = [plots.Curve(values, values, spread + 0 * values, False) for spread in (0.1, 50)]
    assert [figure.axes[0].get_ylim() for figure in plots.effects(curves)] == [(-1.5, 1.5)] * 2


def test_a_curve_is_the_inputs_own_effect_and_not_its_correlation():
    data = load_dataset(ARRAYS)
    data = replace(data, observations=data.observations[:, [1, 1]] - 1000)
    weights = np.zeros((2, 4, 1), np.float32)
    weights[:, 0, 0] = 1e-3, 3e-3  # So small that the network's tanh is the identity.
    model = NetworkModel([weights], [np.zeros((2, 1, 1), np.float32)], np.zeros(4), np.ones(4))
    cause, twin = (curve(Reward(model, 1000), data, column) for column in (0, 1))
    shift = cause.values - data.observations[data.spread_rows(200), 0].mean()
    np.testing.assert_allclose(cause.mean, 2 * shift, atol=0.01)
    np.testing.assert_allclose(cause.spread, 2**0.5 * abs(shift), atol=0.01)
    assert not twin.mean.any()


@pytest.mark.slow
def test_runs_that_are_not_the_builds_finished_result_are_marked(builds):
    def marks(folder, name="toy"):
        return " / ".join(read_run(Path(folder), load_build(name)).marks)

    control = train(iql, "toy", control="constant")["folder"]
    stopped = train(iql, "toy", stop_after=5)["folder"]
    assert marks(control) == "Control run on the constant reward, not the learned one"
    assert marks(stopped).startswith("Stopped at step 5 of")
    assert "trained on the build toy" in marks(stopped, "toy-paper")
    Path(stopped, "result.json").unlink()
    assert marks(stopped).startswith("Stopped at step 5 of")
    cli.main(["report", "toy", "--runs", control, stopped])
    assert Path("toy-report.html").read_text().count("<mark>Stopped") >= 1
    build("toy", toy.logs(cliff=toy.CLIFF), replace=True, **toy.TINY | {"num_labels": 20})
    assert "has been replaced" in marks(control) and "Not of this build" in marks(stopped)
    unfinished = {"agent": "improve", "dataset": "x", "settings": {}, "step": 0, "evaluations": []}
    Path("result.json").write_text(json.dumps(unfinished))
    assert "Stopped before it chose" in marks(".")
    Path("result.json").write_text(json.dumps(unfinished | {"chosen": "clone"}))
    assert "Stopped" not in marks(".")
    with pytest.raises(LeaseError, match="Cannot read a result from nowhere"):
        marks("nowhere")


def test_estimates_stand_apart_from_scores_with_imagined_clips_beside_logged_ones(builds):
    folders = [Path(train(iql, name, eval_episodes=0)["folder"]) for name in ("toy", "hop")]
    write_report("toy", path := Path("report.html"), folders, ["0", "action[0]"])
    page, found = path.read_text(), evaluate("toy", {"run": folders[0]})["run"]
    assert f"{found.value:,.1f} ({found.low:,.1f} to {found.high:,.1f})" in page
    assert "the build differ in their observations" in page and "in the simulator" not in page
    cases = [clip for (clip,) in played(page, "estimates")]
    assert [clip["title"] for clip in cases] == [
        "A typical episode",
        "Its largest gain",
        "Its smallest gain",
    ]
    np.testing.assert_allclose(cases[0]["values"][2], found.imagined[0].actions[:, 0], rtol=1e-6)
    assert cases[0]["values"][0][0] == cases[0]["baseline"][0][0]
    assert cases[0]["values"][2] != cases[0]["baseline"][2]


def test_scores_give_way_to_returns_if_a_run_has_none(builds):
    runs = []
    for name, point in (("a", {"return": 7.0, "score": 1.0}), ("b", {"return": 9.0})):
        result = {"agent": "ppo", "dataset": "x", "settings": {}, "step": 1, "score": None}
        Path(name).mkdir()
        result |= point | {"evaluations": [{"step": 1, **point}]}
        Path(name, "result.json").write_text(json.dumps(result))
        runs.append(read_run(Path(name), load_build("toy")))
    assert (common_unit(runs[:1]), common_unit(runs)) == ("score", "return")
    write_report("toy", Path("report.html"), [run.folder for run in runs])
    assert re.findall(r">(\w+ \d\.0)<", Path("report.html").read_text()) == [
        "return 7.0",
        "return 9.0",
    ]


def test_only_a_report_is_overwritten_and_pictures_stop_at_the_limit(builds, monkeypatch):
    labels = toy.write_labels(Path("labels.csv"), ARRAYS)
    before = labels.read_bytes()
    with pytest.raises(LeaseError, match="is not a report"):
        write_report("toy", labels)
    assert labels.read_bytes() == before
    write_report("toy", path := Path("report.html"))
    monkeypatch.setattr(clips, "PICTURE_BYTES", 1)
    write_report("hop", path)
    first, second, *_ = played(path.read_text(), "extremes")[0]
    assert "shapes" in first and second["missing"] == clips.LEFT_OUT


def test_builds_are_compared_on_labels_that_neither_reward_has_seen(builds, tmp_path):
    right = build("right", ARRAYS, toy.write_labels(tmp_path / "a.csv", ARRAYS, 40), **FEWER)
    wrong = toy.write_labels(tmp_path / "b.csv", ARRAYS, 10, reverse=True)
    found = compare(right, build("wrong", ARRAYS, wrong, **FEWER))
    assert found.verdict == "right predicts the labels better than wrong"
    assert (found.labels, found.conflicts) == (30, 10)
    assert found.accuracies[0] > 0.85 and found.accuracies[1] < 0.4
    cli.main(["report", "toy-paper", "--against", "wrong"])
    assert "toy-paper predicts the labels better" in Path("toy-paper-report.html").read_text()
    cli.main(["report", "right", "--against", "wrong"])
    assert "different answers to 10 more" in Path("right-report.html").read_text()
    same = compare(load_build("toy"), load_build("toy"))
    assert same.held_out and same.low < 0 < same.high and "cannot tell" in same.verdict
    with pytest.raises(LeaseError, match="other logs"):
        compare(right, load_build("hop"))
