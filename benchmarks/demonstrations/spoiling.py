"""Ways to spoil a demonstration, and a scripted person who rates the result.

An episode is [T, O + A]. The ways edit the recording, and no simulator replays it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

import lease_envs
from benchmarks.field.sets import Arrays
from lease_envs import Preferences, Transitions

Rng = np.random.Generator


@dataclass(frozen=True)
class Body:
    """Which columns of an episode are the hand's."""

    actions: list[int]
    hand: list[int]
    """Readings that follow the actions, one for each, or none."""
    sizes: np.ndarray
    """Each action's standard deviation."""

    def moved(self, episode: np.ndarray, offsets: np.ndarray, follows: float) -> np.ndarray:
        """`offsets` [T, A] are in standard deviations. The hand moves `follows` times as far."""
        episode = episode.copy()
        episode[:, self.actions] += offsets * self.sizes
        if self.hand:
            episode[1:, self.hand] += follows * offsets[:-1] * self.sizes
        return episode


def _at(episode: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Resample an episode by linear interpolation, except across the wrap of an angle."""
    before = episode[times.astype(int)]
    moves = episode[np.ceil(times).astype(int)] - before
    wraps = abs(moves) > 0.8 * np.ptp(episode, axis=0)
    return before + np.where(wraps, 0, moves) * (times % 1)[:, None]


def stall(episode: np.ndarray, body: Body, rng: Rng) -> np.ndarray:
    repeats = np.ones(len(episode), int)
    repeats[rng.choice(len(episode), 2)] = rng.uniform(0.1, 0.25, 2) * len(episode)
    return np.repeat(episode, repeats, axis=0)


def shake(episode: np.ndarray, body: Body, rng: Rng) -> np.ndarray:
    tremor = rng.normal(0, rng.uniform(0.05, 0.15), (len(episode), len(body.actions)))
    return body.moved(episode, tremor, 0.4)


def wander(episode: np.ndarray, body: Body, rng: Rng) -> np.ndarray:
    """A smooth excursion from one step and back to it."""
    steps = int(rng.uniform(0.3, 0.6) * len(episode))
    phases = np.linspace(0, np.pi, steps)[:, None]
    offsets = sum(rng.normal(0, 0.6, len(body.actions)) * np.sin(k * phases) for k in (1, 2, 3))
    at = rng.integers(len(episode))
    excursion = body.moved(np.tile(episode[at], (steps, 1)), offsets * np.sin(phases), 1)
    return np.vstack([episode[:at], excursion, episode[at:]])


def slow(episode: np.ndarray, body: Body, rng: Rng) -> np.ndarray:
    return _at(episode, np.arange(0, len(episode) - 1, rng.uniform(0.4, 0.6)))


def stop_early(episode: np.ndarray, body: Body, rng: Rng) -> np.ndarray:
    return episode[: int(rng.uniform(0.3, 0.6) * len(episode))]


def backtrack(episode: np.ndarray, body: Body, rng: Rng) -> np.ndarray:
    """A stretch is undone, and done again."""
    end = int(rng.uniform(0.5, 0.9) * len(episode))
    stretch = episode[end - len(episode) // 3 : end]
    return np.vstack([episode[:end], stretch[::-1], stretch, episode[end:]])


def drop_frames(episode: np.ndarray, body: Body, rng: Rng) -> np.ndarray:
    lost = rng.integers(1, len(episode) - 8, (4, 1)) + np.arange(6)
    return np.delete(episode, lost.ravel(), axis=0)


def lag(episode: np.ndarray, body: Body, rng: Rng) -> np.ndarray:
    """The actions are logged late."""
    late = episode.copy()
    rows = np.maximum(np.arange(len(episode)) - rng.integers(4, 8), 0)
    late[:, body.actions] = episode[rows][:, body.actions]
    return late


def stick(episode: np.ndarray, body: Body, rng: Rng) -> np.ndarray:
    """The controller's link passes only one action in a few."""
    stuck = episode.copy()
    every = rng.integers(4, 8)
    stuck[:, body.actions] = episode[np.arange(len(episode)) // every * every][:, body.actions]
    return stuck


def sway(episode: np.ndarray, body: Body, rng: Rng) -> np.ndarray:
    phases = np.arange(len(episode))[:, None] + rng.uniform(0, 10, len(body.actions))
    return body.moved(episode, 0.25 * np.sin(phases * rng.uniform(0.5, 0.9)), 0.8)


Way = Callable[[np.ndarray, Body, Rng], np.ndarray]
TUNED_ON: dict[str, Way] = {way.__name__: way for way in (stall, shake, wander, slow, stop_early)}
UNSEEN: dict[str, Way] = {way.__name__: way for way in (backtrack, drop_frames, lag, stick, sway)}


@dataclass(frozen=True)
class Spoiled:
    arrays: Arrays
    ways: np.ndarray
    """[E]: the name of the way in which each episode is spoiled, or an empty one."""
    stars: np.ndarray
    """[E]: 4 or 5 if it is unspoiled, and 1 or 2 if not. One in ten is off by a star."""

    @property
    def data(self) -> Transitions:
        return lease_envs.load_dataset(self.arrays)

    def ratings(self, data: Transitions, episodes: np.ndarray) -> Preferences:
        starts = data.episode_starts[episodes]
        return Preferences.from_grades(starts, data.episode_lengths[episodes], self.stars[episodes])


def as_arrays(episodes: list[np.ndarray], readings: int) -> Arrays:
    steps = np.vstack(episodes, dtype=np.float32)
    ends = np.cumsum([len(episode) for episode in episodes]) - 1
    return {
        "observations": steps[:, :readings],
        "actions": steps[:, readings:],
        "timeouts": np.isin(np.arange(len(steps)), ends),
    }


def spoil(
    data: Transitions, hand: list[int], ways: Mapping[str, Way], share: float, rng: Rng
) -> Spoiled:
    episodes = np.split(data.inputs(slice(None)), data.episode_starts[1:])
    readings = data.observations.shape[1]
    body = Body([*range(readings, episodes[0].shape[1])], hand, data.actions.std(axis=0))
    names = np.full(len(episodes), "", object)
    chosen = rng.permutation(len(episodes))[: round(share * len(episodes))]
    names[chosen] = np.resize([*ways], len(chosen))
    for episode in chosen:
        episodes[episode] = ways[names[episode]](episodes[episode], body, rng)
    stars = np.where(names == "", 4, 1) + rng.integers(2, size=len(names))
    slips = rng.choice([-1, 0, 1], len(names), p=[0.05, 0.9, 0.05])
    return Spoiled(as_arrays(episodes, readings), names, (stars + slips).clip(1, 5))
