"""Evaluating policies on a build: by its judge, by a blind check, or by a real trial."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lease_envs.base.arrays import Arrays, arrays_under, from_named_arrays, named_arrays
from lease_envs.base.devices import choose_device
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import locked
from lease_envs.base.options import flag
from lease_envs.builds.build import Build
from lease_envs.builds.making import load_or_build
from lease_envs.builds.store import note_check
from lease_envs.builds.updating import read_new_logs
from lease_envs.data.account import FILTERED
from lease_envs.data.loading import OF_THE_BUILD
from lease_envs.data.options import ReadOptions
from lease_envs.data.sources import DatasetLike
from lease_envs.data.transitions import Act, Transitions
from lease_envs.dynamics.ensemble import Dynamics
from lease_envs.dynamics.termination import Classifier
from lease_envs.evaluation.blind_check import (
    Answer,
    Check,
    check_path,
    read_check,
    write_check,
)
from lease_envs.evaluation.estimates import Estimates
from lease_envs.evaluation.interval import RewardUncertainty
from lease_envs.evaluation.judge import Judge, fit_judge, judge_settings
from lease_envs.evaluation.rollouts import judged_length
from lease_envs.evaluation.sensors import Recorder
from lease_envs.evaluation.trials import Trial, compare_trial
from lease_envs.evaluation.verdict import Verdict
from lease_envs.feedback.imagined import IMAGINED, LOGGED, ImaginedLabels
from lease_envs.feedback.teacher import Teacher, clip_return
from lease_envs.policies.cloning import Imitator, Network
from lease_envs.policies.policy import read_policy
from lease_envs.runs.findings import add_findings
from lease_envs.runs.folder import evidence_of_run
from lease_envs.runs.policy_adapters import adapt_policy

PAIRS = 54
"""The number of pairs to prepare. It exceeds what a check can take, since a person may skip
some."""
USES_OF_AN_EPISODE = 2


def _arrays(judge: Judge) -> Arrays:
    parts = {"dynamics": judge.world.dynamics, "imitator": judge.imitator.network}
    rules = {"termination": judge.world.ends.rule, "failure": judge.world.ends.failure}
    parts |= {name: rule for name, rule in rules.items() if isinstance(rule, Classifier)}
    arrays = {f"{part}/{k}": a for part, model in parts.items() for k, a in named_arrays(model)}
    return arrays | {"styles": judge.imitator.styles, "held_out": judge.held_out}


def judge_of(build: Build, device: torch.device) -> Judge:
    """Load the build's judge. It is trained on first use, and then kept in the build's folder."""
    settings = judge_settings(build.settings, build.channels)
    recipe = asdict(settings.dynamics) | {
        "seed": settings.seed,
        "cloning_steps": settings.refining.cloning_steps,
    }
    stored = build.derived("judge")
    if (arrays := stored.read(recipe)) is None:
        build.require_current()
        arrays = stored.make(
            lambda: _arrays(
                fit_judge(build.states, build.world, settings, device, build.evaluation_ensemble)
            ),
            recipe,
        )

    def part(kind: Any, name: str) -> Any:
        own = arrays_under(name, arrays)
        return from_named_arrays(kind, own) if own else None

    ends = build.world.ends
    ends = replace(
        ends, rule=part(Classifier, "termination") or ends.rule, failure=part(Classifier, "failure")
    )
    world = replace(build.world, ends=ends)
    return Judge(
        world=world.with_dynamics(part(Dynamics, "dynamics"), build.states),
        logs_problem=build.model_doubt,
        imitator=Imitator(build.states, part(Network, "imitator"), arrays["styles"]),
        held_out=arrays["held_out"],
        length=judged_length(build.states, build.max_episode_steps),
        reward_uncertainty=RewardUncertainty.of(
            build.reward, build.states, build.preferences, build.imagined_labels
        ),
        reward_doubt=build.reward_doubt,
    )


def evaluate(
    name: str | Build, policies: Mapping[str, object], *, seed: int = 0, device: str | None = None
) -> Estimates:
    """Estimate each policy's return under a build's learned reward, without a simulator.

    This is model-based off-policy evaluation. The first call on a build trains its judge.

    Args:
        name: A build, or its name.
        policies: By name. Each is a function from raw readings [N, O] to actions [N, A], a run's
            folder, a `Policy`, or a stable-baselines3 or d3rlpy model. A function with `reset()`
            may keep state: row i stays episode i.
        seed: Seeds the rollouts.
        device: The torch device. By default CUDA where present.

    Returns:
        An `Estimate` for each policy, with those of the logs and of their clone.

    Raises:
        LeaseError: If a policy fails, returns another shape or NaN, or has other channels.

    Examples:
        >>> def proportional(readings):
        ...     return readings[:, 1:] + 2 * (readings[:, 1:] - readings[:, :1])
        >>> estimates = evaluate("tank", {"mine": proportional})
        >>> estimates["mine"].value > estimates.logs.value
        True
    """
    build = load_or_build(name)
    adapted = _adapted(policies, build)  # A bad one is refused before the judge trains.
    place = choose_device(device)
    return _with_run_records(judge_of(build, place)(adapted, seed, place), policies, build)


def evaluator(
    name: str | Build, *, seed: int = 0, device: str | None = None
) -> Callable[[Mapping[str, object]], Estimates]:
    """Prepare to evaluate policies one after another, validating the judge only once.

    Args:
        name: A build, or its name.
        seed: Seeds the rollouts.
        device: The torch device. By default CUDA where present.

    Returns:
        A function that takes policies by name, and returns what `evaluate` would.
    """
    build = load_or_build(name)
    place = choose_device(device)
    judge = judge_of(build, place).evaluator(seed, place)
    return lambda policies: _with_run_records(judge(_adapted(policies, build)), policies, build)


def _adapted(policies: Mapping[str, object], build: Build) -> dict[str, Act]:
    if not isinstance(policies, Mapping):
        raise LeaseError('Pass the policies by name, as in evaluate(name, {"mine": policy}).')
    return {title: adapt_policy(title, policy, build) for title, policy in policies.items()}


def _with_run_records(
    estimates: Estimates, policies: Mapping[str, object], build: Build
) -> Estimates:
    """Add to each run's evidence what its folder has on record: its doubts and its blind check."""
    runs = {title: run for title, run in policies.items() if isinstance(run, str | PathLike)}
    for title, run in runs.items():
        recorded = evidence_of_run(run, read_policy(run).doubts)
        names = "check", "check_summary", "run_problems", "real_sign"
        evidence = replace(estimates[title].evidence, **{n: getattr(recorded, n) for n in names})
        estimates[title] = replace(estimates[title], evidence=evidence)
    estimates.notes = [
        f"{title}: {doubt}"
        for title in runs
        for doubt in estimates[title].evidence.run_problems
        if doubt not in (build.reward_doubt, estimates[title].check)
    ]
    return estimates


def trial(
    name: str | Build,
    dataset: DatasetLike,
    read: ReadOptions | None = None,
    *,
    run: str | PathLike[str] | None = None,
    **reading: object,
) -> Trial:
    """Compare a controller's real episodes with the logs, under the build's learned reward.

    Args:
        name: A build, or its name.
        dataset: The new episodes, in any form that `load_dataset` takes.
        read: How to read them, where that differs from the build's logs.
        run: The run whose policy made them. The verdict is recorded with it, for `deploy`.
        **reading: Fields of `ReadOptions`, to the same end as `read`.

    Returns:
        The gain over the logs, with its interval and its verdict.

    Raises:
        LeaseError: If the episodes cannot be read, or have other channels or units.

    Examples:
        >>> print(trial("tank", "tank.csv").verdict)
        cannot tell
    """
    build = load_or_build(name)
    read = (read or ReadOptions()).updated(**reading)
    if unfit := read.given().keys() & {*OF_THE_BUILD}:
        raise LeaseError(
            f"A trial uses the build's own roles and limits. Leave out {flag(min(unfit))}."
        )
    for part in dataset if isinstance(dataset, list | tuple) else [dataset]:
        if isinstance(part, Transitions) and part.account and part.account.dropped[FILTERED]:
            raise LeaseError(
                "These logs were loaded with `where`, so the steps at which operators took over "
                "are gone. Pass the file or the data frame itself, with `where`."
            )
    tried = read_new_logs(build, dataset, read, keep_takeovers=True)
    found = compare_trial(build.states, tried.with_past(), build.world, build.reward_doubt)
    if run is not None and found.verdict is not Verdict.CANNOT_TELL:
        add_findings(run, {"trial": found.verdict})
    return found


def record_estimates(estimates: Estimates) -> None:
    """Record estimates with the runs that they are named by, for `deploy`. A run's folder that is
    read-only is left as it is."""
    for run, found in estimates.items():
        with suppress(OSError):
            add_findings(run, {"estimate": found.stored_evidence})


def new_check(build: Build, policy: object, seed: int, device: str | None) -> Check:
    data = build.states
    place = choose_device(device)
    name = str(policy) if isinstance(policy, str | PathLike) else "to check"
    adapted = adapt_policy(name, policy, build)
    judge = judge_of(build, place)
    episodes = np.resize(np.random.default_rng(seed).permutation(len(data.episode_ends)), PAIRS)
    recorder = Recorder(data, episodes, adapted)
    imagined = judge.episodes(name, recorder, episodes, seed, place)
    recorded = recorder.steps(imagined.actions)
    pairs = []
    for row, episode in enumerate(episodes[: USES_OF_AN_EPISODE * len(data.episode_ends)]):
        rows = np.arange(data.episode_starts[episode], data.episode_ends[episode])[: judge.length]
        # Nobody knows how a logged episode that was cut off would have gone on.
        shown = None if data.terminations[rows[-1]] else len(rows)
        pairs.append((build.data.inputs(rows), recorded[row, imagined.steps[row]][:shown]))
    return Check(ImaginedLabels.unanswered(pairs), build.data.input_names)


def open_check(build: Build, run: Path, seed: int, device: str | None = None) -> Path:
    """Return the path of a person's check of this run. One that was begun is continued, never
    redrawn."""
    path = check_path(run, scripted=False)
    with locked(path):
        if path.exists():
            read_check(path).in_order_of(build.data.input_names)
        else:
            write_check(path, new_check(build, run, seed, device))
    note_check(build, run)
    return path


def check(
    name: str | Build,
    policy: object,
    *,
    teacher: Teacher | None = None,
    mistake_rate: float = 0.0,
    seed: int = 0,
    device: str | None = None,
) -> Check:
    """Run the blind check of `lease label --check`, with a script in the person's place.

    Args:
        name: A build, or its name.
        policy: Anything that `evaluate` takes. A run's folder also stores the result.
        teacher: Maps an episode's observations [L, O] and actions [L, A] to rewards [L], or to one
            score.
        mistake_rate: The probability that an answer is reversed.
        seed: Seeds the rollouts and the mistakes.
        device: The torch device. By default CUDA where present.

    Returns:
        The finished check, with its verdict and its answers.

    Raises:
        LeaseError: If there is no teacher, or the teacher or the policy fails.

    Examples:
        >>> def teacher(observations, actions):
        ...     return -abs(observations[:, 0] - observations[:, 1])
        >>> print(check("tank", lambda readings: 0 * readings[:, :1], teacher=teacher).verdict)
        worse than the logs
    """
    if teacher is None:
        raise LeaseError(
            "The logs' own rewards cannot score an imagined episode. Pass a teacher function, or "
            "answer yourself with `lease label NAME --check RUN`."
        )
    if not 0 <= mistake_rate <= 1 or seed < 0:
        raise LeaseError("Pass a mistake_rate from 0 to 1, and a seed of 0 or more.")
    build = load_or_build(name)
    by = f"a script with {mistake_rate:.0%} mistakes"
    found = replace(new_check(build, policy, seed, device), by=by)
    rng = np.random.default_rng([seed, 1])
    while not found.tally.finished:
        number = len(found.given)
        logged, imagined = (
            clip_return(teacher, found.pairs.episode(number, side), build.channels)
            for side in (LOGGED, IMAGINED)
        )
        lead = (imagined - logged) * (-1 if rng.random() < mistake_rate else 1)
        said: Answer = "policy" if lead > 0 else "logs" if lead < 0 else "tie"
        found = found.answered(number, said)
    if isinstance(policy, str | PathLike):
        path = check_path(policy, scripted=True)
        # An undecided check must not make an earlier failure be forgotten.
        if found.tally.has_decided or not (path.exists() and read_check(path).tally.has_decided):
            write_check(path, found)
        note_check(build, Path(policy))
    return found
