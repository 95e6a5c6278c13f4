"""Demonstrations of a hand that reaches for the origin. Every fourth has a fault."""

import numpy as np
import pandas as pd

from lease_envs import Preferences

FAULTS = ("stall", "shake", "wander", "slow", "short")
STALL = slice(15, 35)


def fault(episode):
    return FAULTS[episode // 4 % len(FAULTS)] if episode % 4 == 0 else ""


def reach(rng, kind):
    """Places and the places asked for, [T, 4]."""
    steps = int(rng.uniform(36, 44) * (2 if kind == "slow" else 1))
    way = np.linspace(1, 0, steps)[:, None]
    bend = np.sin(np.pi * way) * rng.normal(0, 1, 2)
    targets = way * rng.uniform(8, 12, 2) + bend
    if kind == "stall":
        targets = np.insert(targets, [STALL.start] * 20, targets[STALL.start], axis=0)
    elif kind == "shake":
        targets = targets + rng.normal(0, 0.3, targets.shape)
    elif kind == "wander":
        targets = targets + np.sin(2 * np.pi * way) * [6, -6]
    elif kind == "short":
        targets = targets[: steps // 2]
    return np.hstack([np.vstack([targets[:1], targets[:-1]]), targets])


def episodes(count, faults=True):
    rng = np.random.default_rng(0)
    return [reach(rng, fault(episode) * faults) for episode in range(count)]


def arrays(count, faults=True):
    every = episodes(count, faults)
    steps = np.vstack(every)
    last = np.isin(np.arange(len(steps)) + 1, np.cumsum([*map(len, every)]))
    return {"observations": steps[:, :2], "actions": steps[:, 2:], "timeouts": last}


def table(names):
    frames = (
        pd.DataFrame(steps, columns=["x", "y", "to_x", "to_y"]) for steps in episodes(len(names))
    )
    return pd.concat(frame.assign(take=name) for frame, name in zip(frames, names, strict=True))


def ratings(data, count, stars=None):
    """Of the first episodes. By default 1 for a fault, and else 5."""
    stars = [1 if fault(episode) else 5 for episode in range(count)] if stars is None else stars
    return Preferences.from_grades(
        data.episode_starts[:count], data.episode_lengths[:count], np.array(stars)
    )
