"""What the policies score, each run the way a user would run it. A rerun skips what is finished.

    python -m benchmarks.policies --parts demo cql    # timed, so use an idle machine
    python -m benchmarks.policies

The timed parts use a new store; the others use yours, and add builds named bench-...
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import tyro

import lease_envs
from benchmarks.records import RESULTS, SHARED, Results
from benchmarks.rewards import CROWD, SPEED_COLUMN
from lease_envs import TASKS, Build, load_task_data
from lease_envs.apps.labelling.launch import prepare

HOPPER = "hopper-medium-expert"
CHEETAH = "halfcheetah-medium-expert"
SEEDS = (0, 1, 2)
Jobs = Iterator[tuple[str, Callable[[], dict[str, Any]]]]
Part = Literal["data", "demo", "cql", "reversed", "steering", "page", "door"]


def timed_python(*words: object, env: dict[str, str] | None = None) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, words)], env=os.environ | (env or {}), check=True)
    return time.perf_counter() - start


def train(
    agent: str, name: str, seed: int = 0, env: dict[str, str] | None = None
) -> dict[str, Any]:
    """One run with default settings, and its speed if it is a cheetah's."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--env-id", f"LEASE-{name}", "--seed", seed, "--run-folder", folder]
        seconds = timed_python("-m", f"lease_agents.{agent}", *flags, env=env)
        result = json.loads(Path(folder, "result.json").read_bytes())
        made = result["build"]
        policy = lease_envs.load_policy(folder)
    found = {"score": result["score"], "seconds": seconds, "source": made["source"]}
    if made["task"] == CHEETAH:
        simulator = lease_envs.make_simulator(CHEETAH)
        speeds = []
        for episode in range(5):
            observation, _ = simulator.reset(seed=episode)
            for _ in range(1000):
                observation = simulator.step(policy(observation))[0]
                speeds.append(observation[SPEED_COLUMN[CHEETAH]])
        found["speed"] = float(np.mean(speeds))
    return found


def logged(task: str) -> dict[str, Any]:
    """The score and forward speed of each policy's recorded episodes."""
    data = load_task_data(task)
    medium = load_task_data(task.removesuffix("-expert"))
    assert data.rewards is not None
    returns = np.add.reduceat(data.rewards, data.episode_starts)
    cut = len(medium.episode_starts)
    speeds = data.observations[:, SPEED_COLUMN[task]]
    score = TASKS[task].robot.score
    return {
        "medium": {
            "score": score(float(returns[:cut].mean())),
            "speed": float(speeds[: len(medium)].mean()),
        },
        "expert": {
            "score": score(float(returns[cut:].mean())),
            "speed": float(speeds[len(medium) :].mean()),
        },
    }


def data(_: dict[str, str]) -> Jobs:
    return ((task, partial(logged, task)) for task in SPEED_COLUMN)


def make_hopper(store: dict[str, str]) -> float:
    return timed_python(
        "-c", f"import gymnasium as g; g.make('lease_envs:LEASE-{HOPPER}')", env=store
    )


def train_hopper(agent: str, seed: int, store: dict[str, str]) -> dict[str, Any]:
    make_hopper(store)  # So that a resumed benchmark does not time the build as training.
    return train(agent, HOPPER, seed, store)


def demo(new_store: dict[str, str]) -> Jobs:
    make = partial(make_hopper, new_store)
    yield "make", lambda: {"first_seconds": make(), "later_seconds": make()}
    yield from ((f"iql/{seed}", partial(train_hopper, "iql", seed, new_store)) for seed in SEEDS)


def cql(new_store: dict[str, str]) -> Jobs:
    yield "0", partial(train_hopper, "cql", 0, new_store)


def build_and_train(name: str, agent: str = "iql", seed: int = 0, **recipe: Any) -> dict[str, Any]:
    return train(agent, lease_envs.build(f"bench-{name}", **recipe).name, seed)


def reversed_labels(_: dict[str, str]) -> Jobs:
    for seed in SEEDS:
        yield (
            str(seed),
            partial(build_and_train, "reversed", seed=seed, task=HOPPER, mistake_rate=1.0),
        )


def steering(_: dict[str, str]) -> Jobs:
    column = SPEED_COLUMN[CHEETAH]
    medium = logged(CHEETAH)["medium"]["speed"]
    teachers = {
        "top": lambda observations, _: observations[:, column],
        "medium": lambda observations, _: -abs(observations[:, column] - medium),
    }
    for wish, teacher in teachers.items():
        yield wish, partial(build_and_train, f"{wish}-speed", task=CHEETAH, teacher=teacher)


def _answer_through_the_page(labels: Path) -> list[float]:
    """Give 50 scripted answers over HTTP, one a second. Returns how long each reply took."""
    logs = load_task_data(CHEETAH)
    waits = []
    assert logs.rewards is not None
    server = prepare(CHEETAH, labels=labels, seed=0).listen("127.0.0.1", 0)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.socket.getsockname()[1]}/api"
    request = urllib.request.Request(f"{address}/pair")
    for _ in range(51):
        start = time.perf_counter()
        with urllib.request.urlopen(request) as reply:
            pair = json.load(reply)["pair"]
        waits.append(time.perf_counter() - start)
        time.sleep(1)
        first, second = (
            logs.rewards[logs.episode_starts[pair[f"{side}_episode"]] + pair[f"{side}_start"] :][
                :50
            ].sum()
            for side in ("first", "second")
        )
        body = json.dumps({"pair": pair, "preferred": "first" if first > second else "second"})
        request = urllib.request.Request(
            f"{address}/answer", body.encode(), {"Content-Type": "application/json"}
        )
    server.shutdown()
    return waits


def page(_: dict[str, str]) -> Jobs:
    def run() -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            waits = _answer_through_the_page(labels := Path(folder, "labels.csv"))
            found = build_and_train("page", task=CHEETAH, labels=labels, replace=True)
        count = lease_envs.load_build("bench-page").manifest["labels"]["count"]
        return found | {
            "labels": count,
            "median_wait": statistics.median(waits),
            "longest_wait": max(waits),
        }

    yield "50", run


def door(_: dict[str, str]) -> Jobs:
    def build(model: str) -> Build:
        return lease_envs.build(
            f"bench-door-{model}",
            SHARED / "minari/D4RL/door/human-v2",
            CROWD,
            "door-human",
            num_labels=100,
            test_labels=200,
            model=model,
            folds=5 * (model != "paper"),
        )

    for model in ("bayesian", "paper"):
        yield model, partial(lambda m: build(m).manifest["results"]["held_out"]["accuracy"], model)
    for agent in ("iql", "cql"):
        yield agent, partial(lambda a: train(a, build("bayesian").name), agent)


PARTS = {
    "data": data,
    "demo": demo,
    "cql": cql,
    "reversed": reversed_labels,
    "steering": steering,
    "page": page,
    "door": door,
}


def main(
    parts: tuple[Part, ...] = get_args(Part),
    output: Path = RESULTS,
) -> None:
    results = Results("policies", output)
    with tempfile.TemporaryDirectory() as folder:
        new_store = {"LEASE_HOME": f"{folder}/lease", "MINARI_DATASETS_PATH": f"{folder}/minari"}
        for part in parts:
            for name, job in PARTS[part](new_store):
                if f"{part}/{name}" not in results:
                    results.add(f"{part}/{name}", **job())


if __name__ == "__main__":
    tyro.cli(main)
