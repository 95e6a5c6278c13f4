"""One command for the best policy: train cautious and bold candidates, and judge them.

    python -m lease_agents.improve --env-id LEASE-hopper-medium

The choice rests on `lease_envs.evaluate` alone. A simulator, if there is one, only scores the
policy after it has been chosen.
"""

import csv
import io
import itertools
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from annotated_types import Interval
from joblib import cpu_count

from lease_agents import flags
from lease_agents.candidates import BC, Candidate, candidates, launch, steps_done
from lease_agents.checkpoints import (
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
    write_outcome,
    write_result,
)
from lease_envs import (
    Build,
    Count,
    Estimate,
    Estimates,
    LeaseError,
    Positive,
    choose_device,
    evaluate,
    load_policy,
    load_training_set,
    make_scorer,
    plain_errors,
    progress,
    write_atomically,
)

AGENT = "improve"
CLONE = "weighted clone"
BETTER = "better than the logs"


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
    """Seeds the candidates."""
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


MAX_CANDIDATES = 1000
JUDGING_SHARE = 0.08
"""The share of the time that is kept for judging."""
MAX_EFFORT = 1.5
"""How many times as far as in the logs, or under the clone, a kept policy's actuators travel."""


def overworked(estimates: Estimates, build: Build) -> list[str]:
    """The candidates that work the actuators much harder, unless the labels have a say in that."""
    if build.reward_sees_travel:
        return []
    usual = estimates.logs, estimates[baseline(estimates)]
    return [name for name, found in estimates.items() if min(map(found.effort, usual)) > MAX_EFFORT]


def baseline(estimates: Mapping[str, Estimate]) -> str:
    """The clone that suits the logs. `bc` is trained only on demonstrations."""
    return BC.name if BC.name in estimates else CLONE


def replaces_baseline(name: str, estimates: Mapping[str, Estimate]) -> bool:
    """A clone owes nothing to the model, so a gain that errors could give is none. A model of
    contacts can make a good clone of people look poor, so there the logs must be beaten too."""
    found = estimates[name]
    clone = baseline(estimates)
    return found.surely_beats(estimates[clone]) and (clone == CLONE or found.verdict == BETTER)


def choose(estimates: Mapping[str, Estimate]) -> str:
    """The clone, or the last candidate in turn that may replace it, and beats the one kept so far.

    The list begins with the most reliable. Among estimates that the judge cannot tell apart, the
    highest is often just the most overrated.
    """
    kept = baseline(estimates)
    for name, found in estimates.items():
        if replaces_baseline(name, estimates) and found.beats(estimates[kept]):
            kept = name
    return kept


def why(name: str, estimates: Estimates, chosen: str, left_out: list[str]) -> str:
    """Why a candidate was kept, or was not."""
    clone = baseline(estimates)
    if name == chosen:
        above = "the judge finds it better than the clone, and no other clearly better still"
        return f"Kept: {'no other is clearly better' if name == clone else above}."
    if name in left_out:
        return "It works the actuators much harder than the logs do."
    if name != clone and not estimates[name].trusted:
        return "Its estimate cannot be trusted."
    if name != clone and not replaces_baseline(name, estimates):
        rivals = "the clone" if clone == CLONE else f"both {clone} and the logs"
        return f"It is not clearly better than {rivals}."
    if estimates[chosen].beats(estimates[name]):
        return f"The judge finds {chosen} better."
    return f"The judge cannot tell it from {chosen}, which is the more reliable."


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


def train_candidates(
    build: Build, folder: Path, args: Args, device: torch.device, save: Callable[[], float]
) -> dict[str, int]:
    """Until `save` says that the time is spent. Returns the steps that each candidate has made."""

    def place(candidate: Candidate) -> Path:
        return folder / "candidates" / candidate.name

    source = ["--env-id", args.env_id] if args.env_id else ["--dataset-id", str(args.dataset_id)]
    workers = args.workers or (cpu_count() if device.type == "cpu" else 2)
    budget = 60 * args.minutes * (1 - JUDGING_SHARE)
    waiting = (c for c in candidates(build) if steps_done(place(c)) < c.steps)
    running: dict[Candidate, subprocess.Popen] = {}
    try:
        with progress(None, "Improving", "s", initial=round(save()), total=round(budget)) as bar:
            while (seconds := save()) < budget:
                build.require_current()
                for candidate, process in [*running.items()]:
                    if process.poll() is not None and _reaped(running.pop(candidate)):
                        last = (place(candidate) / "output.txt").read_text().splitlines()[-1:]
                        raise LeaseError(
                            f"{candidate.name} failed: {''.join(last)} Its output is in "
                            f"{place(candidate)}. Go on with --resume once that is mended."
                        )
                for candidate in itertools.islice(waiting, workers - len(running)):
                    running[candidate] = launch(
                        candidate,
                        place(candidate),
                        source=source,
                        seed=args.seed,
                        device=str(device),
                    )
                if not running:
                    break
                bar.set_postfix_str(", ".join(c.name for c in running), refresh=False)
                bar.update(round(seconds) - bar.n)
                time.sleep(1)
    finally:  # A candidate that is cut short is judged as its last checkpoint left it.
        for process in running.values():
            process.kill()
            _reaped(process)
    tried = (c for c in itertools.islice(candidates(build), MAX_CANDIDATES) if place(c).exists())
    return {c.name: done for c in tried if (done := steps_done(place(c)))}


def _reaped(process: subprocess.Popen) -> int:
    """Its exit code."""
    process.communicate()
    return process.returncode


def conclusion(estimates: Estimates, chosen: str, left_out: list[str]) -> Iterator[str]:
    if left_out:
        yield f"Left out, for overworking the actuators: {', '.join(left_out)}."
    if len(estimates) == 1:
        yield "No candidate was trained in this time, so the clone is kept. Pass more --minutes."
    elif chosen == CLONE:
        yield "No candidate is clearly better than the weighted clone, so the clone is kept."
    elif chosen == BC.name:
        yield f"Kept {chosen}, the clone for people's demonstrations. No other is clearly better."
    else:
        yield f"Kept {chosen}, which the judge finds better than the clone."


def train(args: Args) -> Result:
    """Train the candidates, choose, and save. Returns what the run folder's result.json holds."""
    args = flags.checked(args)
    device = choose_device(args.device)
    training_set = load_training_set(args.env_id, args.dataset_id)
    build = training_set.require_build("improve")
    scorer = make_scorer(training_set, args.eval_env_id, args.eval_episodes)
    began = time.monotonic()
    if args.resume is not None:
        state = read_checkpoint(args.resume, AGENT)
        flags.check_same_run(args, state["settings"])
        if state["data"] != build.fingerprint:
            raise LeaseError(f"{build.name} has changed since this run began. Start a new run.")
        began -= state["seconds"]

    name = f"{AGENT}-{training_set.dataset.id}-seed{args.seed}"
    with claim_folder(args.run_folder, args.resume, name) as folder:
        print(f"{training_set}\nRun: {AGENT}, {args.minutes:g} minutes on {device}, in {folder}")

        def save() -> float:
            seconds = time.monotonic() - began
            state = {
                "agent": AGENT,
                "settings": flags.stored_settings(args),
                "data": build.fingerprint,
            }
            write_checkpoint(folder, state | {"seconds": seconds})
            return seconds

        save()
        clone = build.guidance_on(str(device)).policy
        result = new_result(AGENT, folder, args, training_set, device)
        if args.resume is None:  # A run that is stopped early still holds a policy.
            write_outcome(result, clone, training_set)
        evaluate(build, {}, device=str(device))  # The judge is trained before any candidate.
        steps = train_candidates(build, folder, args, device, save)

        policies = {CLONE: clone} | {n: load_policy(folder / "candidates" / n) for n in steps}
        estimates = evaluate(build, policies, device=str(device))
        build.require_current()
        left_out = overworked(estimates, build)
        chosen = choose({name: found for name, found in estimates.items() if name not in left_out})
        write_atomically(folder / "candidates.csv", table(estimates, chosen, steps))
        result["candidates"] = {
            n: estimate_record(found, estimates) for n, found in estimates.items()
        }
        for title, record in result["candidates"].items():
            record["why"] = why(title, estimates, chosen, left_out)
        result["chosen"] = chosen
        result["estimate"] = result["candidates"][chosen]
        result["step"] = steps.get(chosen, 0)
        write_outcome(result, policies[chosen], training_set)
        if scorer is not None:
            scores = scorer(policies[chosen], EVALUATION_SEED + 1000 * args.seed)
            result["evaluations"] = [{"step": result["step"], **scores}]
            result["return"] = scores["return"]
            result["score"] = scores.get("score")
        print(estimates, *conclusion(estimates, chosen, left_out), sep="\n")
        print(*closing_lines(write_result(result), True), sep="\n")
        return result


if __name__ == "__main__":
    with plain_errors():
        train(flags.parse(AGENT, PRESETS))
