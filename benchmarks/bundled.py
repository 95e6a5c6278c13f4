"""The score and the forward speed of the bundled policies' recorded episodes.

python -m benchmarks.bundled
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tyro

from benchmarks.records import RESULTS, Results, Row, read_entries
from benchmarks.rewards import SPEED_COLUMN
from lease_envs import TASKS, load_task_data


def logged(task: str) -> dict[str, float]:
    """A medium-expert task's logs are the medium task's, followed by the expert's."""
    data = load_task_data(task)
    medium = load_task_data(task.removesuffix("-expert"))
    assert data.rewards is not None
    returns = np.add.reduceat(data.rewards, data.episode_starts)
    cut = len(medium.episode_starts)
    speeds = data.observations[:, SPEED_COLUMN[task]]
    score = TASKS[task].robot.score
    return {
        "medium_score": score(float(returns[:cut].mean())),
        "expert_score": score(float(returns[cut:].mean())),
        "medium_speed": float(speeds[: len(medium)].mean()),
        "expert_speed": float(speeds[len(medium) :].mean()),
    }


def bundled() -> Iterator[Row]:
    yield "Robot", "Medium score", "Expert score", "Medium speed (m/s)", "Expert speed (m/s)"
    for robot, found in read_entries("bundled").items():
        yield robot, *(f"{value:.1f}" for key, value in found.items() if key != "context")


def main(output: Path = RESULTS) -> None:
    results = Results("bundled", output)
    for task in SPEED_COLUMN:
        results.add(task.removesuffix("-medium-expert"), **logged(task))


if __name__ == "__main__":
    tyro.cli(main)
