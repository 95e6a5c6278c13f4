"""Real scores of the clone of people's demonstrations.

    python -m benchmarks.demonstrations.cloning

`pusht` has the field benchmark's labels. In `pusht-spoiled` a third of the episodes are spoiled and
40 are rated, and `pusht-dropped` leaves out as many of them at random. `door-human` has 100 of the
crowd's first 500 labels. These run `bc` alone: `benchmarks.field` has `improve` on PushT.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
import tyro

import lease_envs
from benchmarks import walkers
from benchmarks.demonstrations.ranking import SOURCES
from benchmarks.demonstrations.spoiling import TUNED_ON, spoil
from benchmarks.field import job
from benchmarks.field.robots import PUSHT
from benchmarks.records import RESULTS, SHARED, Results, Row, read_entries
from lease_agents import bc
from lease_envs import Build

EPISODES = 100
NO_WORLD = {"dynamics_steps": 10, "cloning_steps": 10, "folds": 0}
"""`bc` uses neither a build's model nor its guide, so no time is spent on them."""
CROWD = SHARED / "uni-rlhf/crowdsource_human_labels/door-human-v1_human_labels"


def pusht(seed: int, folder: Path) -> Build:
    quick = replace(PUSHT, settings=NO_WORLD)
    return job.make_build("pusht-cloning", quick, PUSHT.logs(), seed, folder)


def spoiled(seed: int, folder: Path, at_random: bool = False) -> Build:
    path, hand = SOURCES["pusht"]
    rng = np.random.default_rng([seed, 1])
    logs = spoil(lease_envs.load_dataset(path), hand, TUNED_ON, 1 / 3, rng)
    data = logs.data
    labels = logs.ratings(data, rng.permutation(len(logs.ways))[:40])
    if at_random:
        kept = rng.permutation(lease_envs.rank(data, labels).keep)
        labels = lease_envs.Preferences.from_grades(
            data.episode_starts, data.episode_lengths, np.where(kept, 5, 1)
        )
    options: dict = {"seed": seed, **NO_WORLD}
    return lease_envs.build(f"pusht-spoiled-{at_random}-{seed}", data, labels, **options)


def door(seed: int, folder: Path) -> Build:
    data = lease_envs.load_dataset(SHARED / "recorded/door-human.hdf5")
    first = seed % 5 * 100
    labels = lease_envs.load_preferences(CROWD, data)[first : first + 100]
    options: dict = {"seed": seed, **NO_WORLD}
    return lease_envs.build(f"door-cloning-{seed}", data, labels, "door-human", **options)


BUILDS: dict[str, Callable[[int, Path], Build]] = {
    "pusht": pusht,
    "pusht-spoiled": spoiled,
    "pusht-dropped": partial(spoiled, at_random=True),
    "door-human": door,
}


def score(name: str, seed: int, folder: Path) -> float:
    build = BUILDS[name](seed, folder)
    args = bc.Args(
        env_id=f"LEASE-{build.name}", seed=seed, eval_episodes=0, run_folder=folder / "run"
    )
    policy = lease_envs.load_policy(bc.train(args)["folder"])
    if build.task:
        return walkers.real_score(build.task.name, policy, seed, EPISODES // 2)
    return replace(PUSHT, episodes=EPISODES).real_score(policy, job.scoring_seed(seed))


def cloned() -> Iterator[Row]:
    yield "Demonstrations", "`bc`, by seed", "Mean"
    scores = defaultdict(list)
    for key, found in sorted(read_entries("cloning").items()):
        scores[key.split("/")[0]].append(found["score"])
    for name, found_scores in scores.items():
        yield name, ", ".join(f"{x:.2f}" for x in found_scores), f"{fmean(found_scores):.2f}"


def main(
    sets: tuple[str, ...] = tuple(BUILDS),
    seeds: tuple[int, ...] = (22, 23, 24),
    output: Path = RESULTS,
) -> None:
    results = Results("cloning", output)
    for seed, name in product(seeds, sets):
        if (key := f"{name}/{seed}") not in results:
            with tempfile.TemporaryDirectory() as folder:
                results.add(key, score=score(name, seed, Path(folder)))


if __name__ == "__main__":
    tyro.cli(main)
