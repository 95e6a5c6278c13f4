"""Run jobs in local processes or on a Dask cluster, and keep one result file for each."""

import json
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from benchmarks.experiments.jobs import Job, clean_up, run_job
from benchmarks.records import command
from lease_envs import write_atomically

Work = Callable[[Job, Path], dict[str, Any]]


def _with_threads(work: Work, job: Job, runs: Path, threads: int) -> dict[str, Any]:
    torch.set_num_threads(threads)
    with threadpool_limits(threads):
        return work(job, runs)


def _in_own_process(*call: Any) -> Any:
    """Run a job in a process of its own, since one crash would fail all jobs of a shared pool."""
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(*call).result()


@contextmanager
def _submitter(scheduler: str | None, workers: int) -> Iterator[Callable[..., futures.Future]]:
    if scheduler is None:
        pool = futures.ThreadPoolExecutor(workers)
        try:
            yield lambda *call: pool.submit(_in_own_process, *call)
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        from distributed import Client

        with Client(scheduler) as client:  # The scheduler gives a lost worker's job to another.
            yield client.get_executor(pure=False).submit


def run_all(
    jobs: Sequence[Job],
    output: Path,
    runs: Path,
    *,
    scheduler: str | None = None,
    workers: int = 2,
    threads: int = 1,
    work: Work = run_job,
) -> list[Job]:
    """Run, in order, the jobs that have no result in `output`. Returns those that failed."""
    output.mkdir(parents=True, exist_ok=True)
    waiting = {job.name: job for job in jobs if not (output / f"{job.name}.json").exists()}
    failed = []
    with _submitter(scheduler, workers) as submit:
        running = {
            submit(_with_threads, work, job, runs.resolve(), threads): job
            for job in waiting.values()
        }
        for done, future in enumerate(futures.as_completed(running), 1):
            job = running[future]
            if (error := future.exception()) is not None:
                failed.append(job)
                print(f"{job.name} failed: {error!r}", file=sys.stderr)
                continue
            result = {"command": command(), **future.result()}
            write_atomically(output / f"{job.name}.json", json.dumps(result).encode())
            clean_up(job)
            print(f"{job.name} finished ({done} of {len(running)})", flush=True)
    return failed
