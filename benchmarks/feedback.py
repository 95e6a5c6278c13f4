"""What each kind of feedback teaches for the same number of steps watched. A rerun skips what is
finished.

    python -m benchmarks.feedback

The labeller is scripted, and writes label files. It sees a clip's mean reward through noise, the
same for every kind. Rewards are scored on 1,000 fresh pairs of 50 steps with exact labels.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import tyro

from benchmarks.records import RESULTS, Results, Row, read_entries
from lease_envs import TASKS, Preferences, Transitions, fit_reward, load_preferences, load_task_data

BUNDLED = [name for name, task in TASKS.items() if task.bundled_policies]
LENGTH = 50
RANKED = 5
SEEDS = 3
NOISE = 0.2
"""In standard deviations of the mean rewards of all clips of that kind."""
PAIRS = "first_episode,first_start,first_length,second_episode,second_start,second_length,preferred"
KINDS = {
    "clips/pairs": "Pairs of clips",
    "clips/ratings": "Ratings of clips",
    "clips/rankings": f"Rankings of {RANKED} clips",
    "episodes/pairs": "Pairs of episodes",
    "episodes/ratings": "Ratings of episodes",
    "episodes/success": "Success flags of episodes",
}
CASES = [(kind, 2000) for kind in KINDS if "clips" in kind] + [(kind, 10_000) for kind in KINDS]
RATERS = {"mean": "mean reward", "return": "return"}
data_of = cache(load_task_data)


def labels_from(header: str, rows: Iterable[Sequence[object]], data: Transitions) -> Preferences:
    with tempfile.TemporaryDirectory() as folder:
        lines = [header, *(",".join(map(str, row)) for row in rows)]
        (path := Path(folder, "labels.csv")).write_text("\n".join(lines))
        return load_preferences(path, data)


def random_clips(data: Transitions, count: int, rng: np.random.Generator) -> np.ndarray:
    """[count, 3]: episode, start and length."""
    room = np.maximum(data.episode_lengths - LENGTH + 1, 0)
    episodes = rng.choice(len(room), count, p=room / room.sum())
    return np.column_stack([episodes, rng.integers(room[episodes]), np.full(count, LENGTH)])


def shuffled_episodes(data: Transitions, rng: np.random.Generator) -> np.ndarray:
    episodes = rng.permutation(len(data.episode_lengths))
    return np.column_stack([episodes, 0 * episodes, data.episode_lengths[episodes]])


def returns(data: Transitions, clips: np.ndarray, rewards: np.ndarray | None = None) -> np.ndarray:
    rewards = data.rewards if rewards is None else rewards
    assert rewards is not None
    totals = np.r_[0, rewards.cumsum(dtype=float)]
    starts = data.episode_starts[clips[:, 0]] + clips[:, 1]
    return totals[starts + clips[:, 2]] - totals[starts]


def stars(values: np.ndarray) -> np.ndarray:
    """From 1 to 5, a fifth of the clips each."""
    return 1 + 5 * values.argsort().argsort() // len(values)


def watched(data: Transitions, kind: str, steps: int, rng: np.random.Generator) -> Preferences:
    what, form = kind.split("/")
    clips = random_clips(data, 1000, rng) if what == "clips" else shuffled_episodes(data, rng)
    means = returns(data, clips) / clips[:, 2]
    count = int(np.searchsorted(clips[:, 2].cumsum(), steps, side="right"))
    clips = clips[:count]
    seen = (means + rng.normal(0, NOISE * means.std(), len(means)))[:count]
    if form == "pairs":
        words = np.where(seen[: count - 1 : 2] > seen[1::2], "first", "second")
        pairs = zip(clips[::2], clips[1::2], words, strict=False)
        return labels_from(PAIRS, ([*a, *b, word] for a, b, word in pairs), data)
    header, answers = {
        "ratings": ("rating", [stars(seen)]),
        "success": ("success", [seen > np.median(seen)]),
        "rankings": ("ranking,rank", [np.arange(count) // RANKED, (-seen).argsort().argsort() + 1]),
    }[form]
    rows = np.column_stack([clips, *answers]).tolist()
    return labels_from(f"episode,start,length,{header}", rows, data)


def thirty_ratings(data: Transitions, rater: str, rng: np.random.Generator) -> Preferences:
    """Of whole episodes. Six are off by a star."""
    episodes = shuffled_episodes(data, rng)[:30]
    given = stars(returns(data, episodes) / (episodes[:, 2] if rater == "mean" else 1))
    slips = np.select([given == 1, given == 5], [1, -1], rng.choice([-1, 1], 30))
    given += slips * (rng.permutation(30) < 6)
    return labels_from("episode,rating", zip(episodes[:, 0], given, strict=True), data)


def accuracy(data: Transitions, labels: Preferences, seed: int) -> float:
    learned = fit_reward(data, labels, seed)(data.observations, data.actions)
    clips = random_clips(data, 2000, np.random.default_rng([seed, 1]))
    true, found = (np.diff(returns(data, clips, r).reshape(-1, 2)) > 0 for r in (None, learned))
    return float((true == found).mean())


def _mean(case: str, task: str) -> float:
    entries = read_entries("feedback")
    return float(np.mean([entries[f"{case}/{task}/{seed}"]["accuracy"] for seed in range(SEEDS)]))


def _cells(case: str) -> list[str]:
    means = [_mean(case, task) for task in BUNDLED]
    return [f"{mean:.2f}" for mean in (*means, np.mean(means))]


def kinds() -> Iterator[Row]:
    yield "Feedback", "Steps watched", *BUNDLED, "Mean"
    for kind, steps in CASES:
        yield KINDS[kind], f"{steps:,}", *_cells(f"{kind}/{steps}")


def rated_episodes() -> Iterator[Row]:
    yield "30 episodes rated by", *BUNDLED, "Mean"
    for rater, title in RATERS.items():
        yield title, *_cells(f"thirty/{rater}")


def main(output: Path = RESULTS) -> None:
    results = Results("feedback", output)
    cases = [*(("thirty", rater) for rater in RATERS), *CASES]
    for task, (kind, detail), seed in product(BUNDLED, cases, range(SEEDS)):
        if (key := f"{kind}/{detail}/{task}/{seed}") not in results:
            data = data_of(task)
            rng = np.random.default_rng(seed)
            if kind == "thirty":
                labels = thirty_ratings(data, str(detail), rng)
            else:
                labels = watched(data, kind, int(str(detail)), rng)
            found = accuracy(data, labels, seed)
            results.add(key, accuracy=found, labels=len(labels), data=data.fingerprint[:12])


if __name__ == "__main__":
    tyro.cli(main)
