"""How well each reward model learns from few labels. A rerun skips what is finished.

    python -m benchmarks.rewards
    python -m benchmarks.tables

Scripted cases use 50-step segments and are scored on 1,000 fresh pairs with exact labels. The
door-human case trains on splits of the crowd's first 500 pairs and is scored on its last 200.
"""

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
from lease_envs.feedback.teacher import scripted_preferences
from lease_envs.rewards.fitting import pretrain
from lease_envs.rewards.metrics import accuracy, correlation

SPEED_COLUMN = {
    "hopper-medium-expert": 5,
    "walker2d-medium-expert": 8,
    "halfcheetah-medium-expert": 8,
}
LOCOMOTION = tuple(SPEED_COLUMN)
ADROIT = ("pen-expert", "door-expert", "hammer-expert")
TAUGHT = (
    *((task, teacher) for teacher in ("exact", "wrong", "speed") for task in LOCOMOTION),
    *((task, "exact") for task in ADROIT),
    ("door-human", "crowd"),
)
LABELS = 100
SEEDS = range(5)
"""The seeds of each case. For the crowd's labels, they choose the split."""
CROWD = SHARED / "uni-rlhf/crowdsource_human_labels/door-human-v1_human_labels"


@dataclass(frozen=True)
class Case:
    task: str
    teacher: str
    """exact, wrong (15% of labels), speed (wants the median speed) or crowd."""
    model: str
    seed: int

    @property
    def key(self) -> str:
        return "/".join(map(str, vars(self).values()))


@cache
def data_of(task: str) -> Transitions:
    file = None if task in LOCOMOTION else SHARED / f"recorded/{task}.hdf5"
    return load_data(TASKS[task], "bundled", file, Settings().bundled_steps)[0]


def labels_for(case: Case, settings: Settings) -> tuple[Transitions, Preferences, Preferences]:
    """The data, with the teacher's reward as its own; the training labels; the test labels."""
    data = data_of(case.task)
    if case.teacher == "crowd":
        crowd = lease_envs.load_preferences(CROWD, data)
        return data, crowd[LABELS * case.seed :][:LABELS], crowd[-200:]
    if case.teacher == "speed":
        speeds = data.observations[:, SPEED_COLUMN[case.task]]
        data = replace(data, rewards=-abs(speeds - np.median(speeds)))
    wrong = 0.15 if case.teacher == "wrong" else 0
    train = scripted_preferences(data, LABELS, 50, settings.stream("labels"), None, wrong)
    return data, train, scripted_preferences(data, 1000, 50, settings.stream("test labels"))


def measure(case: Case) -> dict[str, Any]:
    settings = Settings().updated(seed=case.seed, model=case.model).for_task(TASKS[case.task])
    data, train, test = labels_for(case, settings)
    assert data.rewards is not None
    reward = pretrain(data, train.segments(data), settings, Features.plain(data.channels))
    probabilities = reward.probabilities(test.segments(data))
    return {
        "accuracy": accuracy(probabilities, test.labels),
        "correlation": correlation(reward, data, data.rewards),
        "data": data.fingerprint[:12],
    }


def main(
    models: tuple[Literal["bayesian", "paper"], ...] = ("bayesian", "paper"),
    output: Path = RESULTS,
) -> None:
    results = Results("rewards", output)
    for model, (task, teacher), seed in product(models, TAUGHT, SEEDS):
        if (case := Case(task, teacher, model, seed)).key not in results:
            results.add(case.key, **measure(case))


if __name__ == "__main__":
    tyro.cli(main)
