"""Judging on a build: policies by its judge, which is trained once and kept, and real trials."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from os import PathLike
from typing import Any

import torch

from lease_envs.base.arrays import from_named_arrays, named_arrays
from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import Build
from lease_envs.builds.checks import tally_of_run
from lease_envs.builds.contestants import as_contestant
from lease_envs.builds.derived import Arrays
from lease_envs.builds.doubts import doubts_of_run
from lease_envs.builds.new_logs import read_new_logs
from lease_envs.builds.pipeline import load_or_build
from lease_envs.data.loading import DatasetLike
from lease_envs.data.options import ReadOptions
from lease_envs.data.transitions import Act
from lease_envs.learning.devices import choose_device
from lease_envs.learning.judging.episodes import judged_length
from lease_envs.learning.judging.estimates import Estimates
from lease_envs.learning.judging.judge import Judge
from lease_envs.learning.judging.rivals import Rivals
from lease_envs.learning.judging.training import fit_judge, judge_settings
from lease_envs.learning.judging.trials import Trial, compare_trial
from lease_envs.learning.policies.cloning import Imitator, Network
from lease_envs.learning.world.dynamics import Dynamics
from lease_envs.learning.world.ends import Classifier


def _arrays(judge: Judge) -> Arrays:
    parts = {"dynamics": judge.world.dynamics, "imitator": judge.imitator.network}
    rules = {"termination": judge.world.ends.rule, "failure": judge.world.ends.failure}
    parts |= {name: rule for name, rule in rules.items() if isinstance(rule, Classifier)}
    arrays = {f"{part}/{k}": a for part, model in parts.items() for k, a in named_arrays(model)}
    return arrays | {"styles": judge.imitator.styles, "held_out": judge.held_out}


def judge_of(build: Build, device: torch.device) -> Judge:
    settings = judge_settings(build.settings)
    recipe = asdict(settings.dynamics) | {
        "seed": settings.seed,
        "cloning_steps": settings.refining.cloning_steps,
    }
    stored = build.derived("judge")
    if (arrays := stored.read(recipe)) is None:
        build.require_current()
        arrays = stored.make(
            lambda: _arrays(fit_judge(build.states, build.world, settings, device, build.spare)),
            recipe,
        )

    def part(kind: Any, name: str) -> Any:
        own = {k.partition("/")[2]: a for k, a in arrays.items() if k.startswith(f"{name}/")}
        return from_named_arrays(kind, own) if own else None

    ends = build.world.ends
    ends = replace(
        ends, rule=part(Classifier, "termination") or ends.rule, failure=part(Classifier, "failure")
    )
    return Judge(
        world=replace(build.world, dynamics=part(Dynamics, "dynamics"), ends=ends),
        imitator=Imitator(build.states, part(Network, "imitator"), arrays["styles"]),
        held_out=arrays["held_out"],
        length=judged_length(build.states, build.max_episode_steps),
        rivals=Rivals.of(build.reward, build.states, build.preferences, build.imagined_labels),
        reward_doubt=build.reward_doubt,
    )


def evaluate(
    name: str | Build, policies: Mapping[str, object], *, seed: int = 0, device: str | None = None
) -> Estimates:
    """Estimate each policy's return under the learned reward of the build `name`.

    A policy is a function from raw readings [N, O] to actions [N, A], a run's folder, or a
    stable-baselines3 or d3rlpy model. One with `reset()` may keep state: row i stays episode i.
    The first call on a build finishes its judge.
    """
    build = load_or_build(name)
    contestants = _contestants(policies, build)  # A bad one is refused before the judge trains.
    place = choose_device(device)
    return _with_checks(judge_of(build, place)(contestants, seed, place), policies, build)


def evaluator(
    name: str | Build, *, seed: int = 0, device: str | None = None
) -> Callable[[Mapping[str, object]], Estimates]:
    """`evaluate` for policies that come one after another. What they share is computed once."""
    build = load_or_build(name)
    place = choose_device(device)
    judge = judge_of(build, place).sitting(seed, place)
    return lambda policies: _with_checks(judge(_contestants(policies, build)), policies, build)


def _contestants(policies: Mapping[str, object], build: Build) -> dict[str, Act]:
    if not isinstance(policies, Mapping):
        raise LeaseError('Pass the policies by name, as in evaluate(name, {"mine": policy}).')
    return {title: as_contestant(title, policy, build) for title, policy in policies.items()}


def _with_checks(estimates: Estimates, policies: Mapping[str, object], build: Build) -> Estimates:
    """With what the runs among `policies` have on record."""
    runs = {title: run for title, run in policies.items() if isinstance(run, str | PathLike)}
    for title, run in runs.items():
        if tally := tally_of_run(run):
            estimates[title] = tally.applied_to(estimates[title])
    estimates.notes = [
        f"{title}: {doubt}"
        for title, run in runs.items()
        for doubt in doubts_of_run(run)
        if doubt not in (build.reward_doubt, estimates[title].check)
    ]
    return estimates


def trial(
    name: str | Build, dataset: DatasetLike, read: ReadOptions | None = None, **reading: object
) -> Trial:
    """Compare a controller's real episodes with the logs, under the build's learned reward.

    `dataset` is read as the build's logs were, unless `read` or its fields say otherwise.
    """
    build = load_or_build(name)
    tried = read_new_logs(build, dataset, (read or ReadOptions()).updated(**reading))
    return compare_trial(build.states, tried.with_past(), build.world, build.reward_doubt)
