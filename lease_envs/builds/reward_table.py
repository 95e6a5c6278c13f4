"""A build's rewards as a table, keyed by the source's own episode and step numbers."""

from pathlib import Path

import numpy as np

from lease_envs.base.arrays import chunks
from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.tables import write_table
from lease_envs.builds.build import Build
from lease_envs.learning.policies.weighting import episode_weights


def reward_columns(build: Build) -> dict[str, np.ndarray]:
    data = build.states
    rewards = build.world.logged_rewards(data)
    episodes, steps = data.source_numbers(np.arange(len(data)))
    doubts = [build.reward.uncertainty(data.inputs(rows)) for rows in chunks(len(data), 1024)]
    weights = episode_weights(rewards, data, transform=build.settings.reward.reward_transform)
    files = data.numbering.files if data.numbering else None
    return {
        **({} if files is None else {"file": np.repeat(files, data.episode_lengths)}),
        "episode": episodes,
        "step": steps,
        "reward": rewards,
        "uncertainty": np.concatenate(doubts).astype(np.float32),
        "episode_weight": np.repeat(weights, data.episode_lengths),
    }


def _is_ours(path: Path) -> bool:
    """CSV names its columns at its start, and Parquet at its end."""
    with path.open("rb") as file:
        start = file.read(1000)
        file.seek(max(path.stat().st_size - 10_000, 0))
        return not start or b"episode_weight" in start + file.read()


def export_rewards(build: Build, path: Path) -> int:
    """Write Parquet or CSV, as the name ends, and return the number of rows."""
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise LeaseError(f"Cannot tell the format of {path}. End its name in .parquet or .csv.")
    location = build.manifest.get("location")
    target = path.resolve()
    inputs = [*(location["paths"] if location else ()), *build.manifest.get("label_files", ())]
    if any(
        target == Path(own) or (Path(own) in target.parents and target.exists()) for own in inputs
    ):
        raise LeaseError(f"{path} is among the build's logs or labels. Choose another name.")
    if path.is_file() and not _is_ours(path):
        raise LeaseError(f"{path} exists and is not a table of rewards. Choose another name.")
    if build.reward_doubt:
        warn(build.reward_doubt)
    write_table(path, reward_columns(build))
    return len(build.data)
