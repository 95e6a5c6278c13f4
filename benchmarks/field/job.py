"""One run of the user's whole job: labels, a build and `improve`. Then the real scores."""

import csv
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import lease_envs
from benchmarks.field import baselines
from benchmarks.field.sets import Arrays, Controller, FieldSet, episode_ends, record
from lease_agents import improve
from lease_agents.improve.selection import CLONE
from lease_agents.results import Result

TEST_PAIRS = 1000
TEST_SEED = 200_000
MINUTES = improve.Args().minutes
HEADER = ("first_episode", "first_start", "second_episode", "second_start", "length", "preferred")


@dataclass(frozen=True)
class Clips:
    """Pairs of clips, each array [pairs, 2]."""

    episodes: np.ndarray
    starts: np.ndarray
    rows: np.ndarray
    """[pairs, 2, steps]"""

    def leads(self, rewards: np.ndarray) -> np.ndarray:
        """Return the second clip's return minus the first's, for each pair."""
        return np.diff(rewards[self.rows].sum(axis=2, dtype=float), axis=1)[:, 0]


def draw_clips(logs: Arrays, count: int, length: int, rng: np.random.Generator) -> Clips:
    ends = episode_ends(logs)
    episodes = np.searchsorted(ends, np.arange(ends[-1]), side="right")
    fitting = np.flatnonzero(np.arange(ends[-1]) + length <= ends[episodes])
    firsts = rng.choice(fitting, (count, 2))
    return Clips(
        episodes=episodes[firsts],
        starts=firsts - np.append(0, ends)[episodes[firsts]],
        rows=firsts[..., None] + np.arange(length),
    )


def write_labels(path: Path, chosen: FieldSet, logs: Arrays, rng: np.random.Generator) -> None:
    """Write a scripted teacher's answers to a label file, in the format that a person would use."""
    length = chosen.segment_length
    clips = draw_clips(logs, chosen.labels, length, rng)
    wrong = rng.permutation(chosen.labels) < chosen.mistakes
    signs = np.sign(clips.leads(logs["rewards"])) * np.where(wrong, -1, 1)
    words = np.array(["first", "tie", "second"])[signs.astype(int) + 1]
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(HEADER)
        for episodes, starts, word in zip(clips.episodes, clips.starts, words, strict=True):
            table.writerow([episodes[0], starts[0], episodes[1], starts[1], length, word])


def accuracy_of(rewards: np.ndarray, logs: Arrays, length: int) -> float:
    """Return the accuracy of `rewards` on fresh pairs with exact labels."""
    clips = draw_clips(logs, TEST_PAIRS, length, np.random.default_rng(2**32))
    true = clips.leads(logs["rewards"])
    learned = clips.leads(rewards)
    return float(np.mean((learned > 0) == (true > 0), where=true != 0))


def make_build(
    name: str, chosen: FieldSet, logs: Arrays, seed: int, folder: Path
) -> lease_envs.Build:
    """Build from the logs and scripted labels alone, without a task, a reward or stated roles."""
    folder.mkdir(parents=True, exist_ok=True)
    labels = folder / "labels.csv"
    write_labels(labels, chosen, logs, np.random.default_rng(seed))
    unrewarded = {key: values for key, values in logs.items() if key != "rewards"}
    options: dict[str, Any] = {**chosen.names, **chosen.settings}
    return lease_envs.build(f"field-{name}-{seed}", unrewarded, labels, seed=seed, **options)


def tested(build: lease_envs.Build, chosen: FieldSet, seed: int) -> lease_envs.Build:
    """Run the planned test under the present controller, and learn from its logs."""
    assert chosen.baselines and chosen.test_sizes
    present = chosen.baselines.present
    offsets = lease_envs.plan_test(build, chosen.test_sizes, seed=seed)
    upcoming = iter(offsets)

    def testing(rng: np.random.Generator) -> Controller:
        controller = present(rng)
        return lambda readings: controller(readings) + next(upcoming, 0)

    episodes = -(-len(offsets) // build.max_episode_steps)
    logs = record(chosen.simulator(), testing, episodes, TEST_SEED + 1000 * seed)
    del logs["rewards"]
    return lease_envs.update_build(build.name, dataset=logs)


def scoring_seed(seed: int) -> int:
    return 1_000_000 + 1000 * seed


def improved(build: lease_envs.Build, folder: Path, minutes: float = MINUTES) -> Result:
    """Run `improve` for at most `minutes`, continuing any run in `folder` that was stopped."""
    run_folder = folder / "run"
    args = improve.Args(
        env_id=f"LEASE-{build.name}",
        minutes=minutes,
        seed=build.settings.seed,
        eval_episodes=0,
        run_folder=run_folder,
        resume=run_folder if run_folder.exists() else None,
    )
    return improve.train(args)


def outcome(
    build: lease_envs.Build,
    folder: Path,
    measure: Callable[[Any], dict[str, Any]],
    minutes: float = MINUTES,
) -> dict[str, Any]:
    """Run `improve`, and return its choice and verdicts beside each candidate's real `measure`."""
    started = time.monotonic()
    result = improved(build, folder, minutes)
    seconds = time.monotonic() - started
    candidates = {}
    for title, estimate in result["candidates"].items():
        own = Path(result["folder"], "candidates", title)
        policy = build.guide if title == CLONE else lease_envs.load_policy(own)
        said = {"estimate": estimate["value"], "verdict": estimate["verdict"]}
        candidates[title] = measure(policy) | said
    return {"seconds": seconds, "chosen": result["chosen"], "candidates": candidates}


def run(
    name: str, chosen: FieldSet, seed: int, folder: Path, tunings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """`tunings` are the results of `baselines.tune`, for a set of ordinary operation."""
    logs = chosen.logs()
    build = make_build(name, chosen, logs, seed, folder)
    build = tested(build, chosen, seed) if chosen.test_sizes else build

    def measure(policy: Any) -> dict[str, Any]:
        found: dict[str, Any] = {"score": chosen.real_score(policy, scoring_seed(seed))}
        if teacher := chosen.teacher:
            check = lease_envs.check(build, policy, teacher=teacher, mistake_rate=0.15, seed=seed)
            found |= {"check": check.verdict, "answers": check.answers}
        return found

    rewards = build.reward(build.states.observations, build.states.actions)
    found = {
        "logs": chosen.logged_score(logs),
        "accuracy": accuracy_of(rewards, logs, chosen.segment_length),
        **outcome(build, folder, measure),
    }
    kept = lease_envs.load_policy(folder / "run")
    found |= {"deployable": not kept.doubts, "problems": [p.kind for p in build.problems]}
    if tunings is None:
        return found
    compared = baselines.compare(chosen, tunings, kept, scoring_seed(seed))
    return found | compared
