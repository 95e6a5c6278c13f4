"""A tank under a cautious controller, whose valve acts after a dead time."""

import numpy as np
import pandas as pd

from tests import toy

COLUMNS = {"observations": ["PV", "SP"], "actions": ["Valve"], "episode": "run"}
SMALL = toy.TINY | {
    "dynamics_members": 3,
    "dynamics_elites": 3,
    "cloning_steps": 150,
    "folds": 3,
    "refinement": "fewer",
    "segment_length": 20,
}


def cautious(rng):
    return lambda readings: readings[:, 1:] * 0.5 + 25 + rng.normal(0, 8, (len(readings), 1))


def run(controller, runs=30, steps=100, delay=0, seed=0):
    """`controller` maps PV and SP [runs, 2] to the valve [runs, 1]."""
    rng = np.random.default_rng(seed)
    getattr(controller, "reset", lambda: None)()
    level = rng.uniform(40, 60, runs)
    valves = [np.full(runs, 50.0)] * delay
    frames = []
    for step in range(steps):
        if step % 34 == 0:
            setpoint = rng.uniform(30, 70, runs)
        valves.append(np.clip(controller(np.float32(np.c_[level, setpoint]))[:, 0], 0, 100))
        columns = {"run": range(runs), "PV": level, "SP": setpoint, "Valve": valves[-1]}
        frames.append(pd.DataFrame(columns))
        level = level + 0.25 * (valves[step] - level) + rng.normal(0, 0.05, runs)
    return pd.concat(frames).sort_values("run", kind="stable").reset_index(drop=True)


def logs(**options):
    return run(cautious(np.random.default_rng(1)), **options)


def error(frame):
    return (frame["PV"] - frame["SP"]).abs().mean()


def near_setpoint(observations, actions):
    return -abs(observations[:, 0] - observations[:, 1])
