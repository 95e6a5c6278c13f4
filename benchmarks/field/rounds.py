"""Three ways to spend 100 answers, 15% of them wrong, each followed by the same run of `bptt`.

    python -m benchmarks.field.rounds

All 100 on the logs; the same with the paper's refinement; or 70 on the logs, and then 30 in checks
of the policy that those 70 gave.
"""

import tempfile
from dataclasses import replace
from itertools import count, product
from pathlib import Path

import tyro

import lease_envs
from benchmarks.field import job
from benchmarks.field.sets import FieldSet
from benchmarks.field.table import SETS
from benchmarks.records import RESULTS, Results
from lease_agents import bptt

ON_THE_POLICY = 30
STEPS = 120


def trained(build: lease_envs.Build, folder: Path) -> lease_envs.Policy:
    args = bptt.Args(
        env_id=f"LEASE-{build.name}",
        seed=build.settings.seed,
        steps=STEPS,
        eval_episodes=0,
        run_folder=folder,
    )
    return lease_envs.load_policy(bptt.train(args)["folder"])


def with_checks(
    build: lease_envs.Build, policy: lease_envs.Policy, chosen: FieldSet
) -> lease_envs.Build:
    """A check stops early, so further ones make up the number of answers."""
    checks = (
        lease_envs.check(build, policy, teacher=chosen.teacher, mistake_rate=0.15, seed=seed)
        for seed in count(100 * build.settings.seed)
    )
    labels = next(checks).labels[:ON_THE_POLICY]
    while len(labels) < ON_THE_POLICY:
        labels = labels.merged(next(checks).labels[: ON_THE_POLICY - len(labels)])
    return lease_envs.update_build(build.name, labels)


def arms(name: str, seed: int, folder: Path) -> dict[str, float]:
    chosen = SETS[name]
    logs = chosen.logs()
    plain = job.make_build(name, chosen, logs, seed, folder)
    refining = replace(chosen, settings={"refinement": "lease", "check_refinement": False})
    refined = job.make_build(f"{name}-refined", refining, logs, seed, folder)
    fewer = replace(chosen, settings={"num_labels": 100 - ON_THE_POLICY, "replace": True})
    first_round = job.make_build(f"{name}-rounds", fewer, logs, seed, folder)
    policies = {
        "plain": trained(plain, folder / "plain"),
        "refined": trained(refined, folder / "refined"),
        "first": trained(first_round, folder / "first"),
    }
    second_round = with_checks(first_round, policies["first"], chosen)
    policies["second"] = trained(second_round, folder / "second")
    scores = {arm: chosen.real_score(p, job.scoring_seed(seed)) for arm, p in policies.items()}
    return {"logs": chosen.logged_score(logs), **scores}


def main(
    sets: tuple[str, ...] = ("heaters-gentle", "dmsd", "pipe"),
    seeds: tuple[int, ...] = (21, 22, 23),
    output: Path = RESULTS,
) -> None:
    results = Results("field-rounds", output)
    for seed, name in product(seeds, sets):
        if (key := f"{name}/{seed}") not in results:
            with tempfile.TemporaryDirectory() as folder:
                results.add(key, **arms(name, seed, Path(folder)))


if __name__ == "__main__":
    tyro.cli(main)
