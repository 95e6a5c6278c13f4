"""python -m benchmarks.experiments: see docs/experiments.md."""

import json
import sys
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal

import tyro

from benchmarks.experiments import suites, summary
from benchmarks.experiments.jobs import AGENTS, Job
from benchmarks.experiments.runner import run_all
from benchmarks.experiments.variants import VARIANTS
from benchmarks.records import RESULTS, SEEDS, markdown
from lease_envs import TASKS, LeaseError, plain_errors
from lease_envs.base.options import check_choice


@dataclass(frozen=True)
class Args:
    """Run an experiment. Finished runs are skipped, so the same command resumes it."""

    suite: Literal["evidence", "laptop", "paper", "grid"] = "evidence"
    """Controls at the fast sizes; Table V, smaller; the paper's protocol; or every combination."""
    tasks: tuple[str, ...] = tuple(TASKS)
    """Keep only these of the suite's tasks."""
    agents: tuple[str, ...] = tuple(AGENTS)
    """Keep only these of the suite's agents."""
    variants: tuple[str, ...] = tuple(VARIANTS)
    """Keep only these of the suite's variants."""
    seeds: tuple[int, ...] = SEEDS
    """The seeds to run. The default ones were never used for tuning."""
    data: Literal["d4rl", "offline"] | None = None
    """By default D4RL's files for the paper suite; else bundled data and recorded Adroit files."""
    build_settings: str = "{}"
    """Overrides for every build, as JSON."""
    agent_settings: str = "{}"
    """Overrides for every agent, as JSON."""
    scheduler: str | None = None
    """A Dask scheduler's address. By default jobs run in local processes."""
    workers: int = 2
    """How many local processes run jobs."""
    threads: int = 1
    """How many threads each run uses."""
    output: Path = RESULTS / "experiments"
    """The folder for the result files."""
    runs: Path = Path("runs/experiments")
    """The folder for checkpoints and logs."""
    dry_run: bool = False
    """Train nothing: print the results so far and the cost."""


def _overrides(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError) as error:
        raise LeaseError(
            f"{text} is not a JSON object. Write, say, '{{\"steps\": 100}}'."
        ) from error


def plan(args: Args) -> list[Job]:
    for what, known in {"task": TASKS, "agent": AGENTS, "variant": VARIANTS}.items():
        for name in getattr(args, f"{what}s"):
            check_choice(what, name, known)
    grid = list(product(args.tasks, args.agents, args.variants))
    cells = {
        "evidence": suites.evidence_cells(),
        "laptop": suites.laptop_cells(),
        "paper": suites.paper_cells(),
        "grid": grid,
    }
    paper = args.suite == "paper"
    build: dict[str, Any] = {} if paper else {"mistake_rate": 0.15}
    agent = _overrides(args.agent_settings)
    if args.suite == "laptop":
        build |= suites.LAPTOP_BUILD
        agent = suites.LAPTOP_AGENT | agent
    build |= _overrides(args.build_settings)
    shared = ("paper" if paper else "fast", args.data or ("d4rl" if paper else "offline"), build)
    return [
        Job(*cell, seed, *shared, agent)
        for cell in dict.fromkeys(cells[args.suite])
        if cell in grid and cell[1] in VARIANTS[cell[2]].agents
        for seed in args.seeds
    ]


def main(args: Args) -> None:
    jobs = plan(args)
    failed = []
    if not args.dry_run:
        options: dict[str, Any] = {"workers": args.workers, "threads": args.threads}
        failed = run_all(jobs, args.output, args.runs, scheduler=args.scheduler, **options)
    table = summary.beside_the_paper if args.suite == "paper" else summary.results
    print(markdown(table(jobs, summary.gather(jobs, args.output))))
    if args.dry_run:
        print(
            "\n" + markdown(summary.cost(jobs)) if args.suite == "paper" else f"{len(jobs)} runs."
        )
    if failed:
        sys.exit(f"{len(failed)} runs failed. The same command tries them again.")


if __name__ == "__main__":
    with plain_errors():
        main(tyro.cli(Args))
