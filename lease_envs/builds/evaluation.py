"""`evaluate`: a build's judge, and the kinds of policy that it takes."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import torch

from lease_envs.base.arrays import from_named_arrays, named_arrays
from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import Build
from lease_envs.builds.derived import Arrays, derived
from lease_envs.builds.pipeline import load_or_build
from lease_envs.data.transitions import Act
from lease_envs.learning.cloning import Imitator, Network, fit_imitator
from lease_envs.learning.devices import choose_device
from lease_envs.learning.dynamics import Dynamics, Termination, split_rows
from lease_envs.learning.dynamics_training import fit_dynamics, fit_termination
from lease_envs.learning.episodes import calibrate, horizon_of
from lease_envs.learning.evaluation import UNKNOWN, Estimates, Judge
from lease_envs.learning.policy import load_policy
from lease_envs.learning.settings import Settings
from lease_envs.tasks.table import never_ends

MEMBERS, MAX_HELD_OUT = 3, 48


def _train_judge(build: Build, device: torch.device) -> Arrays:
    """From other random weights and another split of the episodes than the build's own model."""
    data, own, usual = build.data, build.settings.dynamics, Settings().dynamics
    settings = replace(
        usual, dynamics_members=MEMBERS, dynamics_elites=MEMBERS,
        dynamics_depth=own.dynamics_depth, dynamics_width=own.dynamics_width,
        dynamics_batch_size=own.dynamics_batch_size,
        dynamics_steps=min(own.dynamics_steps, 3 * usual.dynamics_steps),
        dynamics_learning_rate=max(own.dynamics_learning_rate, usual.dynamics_learning_rate),
    )  # fmt: skip
    seed = 2**32 + build.settings.seed  # No build can have this seed.
    rng = Settings(seed).stream("judge")
    world = replace(build.world, dynamics=fit_dynamics(data, settings, seed, device)[0])
    if build.termination is not None:
        rule, _ = fit_termination(data, world.dynamics, rng, own.termination_steps)
        world = replace(world, terminated=rule or never_ends)
    train, held_out = (
        np.unique(np.searchsorted(data.episode_ends, rows, side="right"))
        for rows in split_rows(data, Settings(seed).stream("dynamics"))
    )
    imitator = fit_imitator(data, 2 * build.settings.refining.cloning_steps, rng, device)
    horizon = horizon_of(data, build.max_episode_steps)
    scale = calibrate(
        replace(world, fixed_elites=True), imitator, train, horizon, "returns", rng, device
    )
    parts = {
        "dynamics": replace(world.dynamics, noise_scale=np.array([scale], np.float32)),
        "imitator": imitator.network,
    }
    parts |= {"termination": world.terminated} if build.termination is not None else {}
    arrays = {f"{part}/{k}": a for part, model in parts.items() for k, a in named_arrays(model)}
    held_out = rng.permutation(np.setdiff1d(held_out, train))[:MAX_HELD_OUT]
    return arrays | {"styles": imitator.styles, "held_out": held_out}


def judge_of(build: Build, device: torch.device) -> Judge:
    arrays = derived(build.folder, build.fingerprint, "judge", lambda: _train_judge(build, device))

    def part(kind: Any, name: str) -> Any:
        own = {k.partition("/")[2]: a for k, a in arrays.items() if k.startswith(f"{name}/")}
        return from_named_arrays(kind, own)

    world = replace(build.world, dynamics=part(Dynamics, "dynamics"))
    if build.termination is not None:
        world = replace(world, terminated=part(Termination, "termination"))
    imitator = Imitator(build.data, part(Network, "imitator"), arrays["styles"])
    return Judge(
        world, imitator, arrays["held_out"], horizon_of(build.data, build.max_episode_steps)
    )


def _as_function(name: str, policy: Any) -> Act:
    if isinstance(policy, str | PathLike):
        return load_policy(policy)
    if not hasattr(policy, "predict"):
        if not callable(policy):
            raise LeaseError(
                f"The policy {name!r} is a {type(policy).__name__}. Pass a function from "
                "observations to actions, a run's folder, or a stable-baselines3 or d3rlpy model."
            )
        return policy
    if "deterministic" not in inspect.signature(policy.predict).parameters:
        return policy.predict  # d3rlpy
    env = policy.get_env() if hasattr(policy, "get_env") else None
    scaler = policy.get_vec_normalize_env() if env else None
    guide = env.get_attr("guide", 0)[0] if env and env.has_attr("guide") else None

    def act(observations: np.ndarray) -> np.ndarray:
        seen = scaler.normalize_obs(observations) if scaler else observations
        outputs = policy.predict(seen, deterministic=True)[0]
        return guide(observations, outputs) if guide else outputs

    return act


def evaluate(
    name: str, policies: Mapping[str, object], *, seed: int = 0, device: str | None = None
) -> Estimates:
    """Estimate each policy's return under the learned reward of the build `name`.

    A policy is a function from raw observations [N, O] to actions [N, A], a run's folder, or a
    stable-baselines3 or d3rlpy model. The first call on a build trains its judge.
    """
    if not isinstance(policies, Mapping):
        raise LeaseError('Pass the policies by name, as in evaluate(name, {"mine": policy}).')
    functions = {title: _as_function(title, policy) for title, policy in policies.items()}
    build, place = load_or_build(name), choose_device(device)
    estimates = judge_of(build, place)(functions, seed, place)
    score = build.manifest["results"]["cross_validation"].get("pretrained")
    if score and not score["better_than_chance"]:
        reason = "The labels predict each other no better than chance, so the reward means little."
        estimates.check = f"{reason} {estimates.check}"
        doubt: dict[str, Any] = {"trusted": False, "verdict": UNKNOWN, "reason": estimates.check}
        estimates.clone = replace(estimates.clone, **doubt)
        estimates.update({title: replace(found, **doubt) for title, found in estimates.items()})
    return estimates
