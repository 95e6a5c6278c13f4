"""One command for the best policy: train several candidates, and choose by off-policy evaluation.

    python -m lease_agents.improve --env-id LEASE-hopper-medium

The choice rests on `lease_envs.evaluate` alone. A simulator, if there is one, only scores the
policy after it has been chosen.
"""

import csv
import io
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated

from annotated_types import Interval
from joblib import cpu_count

from lease_agents import flags
from lease_agents.improve.candidates import BC, PID
from lease_agents.improve.search import CandidateSearch
from lease_agents.improve.selection import CLONE, why
from lease_agents.improve.workers import Workers
from lease_agents.results import (
    EVALUATION_SEED,
    Result,
    closing_lines,
    estimate_record,
    new_result,
)
from lease_envs import (
    Count,
    Estimate,
    Estimates,
    LeaseError,
    Positive,
    RunFolder,
    Verdict,
    choose_device,
    describe_gains,
    doubts_of_result,
    evaluate,
    load_policy,
    load_training_set,
    make_scorer,
    progress,
    write_atomically,
)

AGENT = "improve"


JUDGING_SHARE = 0.05
"""The share of the time that is reserved for evaluating the candidates that are cut short."""


@dataclass(frozen=True)
class Args:
    """Spend a time budget on candidate policies, and keep the one that the judge supports."""

    env_id: str | None = None
    """The LEASE env to improve on. A task is built on first use."""
    dataset_id: str | None = None
    """A build's Minari dataset. Pass it in place of --env-id."""
    minutes: Positive = 10.0
    """The time budget for training and evaluation. The run stops sooner when no candidate is
    still gaining, or no longer training would fit. Pass more with --resume to go on."""
    seed: Annotated[int, Interval(ge=0, lt=2**31)] = 0
    """Seeds the candidates."""
    max_travel: Positive | None = None
    """A cap on actuator travel, as a multiple of the logs'. By default a plant with set points gets
    what a well-tuned PID needs, and any other about what the logs have."""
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
"""The settings of each preset, by name."""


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
    search: CandidateSearch, count: int, args: Args, save: Callable[[], float]
) -> bool:
    """Train in `count` workers until the time is spent. Return whether the search ended before
    that.

    `save` writes a checkpoint and returns the seconds spent so far.
    """
    budget = 60 * args.minutes * (1 - JUDGING_SHARE)
    line = f"Improving: {{n}} of at most {budget:.0f} seconds{{postfix}}"
    with (
        Workers(count, args.env_id, args.dataset_id) as workers,
        progress(None, "Improving", initial=round(save()), bar_format=line) as bar,
    ):
        while (seconds := save()) < budget:
            search.build.require_current()
            search.judge(running := workers.running)
            for job in islice(search.jobs(running, budget - save()), count - len(running)):
                workers.start(job)
            if not workers.running:
                return True
            bar.set_postfix_str(", ".join(Path(f).name for f in workers.running), refresh=False)
            bar.update(round(seconds) - bar.n)
            workers.wait(1)
    return False


def conclusion(search: CandidateSearch, estimates: Estimates, ended: bool) -> Iterator[str]:
    chosen = search.kept
    if ended and len(estimates) == 1:
        yield "No candidate was trained, since the model is not to be trusted."
        return
    if ended:
        yield "Stopped early: no candidate is still gaining, or longer training would not fit."
    if dropped := [name for name in estimates if name in search.dropped]:
        yield f"Dropped after a third of their training: {', '.join(dropped)}."
    for name, reason in search.left_out.items():
        if name != chosen:
            yield f"Left out {name}. {reason}"
    if len(estimates) == 1:
        yield "No candidate was trained in this time, so the clone is kept. Pass more --minutes."
    elif chosen == CLONE:
        yield "No candidate is clearly better than the weighted clone, so the clone is kept."
    elif chosen == BC.name:
        yield f"Kept {chosen}, the clone for people's demonstrations. No other is clearly better."
    elif chosen == PID.name:
        yield f"Kept {chosen}. No network is clearly better."
    else:
        yield f"Kept {chosen}, which the judge finds the best."


def advice(found: Estimate, result: Result) -> str:
    """Say to keep the present controller, and what would change that. Empty if it is beaten."""
    if found.verdict is Verdict.BETTER or not doubts_of_result(result):
        return ""
    remedy = found.reason or found.obstacle or "More --minutes, labels or logs could change that."
    return f"Keep the present controller: nothing is shown to beat it. {remedy}"


def clone_line(scores: dict[str, float]) -> str:
    score = f", a score of {scores['score']:.1f}" if "score" in scores else ""
    return f"In the simulator the clone has a mean return of {scores['return']:.1f}{score}."


def train(args: Args) -> Result:
    """Train the candidates, choose one, and save it.

    Args:
        args: The settings.

    Returns:
        What the run folder's result.json holds, with the `chosen` candidate and all `candidates`.

    Raises:
        LeaseError: If a setting is invalid, the folder is in use, or a candidate's training fails.
    """
    args = flags.checked(args)
    device = choose_device(args.device)
    training_set = load_training_set(args.env_id, args.dataset_id)
    build = training_set.require_build("improve")
    scorer = make_scorer(training_set, args.eval_env_id, args.eval_episodes)
    began = time.monotonic()
    if args.resume is not None:
        state = RunFolder(args.resume).read_checkpoint(AGENT)
        flags.check_same_run(args, state["settings"])
        if state["data"] != build.fingerprint:
            raise LeaseError(f"{build.name} has changed since this run began. Start a new run.")
        began -= state["seconds"]

    name = f"{AGENT}-{training_set.dataset.id}-seed{args.seed}"
    with RunFolder.claim(args.run_folder, args.resume, name) as run:
        folder = run.path
        print(f"{training_set}\nRun: {AGENT}, {args.minutes:g} minutes on {device}, in {folder}")

        def save() -> float:
            seconds = time.monotonic() - began
            state = {
                "agent": AGENT,
                "settings": flags.stored_settings(args),
                "data": build.fingerprint,
            }
            run.write_checkpoint(state | {"seconds": seconds})
            return seconds

        save()
        clone = build.guidance_on(str(device)).policy
        result = new_result(AGENT, folder, args, training_set, device)
        if args.resume is None:  # A run that is stopped early still holds a policy.
            run.write_policy(clone, result, training_set.fingerprint)
        count = args.workers or (cpu_count() if device.type == "cpu" else 2)
        search = CandidateSearch(
            build,
            folder,
            seed=args.seed,
            device=str(device),
            max_travel=args.max_travel,
            words=["--env-id", args.env_id]
            if args.env_id
            else ["--dataset-id", str(args.dataset_id)],
        )
        ended = train_candidates(search, count, args, save)
        search.judge([])
        build.require_current()

        steps = search.steps
        chosen = search.kept
        policies = {name: load_policy(search.folder / name) for name in steps} | {CLONE: clone}
        policy = policies[chosen]
        # The winner was chosen for its estimate, so its verdict comes from fresh rollouts.
        estimates = evaluate(build, {n: policies[n] for n in search.estimates}, device=str(device))
        write_atomically(folder / "candidates.csv", table(estimates, chosen, steps))
        result["candidates"] = {
            n: estimate_record(found, estimates) for n, found in estimates.items()
        }
        for title, record in result["candidates"].items():
            record["why"] = why(title, search.estimates, chosen, search.left_out)
        result["chosen"] = chosen
        result["estimate"] = result["candidates"][chosen]
        result["step"] = steps.get(chosen, 0)
        if gains := (RunFolder(search.folder / PID.name).read_result() or {}).get("gains"):
            result["gains"] = gains
        run.write_policy(policy, result, training_set.fingerprint)
        print(estimates, *describe_gains(gains) if gains else (), sep="\n")
        print(*conclusion(search, estimates, ended), sep="\n")
        if scorer is not None:
            scored = {0: clone, result["step"]: policy}
            seed = EVALUATION_SEED + 1000 * args.seed
            scores = [{"step": step, **scorer(each, seed)} for step, each in scored.items()]
            result["evaluations"] = scores
            result["return"] = scores[-1]["return"]
            result["logged_return"] = training_set.logged_return
            result["score"] = scores[-1].get("score")
            if chosen != CLONE:
                print(clone_line(scores[0]))
        run.write_policy(policy, result, training_set.fingerprint)
        if keep := advice(estimates[chosen], result):
            print(keep)
        print(*closing_lines(result, True), sep="\n")
        return result
