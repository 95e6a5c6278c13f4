"""The paper's central claim: do selected generated pairs improve the reward? It needs no agent.

    python -m benchmarks.generated_pairs
    python -m benchmarks.generated_pairs --size paper --tasks hopper-medium-expert --seeds 31

Each case pretrains the paper's reward on a few labels, and refits it in several ways to the same
pairs, which a clone of the logs rolls out in the task's model. As in the paper, the locomotion
labels are noisy (15% of the scripted ones are wrong) and Adroit's are exact, but for the crowd's on
door-human. Rewards are scored on fresh pairs with exact labels, or on the crowd's last 200.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro
from scipy import stats

import lease_envs
from benchmarks.records import RESULTS, SHARED, Results, Row, read_entries
from benchmarks.rewards import CROWD
from lease_envs import TASKS, Build, Preferences, Reward, Settings, Transitions
from lease_envs.algorithm import generate_pairs
from lease_envs.feedback.preferences import SegmentPairs
from lease_envs.feedback.teacher import scripted_preferences
from lease_envs.policies.cloning import fit_imitator
from lease_envs.rewards.fitting import pretrain, refit
from lease_envs.rewards.metrics import accuracy, correlation
from lease_envs.rewards.refinement import label_and_select

ADROIT = ("pen-expert", "door-expert", "hammer-expert", "door-human")
MEASURED = (*(name for name, task in TASKS.items() if task.bundled_policies), *ADROIT)
LABELS = (20, 100)
SEEDS = tuple(range(31, 41))
SEGMENT_LENGTH = 50
SIZES: dict[str, dict[str, Any]] = {
    "small": {"reward_width": 64, "reward_learning_rate": 1e-3, "refit_batch_size": 64},
    "paper": {},
}
LONG_HORIZON = 50
VARIANTS = {
    "lease": "LEASE",
    "fresh": "No selection (FRESH)",
    "long": f"Rollouts of {LONG_HORIZON} steps",
    "longer": "A refit three times as long",
    "pairs-only": "Without Eq. 9's term for the labels",
    "labels-only": "Control: the same refit to the labels alone",
    "taught": "Control: pairs labelled by our default reward",
}
"""The ways to refit, with their titles in the docs."""


def task_build(task: str) -> Build:
    """One build of each task gives the logs and the transition model for all seeds."""
    if TASKS[task].bundled_policies:
        return lease_envs.load_training_set(f"LEASE-{task}").require_build("This benchmark")
    return lease_envs.build(f"bench-{task}", SHARED / f"recorded/{task}.hdf5", task=task)


def rolled_out(build: Build) -> dict[int, SegmentPairs]:
    """Generate the pairs of Table II's horizon, and as many steps in longer pairs."""
    data = build.states
    rng = build.settings.stream("rollouts")
    imitator = fit_imitator(data, 2000, rng)
    usual = build.settings.selection.horizon

    def pairs(horizon: int) -> SegmentPairs:
        count = build.settings.refining.generated_pairs * usual // horizon
        starts = rng.integers(len(data), size=2 * count)
        styles = data.episode_of_row[starts]
        options: dict[str, Any] = {"starts": starts, "horizon": horizon, "rng": rng}
        return generate_pairs(build.world, data, lambda x: imitator(x, styles, rng), **options)

    return {horizon: pairs(horizon) for horizon in (usual, LONG_HORIZON)}


def labels_for(
    task: str, data: Transitions, count: int, settings: Settings
) -> tuple[Preferences, Preferences]:
    rng = settings.stream("labels")
    if task == "door-human":
        crowd = lease_envs.load_preferences(CROWD, data)
        return crowd[rng.permutation(500)[:count]], crowd[-200:]
    wrong = 0.15 if TASKS[task].crowd_labels else 0
    train = scripted_preferences(data, count, SEGMENT_LENGTH, rng, None, wrong)
    return train, scripted_preferences(data, 1000, SEGMENT_LENGTH, settings.stream("test labels"))


def measure(
    build: Build, generated: dict[int, SegmentPairs], count: int, seed: int, size: str
) -> dict[str, Any]:
    assert build.task and build.true_rewards is not None
    true = build.true_rewards
    data = replace(build.states, rewards=true)
    settings = Settings().updated(seed=seed, model="paper", **SIZES[size]).for_task(build.task)
    labelled, test = (p.segments(data) for p in labels_for(build.task.name, data, count, settings))
    fewer = pretrain(data, labelled, settings, build.reward_features)
    default = pretrain(data, labelled, settings.updated(model="bayesian"), build.reward_features)
    usual = generated[settings.selection.horizon]

    def selected(pairs: SegmentPairs, rule: str, teacher: Reward = fewer) -> SegmentPairs:
        pseudo, kept = label_and_select(teacher, pairs, settings.updated(refinement=rule))
        return replace(pairs, labels=pseudo.labels)[kept]

    def scores(reward: Reward) -> dict[str, float | None]:
        right = accuracy(reward.probabilities(test), test.labels)
        return {"accuracy": right, "correlation": correlation(reward, data, true)}

    def refitted(
        pairs: SegmentPairs, given: SegmentPairs = labelled, length: int = 1
    ) -> dict[str, float | None]:
        own = settings.updated(refit_steps=length * settings.reward.refit_steps)
        options: dict[str, Any] = {"data": data, "labelled": given, "settings": own}
        reward = refit(fewer, selected=pairs, **options) if len(pairs) else fewer
        return scores(reward) | {"pairs": len(pairs)}

    def pseudo_label_accuracy(rule: str) -> float | None:
        pseudo, kept = label_and_select(fewer, test, settings.updated(refinement=rule))
        return accuracy(pseudo.labels[kept], test.labels[kept])

    chosen = selected(usual, "lease")
    return {
        "fewer": scores(fewer),
        "default": scores(default),
        "lease": refitted(chosen),
        "fresh": refitted(selected(usual, "fresh")),
        "long": refitted(selected(generated[LONG_HORIZON], "lease")),
        "longer": refitted(chosen, length=3),
        "pairs-only": refitted(chosen, given=chosen),
        "labels-only": refitted(labelled),
        "taught": refitted(selected(usual, "fresh", default)),
        "pseudo_labels": {rule: pseudo_label_accuracy(rule) for rule in ("lease", "surf", "fresh")},
    }


def _cases(size: str = "small") -> dict[tuple[str, int], list[dict[str, Any]]]:
    cases: dict[tuple[str, int], list[dict[str, Any]]] = defaultdict(list)
    for key, found in read_entries("generated_pairs").items():
        own, task, count, _ = key.split("/")
        cases[task, int(count)] += [found] * (own == size)
    return {case: cases[case] for case in product(MEASURED, LABELS) if cases[case]}


def _gain(runs: list[dict[str, Any]], variant: str, figure: str) -> str:
    """The mean gain over FEWER with its 95% interval, paired by seed. Bold if that excludes 0."""
    gains = np.array([run[variant][figure] - run["fewer"][figure] for run in runs])
    half_width = stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
    text = f"{gains.mean():+.3f} ± {half_width:.3f}"
    return f"**{text}**" if abs(gains.mean()) > half_width else text


def _mean(runs: list[dict[str, Any]], part: str, figure: str) -> str:
    return f"{np.mean([run[part][figure] for run in runs if run[part][figure] is not None]):.3f}"


def generated_by_task() -> Iterator[Row]:
    yield (
        *("Task", "Labels", "Seeds", "FEWER's accuracy", "LEASE adds"),
        *("FEWER's correlation", "LEASE adds", "Our default's accuracy"),
    )
    for (task, count), runs in _cases().items():
        figures = ("accuracy", "correlation")
        cells = (
            text for f in figures for text in (_mean(runs, "fewer", f), _gain(runs, "lease", f))
        )
        yield task, str(count), str(len(runs)), *cells, _mean(runs, "default", "accuracy")


def _groups() -> dict[str, list[dict[str, Any]]]:
    groups: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for (task, count), runs in _cases().items():
        groups[f"{'Adroit' if task in ADROIT else 'Locomotion'}, {count} labels"] += runs
    return groups


def generated_by_variant() -> Iterator[Row]:
    groups = _groups()
    yield "Accuracy that it adds to FEWER", *groups
    for variant, title in VARIANTS.items():
        yield title, *(_gain(runs, variant, "accuracy") for runs in groups.values())


def pseudo_labels() -> Iterator[Row]:
    groups = _groups()
    yield "Accuracy of the pseudo-labels", *groups
    titles = {
        "fresh": "Of all pairs",
        "surf": "Confident ones",
        "lease": "... that are also certain",
    }
    for rule, title in titles.items():
        yield title, *(_mean(runs, "pseudo_labels", rule) for runs in groups.values())


def main(
    tasks: tuple[str, ...] = MEASURED,
    seeds: tuple[int, ...] = SEEDS,
    size: Literal["small", "paper"] = "small",
    output: Path = RESULTS,
) -> None:
    results = Results("generated_pairs", output)
    for task in tasks:
        cases = {
            f"{size}/{task}/{count}/{seed}": (count, seed) for seed in seeds for count in LABELS
        }
        if waiting := [key for key in cases if key not in results]:
            build = task_build(task)
            generated = rolled_out(build)
            for key in waiting:
                results.add(key, **measure(build, generated, *cases[key], size))


if __name__ == "__main__":
    tyro.cli(main)
