"""The experiment runner, locally and on a real Dask scheduler on loopback."""

import json
import os
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import LocalCluster

from benchmarks.experiments import evidence, summary
from benchmarks.experiments.__main__ import Args, main, plan
from benchmarks.experiments.jobs import AGENTS, Job
from benchmarks.experiments.runner import run_all
from benchmarks.experiments.variants import VARIANTS
from benchmarks.records import RESULTS, Results
from lease_envs import PRESETS
from lease_envs.builds.names import build_names
from lease_envs.settings import preset_settings
from tests import toy

JOBS = [Job("hopper-medium", "iql", "default", seed) for seed in range(3)]


def dies_once(job, runs):
    """Stands in for training. Seed 0 kills its process the first time; seed 1 always fails."""
    marker = runs / "killed"
    if job.seed == 0 and not marker.exists():
        marker.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
    if job.seed == 1:
        raise ValueError("a bad run")
    return {"figures": {"score": 10.0 + job.seed}, "process": os.getpid()}


@pytest.mark.slow
def test_local_runs_survive_failures_and_finished_ones_are_skipped(tmp_path):
    output = tmp_path / "results"
    assert sorted(job.seed for job in run_all(JOBS, output, tmp_path, work=dies_once)) == [0, 1]
    finished = (output / f"{JOBS[2].name}.json").read_text()
    assert run_all(JOBS[::2], output, tmp_path, work=dies_once) == []
    assert (output / f"{JOBS[2].name}.json").read_text() == finished
    _, row = summary.results(JOBS, summary.gather(JOBS, output))
    assert row == ("hopper-medium", "offline", "iql", "default", "11 ± 1.4 (n=2)", *["not run"] * 2)


@pytest.mark.slow
def test_a_dask_cluster_finishes_the_job_of_a_killed_worker(tmp_path):
    with LocalCluster(
        n_workers=0, host="127.0.0.1", processes=True, dashboard_address=None
    ) as cluster:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--host", "127.0.0.1"]
        workers = [subprocess.Popen(command) for _ in range(2)]
        try:
            failed = run_all(
                JOBS, tmp_path, tmp_path, scheduler=cluster.scheduler_address, work=dies_once
            )
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    survivor = json.loads((tmp_path / f"{JOBS[0].name}.json").read_text())["process"]
    assert failed == [JOBS[1]]
    assert {survivor, int((tmp_path / "killed").read_text())} == {worker.pid for worker in workers}


def test_a_result_under_other_defaults_is_not_taken_as_done(tmp_path, monkeypatch):
    Results("trial", tmp_path).add("run", score=1)
    before = JOBS[0].name
    assert "run" in Results("trial", tmp_path)
    monkeypatch.setitem(PRESETS, "fast", PRESETS["fast"].updated(dynamics_steps=1))
    assert "run" not in Results("trial", tmp_path) and JOBS[0].name != before


def test_every_planned_run_has_valid_settings():
    paper = plan(Args("paper"))
    ours = plan(Args("evidence")) + plan(Args("grid", ("door-human",), seeds=(0,)))
    assert len({job.task for job in paper}) == 12 and {job.data for job in paper} == {"d4rl"}
    assert {job.variant for job in paper + ours} == set(VARIANTS)
    for job in paper + ours:
        recipe = job.recipe(job.variant)
        settings = preset_settings(**toy.without(recipe, "task", "source", "dataset", "labels"))
        assert settings.labels.mistake_rate == 0.15 * (job in ours and job.task != "door-human")
        assert not AGENTS[job.agent].Args(**VARIANTS[job.variant].agent).env_id


def test_a_row_of_table_five_has_its_own_runs_and_the_papers_figures():
    def stored(agent, variant):
        paths = RESULTS.glob(f"experiments/walker2d-medium-expert-{agent}-{variant}-3?-*.json")
        return [json.loads(path.read_text())["figures"]["score"] for path in sorted(paths)]

    header, *rows = evidence.table_five()
    (row,) = (row for row in rows if row[:2] == ("walker2d-medium-expert", "CQL"))
    cells = dict(zip(header, row, strict=True))
    assert cells["Cloning"] == f"{sum(stored('iql', 'cloning')) / 3:.1f}"
    assert cells["LEASE"] == f"{sum(stored('cql', 'lease')) / 3:.1f}"
    assert cells["True reward"] == f"{sum(stored('cql', 'true-reward')) / 3:.1f}"
    pairs = zip(stored("cql", "default"), stored("cql", "true-reward"), strict=True)
    leads = [ours - true for ours, true in pairs]
    error = statistics.stdev(leads) / 3**0.5
    assert cells["Default minus true"] == f"{sum(leads) / 3:+.1f} ± {error:.1f}"
    assert row[-1] == "77.7 / 98.6 / 92.8"


@pytest.mark.slow
def test_the_papers_protocol_runs_at_tiny_sizes_and_shares_its_dynamics(tmp_path, capfd):
    sizes = {"steps": 12, "eval_every": 2, "eval_episodes": 1, "hidden_units": 16, "batch_size": 16}
    main(
        Args(
            "paper",
            ("hopper-medium",),
            ("iql",),
            ("lease", "fewer"),
            (10,),
            "offline",
            json.dumps(toy.TINY | {"bundled_steps": 2000}),
            json.dumps(sizes),
            output=Path("out"),
        )
    )
    fewer, lease = (json.loads(path.read_text()) for path in sorted(Path("out").iterdir()))
    score, printed = lease["figures"]["score"], capfd.readouterr()
    assert score == pytest.approx(statistics.mean(e["score"] for e in lease["evaluations"][-5:]))
    assert f"| V | hopper-medium | iql | lease | score | 56.0 | {score:.4g} (n=1) |" in printed.out
    assert "Ours, on other data" in printed.out
    assert (lease["refinement"]["pairs_made"], fewer["refinement"]["pairs_made"]) == (200, 0)
    assert lease["figures"]["model_error"] == fewer["figures"]["model_error"]
    assert len(build_names()) == 2
