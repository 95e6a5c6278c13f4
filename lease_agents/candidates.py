"""What `improve` tries, in which order, and the processes that train it."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lease_agents import STOPS_WITH_PARENT
from lease_agents.checkpoints import CHECKPOINT_FILE
from lease_envs import Build, Transitions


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
BC = Candidate("bc", "bc", 15_000)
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
PERSISTENT = 0.72
"""People's demonstrations have had 0.8 to 1, and noisy controllers' logs under 0.65."""


def persistence(data: Transitions) -> float:
    """How much of what the readings leave open of an action carries over to the next one.

    Half of the logs predict the other half's actions, by a ridge regression on random waves.
    """
    rng = np.random.default_rng(0)
    rows = data.spread_rows(10_000)
    rows = rows[data.ages[rows] > 0]
    if len(rows) < 100:
        return 0.0
    steps = np.stack([rows, rows - 1])
    inputs = data.with_past(0).standardised(data.readings[steps])
    frequencies = rng.standard_normal((inputs.shape[2], 256)) / inputs.shape[2] ** 0.5
    inputs = np.dstack([inputs, np.cos(inputs @ frequencies + rng.uniform(0, 2 * np.pi, 256))])
    actions = data.actions[steps] - data.actions[rows].mean(axis=0)
    half = len(rows) // 2
    seen = inputs[0, :half]
    gram = seen.T @ seen + 1e-4 * half * np.eye(seen.shape[1])
    weights = np.linalg.solve(gram, seen.T @ actions[0, :half])
    now, before = actions[:, half:] - inputs[:, half:] @ weights
    # A correlation from signs alone, so that a few shaky episodes do not decide.
    return float(np.median(np.sin(np.pi / 2 * np.sign(now * before).mean(axis=0))))


def are_demonstrations(build: Build) -> bool:
    """Whether the logs look like a person's, of a task in which acting blind for a few steps
    risks no fall."""
    safe = build.ending.reason in ("none", "success")
    if build.discrete or build.channels.setpoints or not safe:
        return False
    return persistence(build.data) > PERSISTENT


def candidates(build: Build) -> Iterator[Candidate]:
    """The list, again and again from other seeds: without ends, each time for twice as long."""
    data = build.data
    if are_demonstrations(build):
        yield BC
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
