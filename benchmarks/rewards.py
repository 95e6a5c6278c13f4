"""How well each reward model learns from few labels. A rerun skips what is finished.

    python -m benchmarks.rewards --parts targets
    python -m benchmarks.tables

Scripted cases use 50-step segments and are scored on 1,000 fresh pairs with exact labels. The
door-human case trains on splits of the crowd's first 500 pairs and is scored on its last 200.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

import lease_envs
from benchmarks.records import RESULTS, SHARED, Results
from lease_envs import TASKS, Preferences, Settings, Transitions
from lease_envs.builds.inputs import load_data
from lease_envs.data.features import Features
from lease_envs.feedback.pairs import SegmentPairs
from lease_envs.feedback.teacher import scripted_preferences
from lease_envs.learning.policies.cloning import fit_imitator
from lease_envs.learning.refinement import generate_pairs, update_reward
from lease_envs.learning.rewards.active import active_preferences
from lease_envs.learning.rewards.fitting import pretrain
from lease_envs.learning.rewards.reward import MODELS
from lease_envs.learning.rewards.trust import accuracy, correlation, log_loss

SPEED_COLUMN = {
    "hopper-medium-expert": 5,
    "walker2d-medium-expert": 8,
    "halfcheetah-medium-expert": 8,
}
LOCOMOTION = tuple(SPEED_COLUMN)
ADROIT = ("pen-expert", "door-expert", "hammer-expert")
CROWD = SHARED / "uni-rlhf/crowdsource_human_labels/door-human-v1_human_labels"
CURVE_TASK = "halfcheetah-medium-expert"
LABEL_COUNTS = (10, 20, 100, 2000)
Part = Literal["targets", "curves", "refinement"]


@dataclass(frozen=True)
class Case:
    task: str
    teacher: str
    """exact, wrong (15% of labels), speed (wants the median speed) or crowd."""
    model: str
    queries: str = "random"
    labels: int = 100
    seed: int = 0
    refined: bool = False

    @property
    def key(self) -> str:
        return "/".join(map(str, vars(self).values()))


@cache
def data_of(task: str) -> Transitions:
    file = None if task in LOCOMOTION else SHARED / f"recorded/{task}.hdf5"
    return load_data(TASKS[task], "bundled", file, Settings().bundled_steps)[0]


@cache
def generated_pairs(task: str) -> SegmentPairs:
    """The rollouts of a default build, which all seeds and models share."""
    if task in LOCOMOTION:
        build = lease_envs.build(task)
    else:
        build = lease_envs.build(f"bench-{task}", SHARED / f"recorded/{task}.hdf5", task=task)
    rng = build.settings.stream("rollouts")
    settings = build.settings
    clone = fit_imitator(build.data, settings.refining.cloning_steps, rng)
    starts = rng.integers(len(build.data), size=2 * settings.refining.generated_pairs)
    styles = build.data.episode_of_row[starts]
    return generate_pairs(
        build.world,
        build.data,
        lambda seen: clone(seen, styles, rng),
        starts=starts,
        horizon=settings.selection.horizon,
        rng=rng,
    )


def labels_for(case: Case, settings: Settings) -> tuple[Transitions, Preferences, Preferences]:
    """The data, with the teacher's reward as its own; the training labels; the test labels."""
    data = data_of(case.task)
    if case.teacher == "crowd":
        crowd = lease_envs.load_preferences(CROWD, data)
        return data, crowd[100 * case.seed :][: case.labels], crowd[-200:]
    if case.teacher == "speed":
        speeds = data.observations[:, SPEED_COLUMN[case.task]]
        data = replace(data, rewards=-abs(speeds - np.median(speeds)))
    ask = active_preferences if case.queries == "active" else scripted_preferences
    wrong = 0.15 if case.teacher == "wrong" else 0
    train = ask(data, case.labels, 50, settings.stream("labels"), None, wrong)
    return data, train, scripted_preferences(data, 1000, 50, settings.stream("test labels"))


def measure(case: Case) -> dict[str, Any]:
    settings = Settings().updated(seed=case.seed, model=case.model).for_task(TASKS[case.task])
    data, train, test = labels_for(case, settings)
    assert data.rewards is not None
    start = time.perf_counter()
    reward = pretrain(
        data, labelled := train.segments(data), settings, Features.plain(data.channels)
    )
    found: dict[str, Any] = {"seconds": time.perf_counter() - start}
    if case.refined:
        update = update_reward(
            reward,
            data=data,
            labelled=labelled,
            generated=generated_pairs(case.task),
            settings=settings,
        )
        reward = update.reward
        found["pairs_kept"] = update.record["pairs_kept"]
    probabilities = reward.probabilities(test.segments(data))
    return found | {
        "accuracy": accuracy(probabilities, test.labels),
        "log_loss": log_loss(probabilities, test.labels),
        "correlation": correlation(reward, data, data.rewards),
        "data": data.fingerprint[:12],
    }


def cases(part: Part) -> Iterator[Case]:
    """Five seeds or splits; three for the paper's network where it is slowest."""
    if part == "targets":
        settings = [*product(LOCOMOTION, ("exact", "wrong", "speed")), *product(ADROIT, ("exact",))]
        for (task, teacher), model, seed in product(
            [*settings, ("door-human", "crowd")], MODELS, range(5)
        ):
            yield Case(task, teacher, model, seed=seed)
        for task, seed in product(LOCOMOTION, range(5)):
            yield Case(task, "exact", "bayesian", "active", 25, seed)
    elif part == "curves":
        for labels, teacher, seed in product(LABEL_COUNTS, ("exact", "wrong"), range(5)):
            yield Case(CURVE_TASK, teacher, "bayesian", "random", labels, seed)
            if labels <= 100:
                yield Case(CURVE_TASK, teacher, "bayesian", "active", labels, seed)
            if seed < 3:
                yield Case(CURVE_TASK, teacher, "paper", "random", labels, seed)
    else:
        settings = [(CURVE_TASK, "exact"), (CURVE_TASK, "wrong"), ("door-human", "crowd")]
        for (task, teacher), model, seed in product(settings, MODELS, range(5)):
            if model == "bayesian" or seed < 3:
                yield Case(task, teacher, model, seed=seed, refined=True)


def main(
    parts: tuple[Part, ...] = ("targets", "curves", "refinement"),
    models: tuple[Literal["bayesian", "paper"], ...] = ("bayesian", "paper"),
    output: Path = RESULTS,
) -> None:
    """Each model has a result file of its own, so the two can run side by side."""
    for model in models:
        results = Results(f"rewards-{model}", output)
        for case in (case for part in parts for case in cases(part)):
            if case.model == model and case.key not in results:
                results.add(case.key, **measure(case))


if __name__ == "__main__":
    tyro.cli(main)
