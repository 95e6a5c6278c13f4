"""A tank's known history, and the tables in which a plant would export it."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lease_envs import LeaseWarning, load_dataset

TAGS = ["PV", "SP", "Valve"]
CHANNELS = {"observations": ["PV", "SP"], "actions": "Valve"}
strict = pytest.mark.filterwarnings("error::lease_envs.LeaseWarning")


def history(steps=200, seed=0, start="2025-01-14 10:00", every="1min", zone=None):
    """The level follows the valve, and the set point moves every 40 steps."""
    rng = np.random.default_rng(seed)
    setpoints = rng.integers(30, 70, steps // 40 + 1).repeat(40)[:steps].astype(float)
    valves = (setpoints + rng.normal(0, 3, steps)).round(2)
    levels = pd.Series(np.append(rng.uniform(30, 70), valves[:-1])).ewm(alpha=0.2, adjust=False)
    times = pd.date_range(start, periods=steps, freq=every, tz=zone).tz_localize(None)
    return pd.DataFrame(
        {"time": times, "PV": levels.mean().round(3), "SP": setpoints, "Valve": valves}
    )


def as_long(frame, tags=TAGS):
    """One row for each instant and tag, in the order of the instants."""
    others = [name for name in frame if name not in tags]
    rows = frame.reset_index(drop=True).melt(others, tags, "tag", "value", ignore_index=False)
    return rows.sort_index(kind="stable").reset_index(drop=True)


def on_change(column):
    return column.where(column != column.shift())


def saved(table, name="plant.csv", **spelling):
    if isinstance(table, str):
        Path(name).write_bytes(table.encode(spelling.get("encoding", "utf-8")))
    else:
        table.to_csv(name, index=False, **spelling)
    return name


def load(table, **options):
    """Load a frame or a text as a CSV file, or a path. Every row must be accounted for."""
    is_content = isinstance(table, pd.DataFrame) or (isinstance(table, str) and "\n" in table)
    data = load_dataset(saved(table) if is_content else table, **CHANNELS | options)
    account = data.account
    assert account.used + account.merged.total() + account.dropped.total() == account.rows
    if isinstance(table, pd.DataFrame):
        assert account.rows == len(table)
    return data


def load_quietly(table, **options):
    with warnings.catch_warnings(action="ignore", category=LeaseWarning):
        return load(table, **options)


def assert_holds(data, *episodes, period=60):
    assert data.episode_lengths.tolist() == [len(episode) for episode in episodes]
    expected = pd.concat(episodes)[TAGS].to_numpy(np.float32)
    np.testing.assert_allclose(data.inputs(slice(None)), expected, rtol=1e-6)
    assert data.rate == (period and pytest.approx(1 / period, rel=2e-3))
