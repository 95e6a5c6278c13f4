"""How a build's two checks behave: which labels pass cross-validation, and when the refit is kept.

    python -m benchmarks.checks

A rerun skips what is finished. All labels are scripted, on one bundled task.
"""

from collections.abc import Iterator
from itertools import combinations, product
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from benchmarks.feedback import (
    LENGTH,
    PAIRS,
    data_of,
    labels_from,
    random_clips,
    returns,
    shuffled_episodes,
    stars,
)
from benchmarks.records import RESULTS, Results, Row, read_entries
from benchmarks.rewards import Case, generated_pairs, labels_for
from lease_envs import TASKS, Preferences, Settings, Transitions
from lease_envs.data.features import Features
from lease_envs.learning.refinement import update_reward
from lease_envs.learning.rewards.fitting import pretrain
from lease_envs.learning.rewards.trust import accuracy
from lease_envs.learning.validation import choose_reward, cross_validate

TASK = "hopper-medium-expert"
FORMS = {
    "tripled": "40 pairs, each row three times",
    "expanded": "20 rated episodes, expanded to pairs of their clips",
    "ratings": "30 rated clips",
}
DRAWS = {"random": 40, "exact": 8}
TEACHERS = {"exact": "exact", "wrong": "15% wrong"}
RUNS = 8
Part = Literal["noise", "refit"]


def drawn_labels(
    data: Transitions, form: str, answers: str, rng: np.random.Generator
) -> Preferences:
    clips = random_clips(data, 80 if form == "tripled" else 30, rng)
    if form == "expanded":
        clips = shuffled_episodes(data, rng)[:20]
    values = rng.random(len(clips)) if answers == "random" else returns(data, clips) / clips[:, 2]
    if form == "ratings":
        rows = np.column_stack([clips, stars(values)]).tolist()
        return labels_from("episode,start,length,rating", rows, data)
    pairs = [(i, i + 1) for i in range(0, 80, 2)] * 3
    if form == "expanded":
        values = stars(values)
        pairs = [(i, j) for i, j in combinations(range(20), 2) if values[i] != values[j]]

    def clip(i: int) -> list[int]:
        episode, start, length = clips[i]
        return [episode, start + rng.integers(length - LENGTH + 1), LENGTH]

    rows = ([*clip(i), *clip(j), "first" if values[i] > values[j] else "second"] for i, j in pairs)
    return labels_from(PAIRS, rows, data)


def validated(form: str, answers: str, draw: int) -> dict[str, Any]:
    data = data_of(TASK)
    settings = Settings(draw).for_task(TASKS[TASK])
    labels = drawn_labels(data, form, answers, settings.stream("labels"))
    return {
        **cross_validate(
            data, labels, features=Features.plain(data.channels), generated=None, settings=settings
        ).scores["pretrained"]
    }


def refitted(teacher: str, seed: int) -> dict[str, Any]:
    settings = Settings(seed).for_task(TASKS[TASK])
    generated = generated_pairs(TASK)
    data, train, test = labels_for(Case(TASK, teacher, "bayesian", seed=seed), settings)
    pretrained = pretrain(
        data, labelled := train.segments(data), settings, Features.plain(data.channels)
    )
    update = update_reward(
        pretrained, data=data, labelled=labelled, generated=generated, settings=settings
    )
    _, results = choose_reward(
        pretrained, update, data=data, preferences=train, generated=generated, settings=settings
    )
    pairs = test.segments(data)
    return {
        "kept": results["refinement"]["selected"] == "refined",
        "passes": results["cross_validation"]["pretrained"]["better_than_chance"],
        "pretrained": accuracy(pretrained.probabilities(pairs), test.labels),
        "refined": accuracy(update.reward.probabilities(pairs), test.labels),
    }


def _column(case: str, figure: str) -> list[float]:
    return [e[figure] for key, e in read_entries("checks").items() if key.startswith(f"{case}/")]


def _count(case: str, figure: str) -> str:
    return f"{sum(found := _column(case, figure))} of {len(found)}"


def noise() -> Iterator[Row]:
    yield "Labels", "Random answers: passes; mean accuracy", "Exact answers: passes; mean accuracy"
    for form, title in FORMS.items():
        cases = (f"{form}/{answers}" for answers in DRAWS)
        yield (
            title,
            *(
                f"{_count(c, 'better_than_chance')}; {np.mean(_column(c, 'accuracy')):.2f}"
                for c in cases
            ),
        )


def refit() -> Iterator[Row]:
    yield "100 pairs", "Passes", "Refit kept", "Held-out accuracy, pretrained", "Refined"
    for teacher, title in TEACHERS.items():
        case = f"refit/{teacher}"
        means = (f"{np.mean(_column(case, which)):.3f}" for which in ("pretrained", "refined"))
        yield title, _count(case, "passes"), _count(case, "kept"), *means


def main(parts: tuple[Part, ...] = ("noise", "refit"), output: Path = RESULTS) -> None:
    results = Results("checks", output)
    for form, answers in product(FORMS, DRAWS) if "noise" in parts else ():
        for draw in range(DRAWS[answers]):
            if (key := f"{form}/{answers}/{draw}") not in results:
                results.add(key, **validated(form, answers, draw))
    for teacher, seed in product(TEACHERS, range(RUNS)) if "refit" in parts else ():
        if (key := f"refit/{teacher}/{seed}") not in results:
            results.add(key, **refitted(teacher, seed))


if __name__ == "__main__":
    tyro.cli(main)
