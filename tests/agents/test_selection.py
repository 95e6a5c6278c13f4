"""Which candidates `improve` trains, and how far. The training and the judge are scripted."""

import json
from pathlib import Path

import numpy as np
import pytest

from lease_agents.improve import selection
from lease_agents.improve.candidates import Candidate
from lease_agents.improve.selection import CLONE
from lease_agents.improve.workers import Job, Workers
from lease_envs import Estimate, Estimates, LeaseError, load_build

pytestmark = pytest.mark.usefixtures("builds")


@pytest.fixture
def play(monkeypatch):
    """Runs a search of candidates with these returns. Gives the kept one, and each job's end."""

    def judge(policies):
        found = Estimates({name: estimate(worths[name]) for name in policies})
        found.logs = estimate(0)
        return found

    def estimate(value):
        returns = np.full((1, 3, 4), value)
        fields = {"returns": returns, "extrapolates": value >= 1000}
        return Estimate(value=value, low=0, high=0, length=1, unfamiliar=0, **fields)

    def run(returns, patience=2, most_jobs=100):
        worths.update(returns)
        listed = [Candidate(name, "ppo", 30) for name in returns]
        monkeypatch.setattr(selection, "first_round", lambda _: listed)
        options = {"patience": patience, "seed": 0, "device": "cpu", "words": []}
        game = selection.CandidateSearch(load_build("toy"), Path("run"), **options)
        made = []
        game.judge([])
        while len(made) < most_jobs and (job := next(game.jobs([]), None)):
            step = int(job.words[-1]) if "--stop-after" in job.words else 30
            Path(job.folder).mkdir(parents=True, exist_ok=True)
            result = {"step": step, "settings": {"steps": 30}}
            Path(job.folder, "result.json").write_text(json.dumps(result))
            made.append(f"{Path(job.folder).name}{step}")
            game.judge([])
        return game.kept, " ".join(made)

    worths = {CLONE: 0}
    monkeypatch.setattr(selection, "evaluator", lambda *_, **__: judge)
    monkeypatch.setattr(selection, "load_policy", Path)
    return run


def test_one_under_half_the_kept_gain_is_dropped_and_two_without_gain_end_it(play):
    assert play({"a": 10, "b": 4, "c": 6, "d": 99}) == ("a", "a10 a30 b10 c10 c30")


@pytest.mark.parametrize(("within", "kept"), [(-1, "beyond"), (10, "within")])
def test_a_gain_beyond_the_labels_is_kept_only_in_place_of_the_clone(play, within, kept):
    assert play({"within": within, "beyond": 1000, "c": -1, "d": -1})[0] == kept


def test_a_gain_renews_the_patience(play):
    found = play({"a": 10, "b": 4, "c": 11, "d": 1, "e": 1, "f": 99})
    assert found == ("c", "a10 a30 b10 c10 c30 d10 e10")


def test_until_the_clone_is_beaten_every_kind_is_tried(play):
    assert play({"a": -1, "b": -1, "c": -1, "d": -1}) == (CLONE, "a10 b10 c10 d10")


def test_a_resumed_search_goes_on_where_it_stopped_and_further_with_more_patience(play):
    returns = {"a": 10, "b": 4, "c": 6, "d": 99, "e": 0, "f": 0, "g": 0}
    assert play(returns, most_jobs=3) == ("a", "a10 a30 b10")
    assert play(returns) == ("a", "c10 c30")
    assert play(returns, patience=3) == ("d", "d10 d30 e10 f10 g10")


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
