"""How often an unspoiled episode outranks a spoiled one, from a few scripted ratings.

python -m benchmarks.demonstrations.ranking
"""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import tyro

import lease_envs
from benchmarks.demonstrations.spoiling import TUNED_ON, UNSEEN, Spoiled, spoil
from benchmarks.records import RESULTS, SHARED, Results, Row, read_entries
from lease_envs import Transitions
from lease_envs.feedback.pools import Pool
from lease_envs.rewards.ranking.episodes import RankingSampler

SOURCES = {
    "pusht": (SHARED / "real-logs/pusht/pusht_lowdim.zarr.zip", [0, 1]),
    "door-expert": (SHARED / "recorded/door-expert.hdf5", []),
}
"""Each source's path, and the columns of the readings that follow its actions."""
WAYS = {"tuned on": TUNED_ON, "unseen": UNSEEN}
SHARE = 0.2
Choice = Callable[[Spoiled, Transitions, int, np.random.Generator], np.ndarray]


def at_random(logs: Spoiled, data: Transitions, count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.permutation(len(logs.ways))[:count]


def actively(logs: Spoiled, data: Transitions, count: int, rng: np.random.Generator) -> np.ndarray:
    """Choose episodes to rate as the labelling page does: actively, but every third at random."""
    data = lease_envs.find_roles(data)
    sampler = RankingSampler(data, Pool.of_episodes(data, rng), rng)
    rated = np.zeros(0, int)
    for number in range(count):
        fresh = np.delete(data.episode_starts, rated)
        posterior = None if number % 3 == 2 else sampler.learn(logs.ratings(data, rated), rng)
        start = sampler.most_informative(posterior, fresh, rng) if posterior else rng.choice(fresh)
        rated = np.append(rated, data.episode_of_row[start])
    return rated


ARMS: dict[str, tuple[Choice, int]] = {
    "40": (at_random, 40),
    "20": (at_random, 20),
    "20 active": (actively, 20),
}


def measured(logs: Spoiled, choose: Choice, count: int, seed: int) -> dict[str, Any]:
    """Rank from `count` ratings, and score the ranking on the episodes that were not rated."""
    data = logs.data
    rated = choose(logs, data, count, np.random.default_rng(seed))
    started = time.monotonic()
    with warnings.catch_warnings(action="ignore", category=lease_envs.LeaseWarning):
        ranking = lease_envs.rank(data, logs.ratings(data, rated), seed=seed)
    seconds = time.monotonic() - started
    ways, scores, keep = (np.delete(x, rated) for x in (logs.ways, ranking.scores, ranking.keep))
    wins = (scores[ways == ""] > scores[:, None]).mean(axis=1)
    return {
        "outranks": wins[ways != ""].mean(),
        "by_way": {way: wins[ways == way].mean() for way in sorted({*ways} - {""})},
        "sound_kept": keep[ways == ""].mean(),
        "spoiled_kept": keep[ways != ""].mean(),
        "doubted": bool(ranking.doubt),
        "seconds": seconds,
    }


def ranked() -> Iterator[Row]:
    yield (
        "Demonstrations",
        "Faults",
        "40 ratings",
        "... unspoiled and spoiled episodes kept",
        "20 ratings",
        "20, chosen actively",
    )
    runs: dict[tuple[str, ...], dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for key, found in read_entries("ranking").items():
        source, ways, arm, _ = key.split("/")
        runs[source, ways][arm].append(found)
    for titles, arms in runs.items():
        first, *others = (
            f"{fmean(run['outranks'] for run in arms[arm]):.2f}" if arms[arm] else "not run"
            for arm in ARMS
        )
        kept = (
            f"{fmean(run[k] for run in arms['40']):.0%}" for k in ("sound_kept", "spoiled_kept")
        )
        yield *titles, first, ", ".join(kept), *others


def main(
    sources: tuple[str, ...] = tuple(SOURCES),
    ways: tuple[str, ...] = tuple(WAYS),
    arms: tuple[str, ...] = tuple(ARMS),
    seeds: tuple[int, ...] = (24, 25, 26),
    output: Path = RESULTS,
) -> None:
    results = Results("ranking", output)
    for source, kind, arm, seed in product(sources, ways, arms, seeds):
        if (key := f"{source}/{kind}/{arm}/{seed}") not in results:
            path, hand = SOURCES[source]
            rng = np.random.default_rng([seed, 1])
            logs = spoil(lease_envs.load_dataset(path), hand, WAYS[kind], SHARE, rng)
            results.add(key, **measured(logs, *ARMS[arm], seed))


if __name__ == "__main__":
    tyro.cli(main)
