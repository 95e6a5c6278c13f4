"""How well `lease_envs.evaluate` ranks policies, after DOPE (Fu et al., 2021).

    python -m benchmarks.judge
    python -m benchmarks.judge --logs hopper-medium walker2d-medium --others

Each set of logs has twelve policies from poor to good, scored in 16 real episodes each. With
`--others`, fitted Q evaluation and short rollouts closed by its value are measured too.
"""

import time
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

import lease_envs
from benchmarks.datasets import LOGS, Act, Logs, swing_up
from benchmarks.records import RESULTS, Results, Row, read_entries
from lease_envs import TASKS, Build

TUNED_ON = ("hopper-medium", "walker2d-medium")
REPORTED = (
    "halfcheetah-medium",
    *(f"{r}-medium-expert" for r in ("hopper", "walker2d", "halfcheetah")),
    "pendulum",
)
DISCOUNT = 0.995
SHORT = 50


def policies(logs: Logs, build: Build, rng: np.random.Generator) -> dict[str, Act]:
    """The build's guide, and the logging policies with their actions scaled, shifted or noisy."""
    bound = build.data.action_high
    bases = [swing_up]
    if logs.task:
        folder = files("lease_envs.tasks") / "policies"
        names = TASKS[logs.task].bundled_policies
        bases = [lease_envs.load_policy(f"{folder}/{name}.safetensors") for name in names]

    def altered(base: Act, scale: float, shift: float, noise: float) -> Act:
        offset = rng.normal(0, shift, len(bound))
        return lambda x: (
            scale * base(x) + bound * rng.normal(offset, noise, (len(x), len(bound)))
        ).clip(-bound, bound)

    changes = [(1, 0, 0), (1, 0, 0.1), (0.85, 0, 0), (1.2, 0, 0), (1, 0.05, 0), (1, 0.1, 0)]
    changes += [(1, 0, 0.3), (1, 0.2, 0), (0.6, 0, 0), (1, 0.4, 0), (0.3, 0, 0.3)]
    found = {f"{i} {c}": altered(bases[~i % len(bases)], *c) for i, c in enumerate(changes)}
    return found | {"guide": build.guide}


def fitted_q(
    build: Build, acts: list[Act], rng: np.random.Generator, steps: int = 3000
) -> dict[str, list[float]]:
    """Each policy's discounted value by fitted Q evaluation, and by short rollouts closed by it."""
    data = build.data
    (mean, std) = build.data.observation_moments
    rewards = torch.tensor(build.reward(data.observations, data.actions))
    goes_on = torch.tensor(~data.terminations)
    unit = 1 / (1 - DISCOUNT)
    values: dict[str, list[float]] = {"fitted Q": [], "short rollouts": []}

    def inputs(observations: np.ndarray, actions: np.ndarray) -> torch.Tensor:
        return torch.tensor(np.hstack([(observations - mean) / std, actions]), dtype=torch.float32)

    logged = inputs(data.observations, data.actions)
    for act in acts:
        q, target = (
            torch.nn.Sequential(
                torch.nn.Linear(logged.shape[1], 64),
                torch.nn.LayerNorm(64),
                torch.nn.ReLU(),
                torch.nn.Linear(64, 64),
                torch.nn.ReLU(),
                torch.nn.Linear(64, 1),
                torch.nn.Flatten(0),
            )
            for _ in range(2)
        )
        following = inputs(data.next_observations, act(data.next_observations))
        optimiser = torch.optim.Adam(q.parameters(), 1e-3, fused=True)
        for step in range(steps):
            if step % 5 == 0:
                target.load_state_dict(q.state_dict())
            rows = rng.integers(len(data), size=256)
            ahead = (
                rewards[rows] / unit + DISCOUNT * goes_on[rows] * target(following[rows]).detach()
            )
            optimiser.zero_grad()
            (q(logged[rows]) - ahead).square().mean().backward()
            optimiser.step()
        starts = data.observations[data.episode_starts]
        found = build.world.rollout(starts, act, SHORT, rng)
        alive = np.cumprod(np.hstack([np.ones((len(starts), 1)), ~found.terminations]), axis=1)
        first, last = (
            unit * q(inputs(x, act(x))).detach().numpy()
            for x in (starts, found.observations[:, -1])
        )
        paid = np.hstack([build.reward(found.observations[:, :-1], found.actions), last[:, None]])
        values["fitted Q"].append(float(first.mean()))
        values["short rollouts"].append(
            float((paid * alive @ DISCOUNT ** np.arange(SHORT + 1)).mean())
        )
    return values


def ranking(real: list[float], estimated: list[float]) -> dict[str, float]:
    ranks = [np.argsort(np.argsort(values)) for values in (real, estimated)]
    return {
        "rank": np.corrcoef(np.array(ranks, float))[0, 1],
        "regret": max(real) - real[np.argmax(estimated)],
    }


def model_record(build: Build, logging: Act, rng: np.random.Generator) -> dict[str, Any]:
    """The env's own model: its error, and how long the logging policy lasts in it."""
    starts = np.resize(build.start_states, (100, build.start_states.shape[1]))
    found = build.world.rollout(starts, logging, build.max_episode_steps, rng)
    record = build.manifest["results"]["dynamics"]
    return {
        "error": record["held_out_error"],
        "noise_scale": record.get("noise_scale", 1),
        "length": np.cumprod(~found.terminations, axis=1).sum(1).mean(),
        "logged_length": build.data.episode_lengths.mean(),
    }


def world_model() -> Iterator[Row]:
    yield (
        "Logs",
        "Held-out error",
        "Calibrated noise",
        "Steps that the logging policy lasts: in the env",
        "In the logs",
    )
    for key, entry in read_entries("judge").items():
        if (name := key.split("/")[0]) in TUNED_ON:
            m = entry["model"]
            yield (
                name,
                f"{m['error']:.3g}",
                f"{m['noise_scale']:g}",
                *(f"{m[k]:.0f}" for k in ("length", "logged_length")),
            )


def measure(logs: Logs, seed: int, others: bool) -> dict[str, Any]:
    build = logs.build(seed)
    rng = np.random.default_rng(seed)
    acts = policies(logs, build, rng)
    real = [logs.real_score(act, 16, 1000 * seed) for act in acts.values()]
    seconds = [time.process_time()]
    lease_envs.evaluate(build.name, {})
    seconds.append(time.process_time())
    estimates = lease_envs.evaluate(build.name, acts, seed=seed)
    seconds.append(time.process_time())
    print(estimates)
    methods = {"model rollouts": [found.value for found in estimates.values()]}
    torch.manual_seed(seed)
    methods |= fitted_q(build, [*acts.values()], rng) if others else {}
    return {
        "logs": logs.logged_score(build),
        "real": real,
        "estimates": methods["model rollouts"],
        "errors": [found.error for found in estimates.values()],
        "unfamiliar": [found.unfamiliar for found in estimates.values()],
        "verdicts": [found.verdict for found in estimates.values()],
        "check": estimates.check,
        "model": model_record(build, [*acts.values()][1], rng),
        "methods": {name: ranking(real, values) for name, values in methods.items()},
        "processor_seconds": np.diff(seconds).tolist(),
    }


def judge() -> Iterator[Row]:
    yield (
        "Logs",
        "Rank correlation",
        "Regret",
        '"Better": wrong of said',
        '"Worse": wrong of said',
        '"Cannot tell"',
    )
    entries = {key.split("/")[0]: found for key, found in read_entries("judge").items()}

    def row(title: str, names: tuple[str, ...]) -> Row:
        chosen = [entries[name] for name in names]
        rank, regret = (
            np.mean([e["methods"]["model rollouts"][k] for e in chosen]) for k in ("rank", "regret")
        )
        said = [
            (v[0], r > e["logs"])
            for e in chosen
            for v, r in zip(e["verdicts"], e["real"], strict=True)
        ]
        counts = [f"{said.count((v, v == 'w'))} of {sum(s[0] == v for s in said)}" for v in "bw"]
        return (
            title,
            f"{rank:.2f}",
            f"{regret:.1f}",
            *counts,
            f"{sum(s[0] == 'c' for s in said)} of {len(said)}",
        )

    reported = tuple(name for name in REPORTED if name in entries)
    yield from (row(name, (name,)) for name in reported)
    yield row("**Mean of these**", reported)
    yield from (row(f"{name} (tuned on)", (name,)) for name in entries if name not in REPORTED)
    yield row("**Mean of all**", tuple(entries))


def judge_methods() -> Iterator[Row]:
    entries = {
        k.split("/")[0]: e["methods"]
        for k, e in read_entries("judge").items()
        if len(e["methods"]) > 1
    }
    yield "Rank correlation / regret", *entries
    for method in next(iter(entries.values())):
        yield (
            method,
            *(f"{e[method]['rank']:.2f} / {e[method]['regret']:.1f}" for e in entries.values()),
        )


def main(
    logs: tuple[str, ...] = REPORTED, seed: int = 0, others: bool = False, output: Path = RESULTS
) -> None:
    results = Results("judge", output)
    for name in logs:
        if f"{name}/{seed}" not in results:
            results.add(f"{name}/{seed}", **measure(LOGS[name], seed, others))


if __name__ == "__main__":
    tyro.cli(main)
