"""Which candidates `improve` trains, and how far. The training and the judge are scripted."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lease_agents.improve import search
from lease_agents.improve.candidates import Candidate
from lease_agents.improve.selection import CLONE, choose
from lease_agents.improve.workers import Job, Workers
from lease_envs import Estimate, Estimates, LeaseError, load_build
from lease_envs.evaluation.interval import ModelError

pytestmark = pytest.mark.usefixtures("builds")


def estimate(value, risk=0.0):
    fields = {"returns": np.full((1, 3, 4), value), "extrapolates": value >= 1000}
    fields["model_error"] = ModelError(termination_risk=risk)
    return Estimate(value=value, low=0, high=0, length=1, unfamiliar=0, **fields)


@pytest.fixture
def play(monkeypatch):
    """Runs a search of candidates with these returns. Gives the kept one, and each job's end.

    A step takes a second. A later stage has its kind's return, unless it is given its own.
    """

    def judge(policies):
        found = Estimates({n: estimate(worths.get(n, worths[n.split("-")[0]])) for n in policies})
        found.logs = estimate(0)
        return found

    def run(returns, seconds=0, most_jobs=100, build="toy-paper"):
        worths.update(returns)
        listed = [Candidate(name, "ppo", 30) for name in returns if "-" not in name]
        monkeypatch.setattr(search, "first_round", lambda _: listed)
        options = {"seed": 0, "device": "cpu", "words": []}
        game = search.CandidateSearch(load_build(build), Path("run"), **options)
        made = []
        clock.now = 0
        game.judge([])
        while len(made) < most_jobs and (job := next(game.jobs([], seconds - clock.now), None)):
            total = int(job.words[job.words.index("--steps") + 1])
            step = int(job.words[-1]) if "--stop-after" in job.words else total
            clock.now += step - (search.progress_of(Path(job.folder)) or [0])[0]
            Path(job.folder).mkdir(parents=True, exist_ok=True)
            result = {"step": step, "settings": {"steps": total}}
            Path(job.folder, "result.json").write_text(json.dumps(result))
            made.append(f"{Path(job.folder).name}:{step}")
            game.judge([])
        return game.kept, " ".join(made)

    worths = {CLONE: 0}
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(search, "time", clock)
    monkeypatch.setattr(search, "evaluator", lambda *_, **__: judge)
    monkeypatch.setattr(search, "load_policy", Path)
    return run


def test_one_under_half_the_kept_gain_is_dropped(play):
    assert play({"a": 10, "b": 4, "c": 6}) == ("a", "a:10 a:30 b:10 c:10 c:30")


@pytest.mark.parametrize(("within", "kept"), [(-1, "beyond"), (10, "within")])
def test_a_gain_beyond_the_labels_is_kept_only_in_place_of_the_clone(play, within, kept):
    assert play({"within": within, "beyond": 1000, "c": -1, "d": -1})[0] == kept


def test_the_best_two_train_for_longer_until_they_stop_gaining(play):
    kept, jobs = play({"a": 8, "b": 9, "c": 10, "c-2": 12, "c-3": 12.1}, seconds=10_000)
    assert (kept, jobs.split()[6:]) == ("c-3", ["c-2:120", "c-3:480", "b-2:120"])


def test_a_stage_is_sized_to_the_time_left_and_none_begins_that_would_not_fit(play):
    # 100 seconds are left after the first round, and 15 of them are spare.
    assert play({"a": 10, "a-2": 20}, seconds=130) == ("a-2", "a:10 a:30 a-2:85")


def test_where_episodes_end_nothing_trains_for_longer_in_the_model(play):
    assert play({"a": 10}, seconds=10_000, build="toy") == ("a", "a:10 a:30")


def test_where_episodes_end_a_gain_that_was_learned_in_the_model_counts_half():
    for risk, in_model, kept in ((1, 19, "offline"), (1, 21, "ppo"), (0, 11, "ppo")):
        values = {CLONE: 0, "ppo": in_model, "offline": 10}
        assert choose({n: estimate(value, risk) for n, value in values.items()}, ["ppo"]) == kept


def test_nothing_trains_for_longer_unless_it_beats_the_clone(play):
    assert play({"a": -1, "b": -1}, seconds=10_000) == (CLONE, "a:10 b:10")


def test_a_resumed_search_goes_on_where_it_stopped(play):
    returns = {"a": 10, "b": 4, "c": 6, "a-2": 11}
    assert play(returns, most_jobs=3) == ("a", "a:10 a:30 b:10")
    assert play(returns, most_jobs=2) == ("a", "c:10 c:30")
    assert play(returns, seconds=1000, most_jobs=2) == ("a-2", "a-2:45 a-3:180")


def test_a_worker_that_fails_names_its_candidate_and_the_cause():
    with Workers(1, "LEASE-none", None) as workers:
        workers.start(Job("run/first", "ppo", []))
        with pytest.raises(LeaseError, match=r"first failed: .*none.*--resume"):
            workers.wait(120)


def test_a_worker_that_is_killed_is_said_to_be():
    with Workers(1, "LEASE-toy", None) as workers:
        workers.start(Job("run/first", "ppo", []))
        next(iter(workers._busy)).kill()
        with pytest.raises(LeaseError, match="first failed: Its process was killed by SIGKILL"):
            workers.wait(120)


def test_the_judge_keeps_to_one_thread_while_workers_have_the_cores():
    torch.set_num_threads(2)
    with Workers(1, "LEASE-toy", None):
        during = torch.get_num_threads()
    after = torch.get_num_threads()
    torch.set_num_threads(1)
    assert (during, after) == (1, 2)
