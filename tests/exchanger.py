"""A linear loop in ordinary operation, whose true step response is known."""

import numpy as np
import pandas as pd

COLUMNS = {"observations": ["PV", "SP", "Flow"], "actions": ["Valve"], "episode": "run"}
GAIN = 0.8
TIME_CONSTANT = 8
DEAD_TIME = 3


class PI:
    """Gain 1 and reset time 10. `offsets` [steps] are added to its output."""

    def __init__(self, offsets=None, feedforward=0.0):
        self.offsets = offsets
        self.feedforward = feedforward
        self.integral = 50.0
        self.step = -1

    def __call__(self, readings):
        error = readings[:, 1] - readings[:, 0]
        self.integral = self.integral + error / 10
        self.step += 1
        offset = (
            0 if self.offsets is None else np.roll(self.offsets, -self.step)[::200][: len(error)]
        )
        return (self.integral + error + self.feedforward * readings[:, 2] + offset)[:, None]


def run(controller, runs=30, steps=200, moves=0.0, seed=0, gain=GAIN, drift=0.25):
    """The set point moves with the probability `moves`. The load is not logged."""
    rng = np.random.default_rng(seed)
    getattr(controller, "reset", lambda: None)()
    value, setpoint = np.full((2, runs), 40.0)
    flow, load = np.zeros((2, runs))
    valves = [np.full(runs, 50.0)] * DEAD_TIME
    frames = []
    for step in range(steps):
        setpoint = np.where(rng.random(runs) < moves, rng.uniform(30, 50, runs), setpoint)
        readings = np.float32(np.c_[rng.normal(value, 0.05), setpoint, flow])
        valves.append(controller(readings)[:, 0])
        frame = pd.DataFrame(readings, columns=COLUMNS["observations"])
        frames.append(frame.assign(run=range(runs), Valve=valves[-1]))
        value = value + (gain * valves[step] - flow + load - value) / TIME_CONSTANT
        flow = 0.98 * flow + rng.normal(0, 2 * drift, runs)
        load = 0.99 * load + rng.normal(0, drift, runs)
    return pd.concat(frames).sort_values("run", kind="stable").reset_index(drop=True)


def step_response(steps):
    return GAIN * (1 - (1 - 1 / TIME_CONSTANT) ** np.maximum(np.arange(steps + 1) - DEAD_TIME, 0))
