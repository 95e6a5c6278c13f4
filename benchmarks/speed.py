"""Time our updates and envs against their peers, interleaved in one run. Use an idle machine.

python -m benchmarks.speed                  # on the CPU, against d3rlpy 2.8.0 and MuJoCo
python -m benchmarks.speed --device cuda    # against our own eager path
"""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args
from unittest.mock import patch

import gymnasium
import numpy as np
import stable_baselines3
import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

import lease_envs
from benchmarks.records import RESULTS, Results
from lease_agents import acceleration, cql, iql, ppo
from lease_agents.data import TrainingData
from lease_envs import choose_device, load_training_set

Work = Callable[[], Any]
Part = Literal["iql", "cql", "envs", "ppo", "shortcuts"]


def race(
    runners: dict[str, Work], seconds: float, rounds: int = 9, warm_up_calls: int = 5
) -> dict[str, dict[str, float]]:
    """Each runner's warm-up time, and its median calls a second over rounds taken in turn."""

    def timed(work: Work, least_calls: int, least_seconds: float) -> tuple[int, float]:
        calls = 0
        start = time.perf_counter()
        while calls < least_calls or time.perf_counter() - start < least_seconds:
            work()
            calls += 1
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return calls, time.perf_counter() - start

    warm_up = {name: timed(work, warm_up_calls, 0)[1] for name, work in runners.items()}
    rates: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, work in runners.items():
            calls, spent = timed(work, 1, seconds / rounds)
            rates[name].append(calls / spent)
    return {
        name: {"per_second": statistics.median(rates[name]), "warm_up_seconds": warm_up[name]}
        for name in runners
    }


def our_update(agent: ModuleType, args: Any, data: TrainingData) -> Work:
    networks = agent.Agent(data.observation_size, data.action_size, args)
    generator = torch.Generator(data.device)
    steps = count(1)
    (sampler := agent.Sampler(data, args)).set_rewards(data.training_set.rewards())
    update, _ = agent.make_update(networks.to(data.device), sampler, args, generator)
    return lambda: update(next(steps))


def d3rlpy_update(agent: ModuleType, args: Any, dataset: str) -> Work:
    """Make one d3rlpy update with our network and batch sizes, including its batch sampling."""
    import d3rlpy

    from lease_envs.integrations.d3rlpy import to_d3rlpy

    encoder = d3rlpy.models.VectorEncoderFactory([args.hidden_units] * args.hidden_layers)
    shared: dict[str, Any] = {"actor_encoder_factory": encoder, "critic_encoder_factory": encoder}
    config: Any = (
        d3rlpy.algos.IQLConfig(value_encoder_factory=encoder, **shared)
        if agent is iql
        # A rate of 0 turns its Lagrange step off, which we do not have.
        else d3rlpy.algos.CQLConfig(
            n_action_samples=args.sampled_actions, alpha_learning_rate=0, **shared
        )
    )
    learner = config.create()
    buffer = to_d3rlpy(dataset)
    learner.build_with_dataset(buffer)
    return lambda: learner.update(buffer.sample_transition_batch(args.batch_size))


def time_agent(
    agent: ModuleType, name: str, device: torch.device, seconds: float
) -> dict[str, Any]:
    source = load_training_set(f"LEASE-{name}", None)
    data = TrainingData(source, device)
    paper = agent.PRESETS["paper"]
    paper = replace(paper, expectile=0.7) if agent is iql else paper
    settings = {
        "eager_float32": replace(paper, compile="off", precision="float32", capture=False),
        "tuned_float32": replace(paper, compile="on", precision="float32"),
        "tuned": replace(paper, compile="on"),
        **({"fast_preset": agent.PRESETS["fast"]} if agent is cql else {}),
    }
    runners = {key: our_update(agent, args, data) for key, args in settings.items()}
    with FlopCounterMode(display=False) as counter:
        runners["eager_float32"]()
    if device.type == "cpu":
        runners["d3rlpy"] = d3rlpy_update(agent, paper, source.dataset.id)
    left, right = torch.randn(2, 2048, 2048, device=device)
    product = torch.empty_like(left)
    runners["default_product"] = multiply = partial(torch.mm, left, right, out=product)
    runners["our_product"] = acceleration.matrix_products("float32", device)(multiply)
    found: dict[str, Any] = race(runners, seconds)
    rates = {k: found.pop(f"{k}_product")["per_second"] * 2 * 2048**3 for k in ("default", "our")}
    rates["update"] = counter.get_total_flops() * found["tuned_float32"]["per_second"]
    return found | {"float32_gflops": {key: rate / 1e9 for key, rate in rates.items()}}


def _stepper(env: gymnasium.Env) -> Work:
    actions = np.random.default_rng(0).uniform(-1, 1, (1000, 3)).astype("f")
    steps = count()
    env.reset(seed=0)

    def work() -> None:
        if any(env.step(actions[next(steps) % 1000])[2:4]):
            env.reset()

    return work


def time_envs(name: str, device: torch.device, seconds: float) -> dict[str, Any]:
    """Measure env steps a second. MuJoCo's rate is for one core, and the batched env uses all."""
    size = 1024 if device.type == "cpu" else 65_536
    actions = torch.rand(size, 3, device=device) * 2 - 1
    runners = {
        "mujoco": _stepper(gymnasium.make("Hopper-v5")),
        "single": _stepper(gymnasium.make(f"LEASE-{name}-v0")),
    }
    for precision in ("float32", "auto"):
        envs = lease_envs.ModelVectorEnv(name, size, device=device, precision=precision)
        envs.reset(seed=0)
        runners[f"batch_{precision}"] = (
            partial(envs.step, actions.numpy())
            if device.type == "cpu"
            else partial(envs.step_tensors, actions)
        )
    found: dict[str, Any] = race(runners, seconds)
    for precision in ("float32", "auto"):
        found[f"batch_{precision}"]["per_second"] *= size
    return found | {"batch": size, "cores": os.cpu_count()}


def time_ppo(name: str, device: torch.device, seconds: float) -> dict[str, Any]:
    """Env steps a second, learning included: ours in the model, and SB3's in MuJoCo."""
    args = ppo.Args()
    data = TrainingData(lease_envs.load_training_set(f"LEASE-{name}"), device)
    envs = lease_envs.ModelVectorEnv(
        name,
        args.num_envs,
        guided=True,
        standardise=False,
        reach=args.reach,
        autoreset_mode="SameStep",
        device=device,
    )
    envs.reset_tensors(seed=0)
    networks = ppo.Agent(data.observation_size, data.action_size, args).to(device)
    update, _ = ppo.make_update(networks, envs, data, args, torch.Generator(device))
    peer = stable_baselines3.PPO("MlpPolicy", "Hopper-v5", device="cpu")
    runners: dict[str, Work] = {
        "ours": partial(update, 1),
        "sb3": partial(peer.learn, peer.n_steps, reset_num_timesteps=False),
    }
    found = race(runners, seconds, 3, 1)
    steps = {"ours": args.num_envs * args.rollout_steps, "sb3": peer.n_steps}
    return {key: steps[key] * found[key]["per_second"] for key in steps}


def time_shortcuts(name: str, seconds: float) -> dict[str, Any]:
    """Time, on the CPU, each piece of code that exists only for speed against the plain way."""
    step = _stepper(gymnasium.make(f"LEASE-{name}-v0"))

    def steps() -> None:
        for _ in range(100):
            step()

    unfolded = patch("lease_envs.dynamics.world_model._is_single_row", lambda _: False)
    single_row = race({"with": steps, "without": unfolded(steps)}, seconds)
    for found in single_row.values():
        found["per_second"] *= 100
    return {"single_row": single_row}


def main(
    parts: tuple[Part, ...] = get_args(Part),
    device: str = "cpu",
    build: str = "hopper-medium-expert",
    seconds: float = 8,
    output: Path = RESULTS,
) -> None:
    """Time each part for `seconds` a runner, on a hopper `build`."""
    place = choose_device(device)
    timers: dict[str, Work] = {
        "iql": partial(time_agent, iql, build, place, seconds),
        "cql": partial(time_agent, cql, build, place, seconds),
        "envs": partial(time_envs, build, place, seconds),
        "ppo": partial(time_ppo, build, place, seconds),
        "shortcuts": partial(time_shortcuts, build, seconds),
    }
    results = Results(f"speed-{place.type}", output)
    for part in parts:
        results.add(part, **timers[part]())


if __name__ == "__main__":
    tyro.cli(main)
