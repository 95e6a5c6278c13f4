"""Independent loops in one log, with as many further readings as are asked for."""

import numpy as np
import pandas as pd

from tests import plant


def logs(loops, others=0, runs=30):
    """Loop i has Level i, Target i and Valve i. Each further reading follows one of the valves."""
    rng = np.random.default_rng(0)
    columns = {}
    for i in range(1, loops + 1):
        controller = plant.cautious(np.random.default_rng(100 + i))  # Not the noise of any plant.
        one = plant.run(controller, runs, seed=i, delay=i % 2)
        columns |= {"run": one["run"], f"Level {i} [cm]": one["PV"], f"Target {i} [cm]": one["SP"]}
        columns[f"Valve {i} [%]"] = one["Valve"]
    for i in range(others):
        valves = columns[f"Valve {i % loops + 1} [%]"].groupby(columns["run"])
        lagged = valves.transform(
            lambda v, i=i: v.shift(fill_value=50).ewm(alpha=0.1 + i / 60).mean()
        )
        columns[f"Sensor {i + 1} [bar]"] = lagged / 10 + rng.normal(0, 0.01, len(lagged))
    return pd.DataFrame(columns)


def columns(loops):
    return {
        "observations": ["Level*", "Target*", *["Sensor*"] * (loops > 2)],
        "actions": "Valve*",
        "episode": "run",
        "setpoints": [f"Level {i}*=Target {i}*" for i in range(1, loops + 1)],
        "rate": 0.5,
    }


def near_targets(loops):
    return lambda seen, _: -abs(seen[:, :loops] - seen[:, loops : 2 * loops]).sum(axis=1)
