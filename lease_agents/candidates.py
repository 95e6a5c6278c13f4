"""What `improve` tries, in which order, and the processes that train it."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lease_agents import STOPS_WITH_PARENT
from lease_agents.checkpoints import CHECKPOINT_FILE
from lease_envs import Transitions


@dataclass(frozen=True)
class Candidate:
    name: str
    agent: str
    steps: int
    flags: str = ""
    seed: int = 0
    """Added to the run's seed."""


REBRAC = Candidate("rebrac-careful", "rebrac", 5000, "--cloning-weight 0.05")
IQL = Candidate(
    "iql-stitching",
    "iql",
    6000,
    "--no-episode-weighting --inverse-temperature 10 --target-rate 0.02",
)
BPTT = Candidate("bptt", "bptt", 250)
CAREFUL_BPTT = Candidate("bptt-careful", "bptt", 120, "--preset careful")
# Given time, PPO finds ways not to fall that work only in a model, and the judge's model often
# agrees. So where episodes terminate, every PPO pays dearly for steps that the model is unsure of.
WITH_ENDS = (
    Candidate("ppo-careful", "ppo", 200, "--preset careful"),
    Candidate("ppo-near", "ppo", 140, "--preset careful --reach 3 --disagreement-penalty 2"),
    REBRAC,
    IQL,
)
WITHOUT_ENDS = (
    # For goals behind a detour, which a discount of 0.99 hardly repays and little noise misses.
    # It comes first because the judge sees the detour's gain only from the few starts that need it.
    Candidate(
        "ppo-far",
        "ppo",
        200,
        "--preset bold --discount 0.998 --episode-steps 48 --exploration 1 --final-exploration 0.4",
    ),
    Candidate("ppo-bold", "ppo", 280, "--preset bold"),
    Candidate("ppo", "ppo", 120),
    REBRAC,
    IQL,
)
SMALL_PLANT = 8
"""Measured channels. Beyond that there are usually contacts, through which a gradient misleads."""


def candidates(data: Transitions) -> Iterator[Candidate]:
    """The list, again and again from other seeds: without ends, each time for twice as long."""
    ends = data.terminations.any()
    listed: Sequence[Candidate] = WITH_ENDS if ends else WITHOUT_ENDS
    if data.channels.setpoints:
        listed = (CAREFUL_BPTT, BPTT, *listed)
    elif len(data.channels.measured) <= SMALL_PLANT:  # Its reward is harder to learn.
        listed = (*listed[:2], CAREFUL_BPTT, *listed[2:])
    if data.discrete:
        listed = [candidate for candidate in listed if candidate.agent in ("ppo", "iql")]
    for lap in itertools.count():
        for candidate in listed:
            yield replace(
                candidate,
                name=candidate.name + f"-{lap + 1}" * (lap > 0),
                steps=candidate.steps * (1 if ends else 2**lap),
                seed=1000 * lap,
            )


def steps_done(folder: Path) -> int:
    path = folder / "result.json"
    return json.loads(path.read_bytes())["step"] if path.exists() else 0


def launch(
    candidate: Candidate, folder: Path, *, source: Sequence[str], seed: int, device: str
) -> subprocess.Popen:
    """`source` holds the flags that name the data. Each gets one thread: candidates that share a
    core then never wait for each other's threads."""
    words = ["--resume", str(folder)]
    if not (folder / CHECKPOINT_FILE).exists():
        words = [*candidate.flags.split(), "--run-folder", str(folder), *source]
        words += ["--steps", str(candidate.steps), "--seed", str(seed + candidate.seed)]
        words += ["--eval-episodes", "0"]
        words += ["--checkpoint-every", str(max(candidate.steps // 15, 1))]
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", f"lease_agents.{candidate.agent}", *words, "--device", device]
    switches = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", STOPS_WITH_PARENT)
    environment = os.environ | dict.fromkeys(switches, "1")
    with (folder / "output.txt").open("ab") as log:
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
        )
