"""A robot small enough to learn in a second, in awkward units, and ways to store its logs."""

from dataclasses import replace

import h5py
import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.storage import get_dataset_path

TINY = {
    "dynamics_steps": 300,
    "dynamics_width": 32,
    "dynamics_depth": 2,
    "dynamics_batch_size": 64,
    "dynamics_learning_rate": 1e-2,
    "generated_pairs": 200,
    "cloning_steps": 50,
    "folds": 0,
    "segment_length": 10,
    "reward_width": 32,
    "reward_learning_rate": 3e-3,
    "reward_steps": 100,
    "refit_steps": 5,
    "termination_steps": 600,
}
QUICK = TINY | {
    "refinement": "fewer",
    "structure": "stated",
    "dynamics_steps": 60,
    "termination_steps": 40,
}
"""For tests that need no good model, and no search for roles."""
PAPER = TINY | {"model": "paper", "min_confidence": 0.6, "max_uncertainty": 0.3}
CLIFF = 1003.0
HEADER = "first_episode,first_start,second_episode,second_start,length,preferred"


def flags(settings):
    return [word for k, v in settings.items() for word in ("--" + k.replace("_", "-"), str(v))]


def step(observations, actions):
    """A point near (1000, 1000), pushed by actions in [0, 5]."""
    return observations + 0.1 * (actions - 2.5)


def true_reward(observations, actions):
    return observations[:, 1] - 1000


def logs(episodes=40, length=40, seed=0, cliff=np.inf):
    """D4RL's arrays. An episode terminates once the first coordinate passes `cliff`."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(episodes):
        state, lean = np.float32(1000 + rng.normal(0, 0.5, 2)), rng.uniform(1, 4, 2)
        for t in range(length):
            action = np.float32(np.clip(rng.normal(lean, 1), 0, 5))
            successor = step(state, action)
            ended = successor[0] > cliff
            rows.append((state, action, successor, ended, t == length - 1 and not ended))
            state = successor
            if ended:
                break
    keys = ("observations", "actions", "next_observations", "terminals", "timeouts")
    arrays = dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))
    return arrays | {"rewards": true_reward(arrays["observations"], arrays["actions"])}


def named(data, readings=(), actions=()):
    return replace(data, channels=data.channels.renamed(readings, actions))


def without(arrays, *keys):
    return {key: value for key, value in arrays.items() if key not in keys}


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def episodes_of(arrays):
    ends = np.flatnonzero(arrays["terminals"] | arrays["timeouts"]) + 1
    for start, end in zip([0, *ends[:-1]], ends, strict=True):
        last = arrays["next_observations"][end - 1]
        yield {
            "observations": np.vstack([arrays["observations"][start:end], last]),
            "actions": arrays["actions"][start:end],
            "rewards": arrays["rewards"][start:end],
            "terminations": arrays["terminals"][start:end],
            "truncations": arrays["timeouts"][start:end],
        }


def write_minari(name, episodes, observation_space=None, action_space=None, spec=None, **metadata):
    folder = get_dataset_path(name)
    folder.mkdir(parents=True)
    observation_space = observation_space or spaces.Box(-np.inf, np.inf, (2,))
    storage = MinariStorage.new(
        folder / "data", observation_space, action_space or spaces.Box(0, 5, (2,)), spec
    )
    storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__, **metadata})
    storage.update_episodes(EpisodeBuffer(**episode) for episode in episodes)
    return name


def write_labels(path, arrays, count=60, length=10, seed=0, reverse=False):
    """Scripted labels, worked out here and not by the product's teacher."""
    rng, episodes, lines = np.random.default_rng(seed), list(episodes_of(arrays)), [HEADER]
    long_enough = [i for i, episode in enumerate(episodes) if len(episode["rewards"]) >= length]
    for _ in range(count):
        cells, returns = [], []
        for index in rng.choice(long_enough, 2):
            start = rng.integers(len(episodes[index]["rewards"]) - length + 1)
            cells += [index, start]
            returns.append(episodes[index]["rewards"][start : start + length].sum())
        word = "first" if (returns[0] > returns[1]) != reverse else "second"
        lines.append(",".join(map(str, [*cells, length, word])))
    path.write_text("\n".join(lines) + "\n")
    return path
