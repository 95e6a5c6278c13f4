"""The worker processes in which `improve` trains.

Each starts Python and reads the logs once, and then runs one agent's command after another.
"""

import json
import os
import queue
import subprocess
import sys
import threading
from importlib import import_module
from pathlib import Path
from signal import Signals
from typing import NamedTuple, Self

import torch

from lease_agents import flags
from lease_envs import LeaseError, load_training_set, plain_errors

OUTPUT_FILE = "output.txt"
DONE = b"The job is done."
_PROGRAM = f"from {__name__} import main; main()"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
"""Workers that share a core then never wait for each other's threads."""


class Job(NamedTuple):
    folder: str
    agent: str
    words: list[str]


class Workers:
    """A pool of workers. Leaving it kills them all, and an interrupted job keeps its last
    checkpoint.

    Meanwhile this process keeps to one thread too. Several would wait for each other on the busy
    cores, which makes an evaluation many times slower.
    """

    def __init__(self, count: int, env_id: str | None, dataset_id: str | None) -> None:
        self.count = count
        self._command = [sys.executable, "-c", _PROGRAM, json.dumps([env_id, dataset_id])]
        self._busy: dict[subprocess.Popen, Job] = {}
        self._idle: list[subprocess.Popen] = []
        self._answers: queue.SimpleQueue[tuple[subprocess.Popen, bool]] = queue.SimpleQueue()

    def __enter__(self) -> Self:
        self._own_threads = torch.get_num_threads()
        torch.set_num_threads(1)
        return self

    def __exit__(self, *_: object) -> None:
        torch.set_num_threads(self._own_threads)
        for process in (*self._busy, *self._idle):
            assert process.stdin is not None
            process.kill()
            process.wait()
            process.stdin.close()

    @property
    def running(self) -> list[str]:
        """The folders of the jobs under way."""
        return [job.folder for job in self._busy.values()]

    def start(self, job: Job) -> None:
        Path(job.folder).mkdir(parents=True, exist_ok=True)
        process = self._idle.pop() if self._idle else self._new_process(job)
        assert process.stdin is not None
        self._busy[process] = job
        process.stdin.write(json.dumps(job).encode() + b"\n")

    def _new_process(self, first: Job) -> subprocess.Popen:
        with Path(first.folder, OUTPUT_FILE).open("ab") as log:
            process = subprocess.Popen(
                self._command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | ONE_THREAD,
            )
        threading.Thread(target=self._listen, args=(process,), daemon=True).start()
        return process

    def _listen(self, process: subprocess.Popen) -> None:
        assert process.stdout is not None
        with process.stdout as answers:
            for line in answers:
                if line.strip() == DONE:
                    self._answers.put((process, True))
        self._answers.put((process, False))

    def wait(self, seconds: float) -> None:
        """Wait until a job ends, or for this many seconds."""
        try:
            process, succeeded = self._answers.get(timeout=seconds)
        except queue.Empty:
            return
        if succeeded:
            del self._busy[process]
            self._idle.append(process)
        elif process in self._busy:
            folder = Path(self._busy[process].folder)
            last = (folder / OUTPUT_FILE).read_text(errors="replace").splitlines()[-1:]
            if (code := process.wait()) < 0:
                last = [
                    f"Its process was killed by {Signals(-code).name}, perhaps for lack of memory."
                ]
            raise LeaseError(
                f"{folder.name} failed: {''.join(last)} Its output is in {folder}. Go on with "
                "--resume once that is mended."
            )


def _read_jobs(jobs: queue.SimpleQueue[Job]) -> None:
    """Queue the parent's jobs, and exit when the pipe closes, which it does however the parent
    ends."""
    with open(0, "rb", buffering=0, closefd=False) as lines:
        for line in lines:
            jobs.put(Job(*json.loads(line)))
    os._exit(1)


def _serve(env_id: str | None, dataset_id: str | None) -> None:
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
    threading.Thread(target=_read_jobs, args=(jobs,), daemon=True).start()
    answers = os.dup(1)
    torch.set_flush_denormal(True)
    training_set = load_training_set(env_id, dataset_id)
    while True:
        job = jobs.get()
        with Path(job.folder, OUTPUT_FILE).open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        agent = import_module(f"lease_agents.{job.agent}")
        agent.train(flags.parse(job.agent, agent.PRESETS, job.words), training_set)
        sys.stdout.flush()
        os.write(answers, b"\n" + DONE + b"\n")


def main() -> None:
    """Run a worker, whose only argument names its env and its dataset as JSON."""
    with plain_errors():
        _serve(*json.loads(sys.argv[1]))
