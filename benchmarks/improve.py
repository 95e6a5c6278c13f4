"""What `improve`, and stock agents in the guided env, score in the real simulator.

    python -m benchmarks.improve
    python -m benchmarks.improve --logs hopper-medium --minutes 4 --workers 1
    python -m benchmarks.improve --logs hopper-medium-expert --agent PPO

Every build has 100 scripted labels, 15% of them wrong. The simulator runs only after the choice,
for 20 episodes a policy. The guide and the judge are trained before the clock starts.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import gymnasium
import stable_baselines3
import tyro

import lease_envs
from benchmarks.datasets import LOGS, Logs
from benchmarks.records import RESULTS, Results, Row, read_entries
from lease_agents import improve
from lease_agents.candidates import WITH_ENDS
from lease_agents.results import Result

EPISODES = 20
MEASURED = (
    "hopper-medium",
    "walker2d-medium",
    "halfcheetah-medium",
    "hopper-d4rl-policy",
    "halfcheetah-d4rl-policy",
    "hopper-medium-expert",
    "halfcheetah-medium-expert",
    "maze",
    "cartpole",
)


def improved_run(
    build: lease_envs.Build, minutes: float, workers: int | None, runs: Path
) -> Result:
    lease_envs.evaluate(build, {})
    folder = runs / f"{build.name}-{minutes:g}-{workers}"
    place: dict[str, Any] = {"resume" if folder.exists() else "run_folder": folder}
    args = improve.Args(
        env_id=f"LEASE-{build.name}",
        minutes=minutes,
        seed=build.settings.seed,
        workers=workers,
        eval_episodes=0,
        **place,
    )
    return improve.train(args)


def improved(
    logs: Logs, seed: int, minutes: float, workers: int | None, runs: Path
) -> dict[str, Any]:
    build = logs.build(seed)
    result = improved_run(build, minutes, workers, runs)
    tried = {}
    for name, found in result["candidates"].items():
        own = Path(result["folder"], "candidates", name)
        policy = build.guide if name == improve.CLONE else lease_envs.load_policy(own)
        tried[name] = {
            "score": logs.real_score(policy, EPISODES, 1000 * seed),
            "estimate": found["value"],
            "verdict": found["verdict"],
        }
    return {"logs": logs.logged_score(build), "chosen": result["chosen"], "candidates": tried}


def stock(logs: Logs, seed: int, minutes: float, agent: str) -> dict[str, Any]:
    """One of stable-baselines3's agents, with its default settings, in one guided env."""
    build = logs.build(seed)
    env = gymnasium.make(f"LEASE-{build.name}-v0", guided=True)
    learner = getattr(stable_baselines3, agent)("MlpPolicy", env, seed=seed)
    end = time.time() + 60 * minutes
    learner.learn(10**8, callback=lambda *_: time.time() < end)
    score = logs.real_score(
        lambda x: build.guide(x, learner.predict(x, deterministic=True)[0]), EPISODES, 1000 * seed
    )
    return {"logs": logs.logged_score(build), "steps": learner.num_timesteps, "score": score}


def _entries(wanted: bool) -> Iterator[tuple[list[str], dict[str, Any]]]:
    entries = [(key.split("/"), found) for key, found in read_entries("improve").items()]
    order = [*MEASURED, *LOGS].index
    for key, found in sorted(entries, key=lambda e: (order(e[0][0]), e[0][1], int(e[0][2]))):
        if ("candidates" in found) == wanted:
            yield key, found


def improved_table() -> Iterator[Row]:
    """A row for each set of logs and budget. Where a cell has several figures, they are by seed."""
    yield (
        "Logs",
        "Core-minutes",
        "Mean logged episode",
        "Weighted clone",
        "`improve`, by seed",
        "Mean",
    )
    for (name, budget), runs in _by_logs().items():
        clone, kept = (
            [run["candidates"][run["chosen"] if own else improve.CLONE]["score"] for run in runs]
            for own in (False, True)
        )
        logged = "" if name == "maze" else f"{runs[0]['logs']:.1f}"
        each = ", ".join(f"{score:.1f}" for score in kept)
        yield name, f"{budget:g}", logged, f"{fmean(clone):.1f}", each, f"{fmean(kept):.1f}"


def candidates_table() -> Iterator[Row]:
    """Of the logs whose episodes terminate, where the choice is hardest."""
    yield "Logs", "Seed", "Real score (the judge's estimate); the kept one is bold"
    for (name, _), runs in _by_logs().items():
        for run in runs:
            if WITH_ENDS[0].name in run["candidates"]:
                cells = (
                    f"{(mark := '**' * (title == run['chosen']))}{title} {c['score']:.0f}{mark} "
                    f"({c['estimate']:,.0f})"
                    for title, c in run["candidates"].items()
                )
                yield name, run["seed"], ", ".join(cells)


def _by_logs() -> dict[tuple[str, float], list[dict[str, Any]]]:
    groups = defaultdict(list)
    for (name, _, seed, minutes, workers), found in _entries(True):
        cores = 2 if workers == "None" else int(workers)
        groups[name, float(minutes) * cores].append(found | {"seed": seed})
    return groups


def stock_table() -> Iterator[Row]:
    yield "Logs", "Agent", "Seed", "Minutes on one core", "Steps", "Mean logged episode", "Score"
    for (name, agent, seed, minutes, _), found in _entries(False):
        yield (
            name,
            agent,
            seed,
            minutes,
            f"{found['steps']:,}",
            f"{found['logs']:.1f}",
            f"{found['score']:.1f}",
        )


def main(
    logs: tuple[str, ...] = MEASURED,
    seeds: tuple[int, ...] = (21, 22, 23),
    agent: Literal["improve", "PPO", "SAC"] = "improve",
    minutes: float = 10,
    workers: int | None = None,
    runs: Path = Path("runs/improve"),
    output: Path = RESULTS,
) -> None:
    results = Results("improve", output)
    for seed, name in product(seeds, logs):
        if (key := f"{name}/{agent}/{seed}/{minutes:g}/{workers}") not in results:
            if agent == "improve":
                results.add(key, **improved(LOGS[name], seed, minutes, workers, runs))
            else:
                results.add(key, **stock(LOGS[name], seed, minutes, agent))


if __name__ == "__main__":
    tyro.cli(main)
