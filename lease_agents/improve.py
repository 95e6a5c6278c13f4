"""One command for the best policy: train cautious and bold candidates, and judge them.

    python -m lease_agents.improve --env-id LEASE-hopper-medium

The choice rests on `lease_envs.evaluate` alone. A simulator, if there is one, only scores the
policy after it has been chosen.
"""

import csv
import io
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from annotated_types import Interval

from lease_agents import flags
from lease_agents.checkpoints import (
    CHECKPOINT_FILE,
    claim_folder,
    read_checkpoint,
    write_checkpoint,
)
from lease_agents.results import (
    EVALUATION_SEED,
    Result,
    closing_lines,
    estimate_record,
    new_result,
    write_result,
)
from lease_envs import (
    Count,
    Estimate,
    Estimates,
    LeaseError,
    Positive,
    Transitions,
    choose_device,
    evaluate,
    load_policy,
    load_training_set,
    make_scorer,
    plain_errors,
    progress,
    write_atomically,
)

AGENT, CLONE = "improve", "weighted clone"


@dataclass(frozen=True)
class Args:
    """Spend a time budget on candidate policies, and keep the one that the judge supports."""

    env_id: str | None = None
    """The LEASE env to improve on. A task is built on first use."""
    dataset_id: str | None = None
    """A build's Minari dataset. Pass it in place of --env-id."""
    minutes: Positive = 10.0
    """The time for training and judging. Pass more with --resume to go on."""
    seed: Annotated[int, Interval(ge=0, lt=2**31)] = 0
    """Seeds the candidates and the judge's episodes."""
    workers: Count | None = None
    """How many candidates train at once. By default one for each core, or two on a GPU."""
    eval_env_id: str | None = None
    """A Gymnasium env to score the chosen policy in, in place of the dataset's simulator."""
    eval_episodes: Annotated[int, Interval(ge=0, le=1000)] = 10
    """Episodes in which the chosen policy is scored. 0 turns scoring off."""
    run_folder: Path | None = None
    """Where the policy, the table and the candidates go. By default a new folder under runs/."""
    resume: Path | None = None
    """Continue the run in this folder, with its settings."""
    device: str | None = None
    """The torch device to train on. By default CUDA where present, else the CPU."""


PRESETS = {"fast": Args()}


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
    "iql-stitching", "iql", 6000,
    "--no-episode-weighting --inverse-temperature 10 --target-rate 0.02",
)  # fmt: skip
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
JUDGING_SHARE = 0.08
"""The share of the time that is kept for judging."""


def candidates(data: Transitions) -> Iterator[Candidate]:
    """The list, again and again from other seeds: without ends, each time for twice as long."""
    listed, growth = (WITH_ENDS, 1) if data.terminations.any() else (WITHOUT_ENDS, 2)
    for lap in itertools.count():
        for c in listed:
            if not (data.discrete and c.agent == "rebrac"):
                name = c.name + f"-{lap + 1}" * (lap > 0)
                yield replace(c, name=name, steps=c.steps * growth**lap, seed=1000 * lap)


def steps_done(folder: Path) -> int:
    path = folder / "result.json"
    return json.loads(path.read_bytes())["step"] if path.exists() else 0


def launch(
    candidate: Candidate, folder: Path, dataset: str, seed: int, device: str
) -> subprocess.Popen:
    """One thread each: candidates that share a core never wait for each other's threads."""
    words = ["--resume", str(folder)]
    if not (folder / CHECKPOINT_FILE).exists():
        words = [*candidate.flags.split(), "--run-folder", str(folder), "--dataset-id", dataset]
        words += ["--steps", str(candidate.steps), "--seed", str(seed + candidate.seed)]
        words += ["--eval-episodes", "0"]
        words += ["--checkpoint-every", str(max(candidate.steps // 15, 1))]
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", f"lease_agents.{candidate.agent}", *words, "--device", device]
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    with (folder / "output.txt").open("ab") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | threads)


def choose(estimates: Mapping[str, Estimate]) -> str:
    """The clone, or the last candidate in turn that beats both it and the one kept until then.

    The list begins with the most reliable. Among estimates that the judge cannot tell apart, the
    highest is often just the most overrated.
    """
    kept = CLONE
    for name, found in estimates.items():
        if found.beats(estimates[CLONE]) and found.beats(estimates[kept]):
            kept = name
    return kept


def table(estimates: Estimates, chosen: str, steps: dict[str, int]) -> bytes:
    writer = csv.writer(text := io.StringIO())
    figures = ("value", "low", "high", "unfamiliar")
    writer.writerow(
        ["candidate", "steps", "estimate", *figures[1:], "trusted", "verdict", "chosen"]
    )
    for name, found in estimates.items():
        values = (f"{getattr(found, figure):.5g}" for figure in figures)
        writer.writerow(
            [name, steps.get(name, ""), *values, found.trusted, found.verdict, name == chosen]
        )
    return text.getvalue().encode()


def train(args: Args) -> Result:
    """Train the candidates, choose, and save. Returns what the run folder's result.json holds."""
    args = flags.checked(args)
    device = choose_device(args.device)
    training_set = load_training_set(args.env_id, args.dataset_id)
    build, spent = training_set.require_build("improve"), 0.0
    scorer = make_scorer(training_set, args.eval_env_id, args.eval_episodes)
    if args.resume is not None:
        state = read_checkpoint(args.resume, AGENT)
        flags.check_same_run(args, state["settings"])
        if state["data"] != build.fingerprint:
            raise LeaseError(f"{build.name} has changed since this run began. Start a new run.")
        spent = state["seconds"]
    began, name = time.monotonic() - spent, f"{AGENT}-{training_set.dataset.id}-seed{args.seed}"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = args.workers or (cores or 1 if device.type == "cpu" else 2)

    with claim_folder(args.run_folder, args.resume, name) as folder:
        print(f"{training_set}\nRun: {AGENT}, {args.minutes:g} minutes on {device}, in {folder}")

        def save() -> float:
            seconds, settings = time.monotonic() - began, flags.stored_settings(args)
            write_checkpoint(
                folder,
                {
                    "agent": AGENT,
                    "settings": settings,
                    "data": build.fingerprint,
                    "seconds": seconds,
                },
            )
            return seconds

        save()
        clone = build.guidance_on(str(device)).policy
        result = new_result(AGENT, folder, args, training_set, device)
        if args.resume is None:  # A run that is stopped early still holds a policy.
            clone.save(folder, data=training_set.fingerprint)
            write_result(result)
        evaluate(build.name, {}, device=str(device))  # The judge is trained before any candidate.

        def place(candidate: Candidate) -> Path:
            return folder / "candidates" / candidate.name

        waiting = (c for c in candidates(build.data) if steps_done(place(c)) < c.steps)
        running, budget = (
            dict[Candidate, subprocess.Popen](),
            60 * args.minutes * (1 - JUDGING_SHARE),
        )
        try:
            with progress(
                None, "Improving", "s", initial=round(save()), total=round(budget)
            ) as bar:
                while (seconds := save()) < budget:
                    for candidate, process in [*running.items()]:
                        if process.poll() is not None and running.pop(candidate).returncode:
                            last = (place(candidate) / "output.txt").read_text().splitlines()[-1:]
                            raise LeaseError(
                                f"{candidate.name} failed: {''.join(last)} Its output is in "
                                f"{place(candidate)}. Go on with --resume once that is mended."
                            )
                    for candidate in itertools.islice(waiting, workers - len(running)):
                        running[candidate] = launch(
                            candidate,
                            place(candidate),
                            training_set.dataset.id,
                            args.seed,
                            str(device),
                        )
                    if not running:
                        break
                    bar.set_postfix_str(", ".join(c.name for c in running), refresh=False)
                    bar.update(round(seconds) - bar.n)
                    time.sleep(1)
        finally:  # A candidate that is cut short is judged as its last checkpoint left it.
            for process in running.values():
                process.kill()
                process.wait()

        listed = [*itertools.takewhile(lambda c: place(c).exists(), candidates(build.data))]
        steps = {c.name: done for c in listed if (done := steps_done(place(c)))}
        policies = {CLONE: clone} | {n: load_policy(folder / "candidates" / n) for n in steps}
        estimates = evaluate(build.name, policies, seed=args.seed, device=str(device))
        chosen = choose(estimates)
        policies[chosen].save(folder, data=training_set.fingerprint)
        write_atomically(folder / "candidates.csv", table(estimates, chosen, steps))
        result["candidates"] = {
            n: estimate_record(found, estimates) for n, found in estimates.items()
        }
        result["chosen"], result["estimate"] = chosen, result["candidates"][chosen]
        result["step"] = steps.get(chosen, 0)
        if scorer is not None:
            scores = scorer(policies[chosen], EVALUATION_SEED + 1000 * args.seed)
            result["evaluations"] = [{"step": result["step"], **scores}]
            result["return"], result["score"] = scores["return"], scores.get("score")
        print(estimates)
        print(
            "No candidate is clearly better than the weighted clone, so the clone is kept."
            if chosen == CLONE
            else f"Kept {chosen}, which the judge finds better than the weighted clone."
        )
        print(*closing_lines(write_result(result), True), sep="\n")
        return result


if __name__ == "__main__":
    with plain_errors():
        train(flags.parse(AGENT, PRESETS))
