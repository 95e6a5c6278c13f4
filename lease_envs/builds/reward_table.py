"""A build's rewards as a table, keyed by the source's own episode and step numbers."""

import csv
import io
from pathlib import Path

import numpy as np

from lease_envs.base.arrays import chunks
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import draft_file
from lease_envs.builds.build import Build
from lease_envs.data.arrow import arrow
from lease_envs.learning.weighting import episode_weights


def reward_columns(build: Build) -> dict[str, np.ndarray]:
    data, reward = build.data, build.reward
    rewards = reward(data.observations, data.actions)
    episodes, steps = data.source_numbers(np.arange(len(data)))
    doubts = [reward.uncertainty(data.inputs(rows)) for rows in chunks(len(data), 1024)]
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


def _cells(values: np.ndarray) -> list[str]:
    cells = values.astype(str).tolist()
    if values.dtype.kind != "U":
        return cells
    # A spreadsheet would run a name such as =A1 as a formula.
    return ["'" * cell.startswith(tuple("=+-@\t\r")) + cell for cell in cells]


def export_rewards(build: Build, path: Path) -> int:
    """Write Parquet or CSV, as the name ends, and return the number of rows."""
    if (suffix := path.suffix.lower()) not in (".csv", ".parquet"):
        raise LeaseError(f"Cannot tell the format of {path}. End its name in .parquet or .csv.")
    location, target = build.manifest.get("location"), path.resolve()
    inputs = [*(location["paths"] if location else ()), *build.manifest.get("label_files", ())]
    if any(
        target == Path(own) or (Path(own) in target.parents and target.exists()) for own in inputs
    ):
        raise LeaseError(f"{path} is among the build's logs or labels. Choose another name.")
    columns = reward_columns(build)
    with draft_file(path) as file:
        if suffix == ".parquet":
            arrow("parquet").write_table(arrow().table(columns), file)
        else:
            text = io.TextIOWrapper(file, "utf-8", newline="")
            writer = csv.writer(text)
            writer.writerow(columns)
            for rows in chunks(len(build.data)):
                writer.writerows(zip(*(_cells(c[rows]) for c in columns.values()), strict=True))
            text.detach()
    return len(build.data)
