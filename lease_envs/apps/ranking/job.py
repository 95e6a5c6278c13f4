"""From logs and labels to a ranking and its files."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from lease_envs.apps.ranking import files
from lease_envs.base.errors import LeaseError, warn
from lease_envs.builds.build import Build
from lease_envs.data.loading import DatasetLike, load_dataset, source_paths
from lease_envs.data.options import ReadOptions
from lease_envs.data.roles.finding import find_roles
from lease_envs.feedback.loading import LabelPaths, label_paths, load_preferences
from lease_envs.feedback.pairs import Preferences
from lease_envs.learning.ranking.ranking import Ranking, rank_episodes
from lease_envs.learning.ranking.watching import watched


def rank(
    dataset: DatasetLike | Build,
    labels: LabelPaths | Preferences | None = None,
    output: str | PathLike[str] | None = None,
    *,
    watch: str | None = None,
    share: float | None = None,
    seed: int = 0,
    read: ReadOptions | None = None,
    **reading: object,
) -> Ranking:
    """Score every episode, and say which to keep. With `output`, write what `lease rank` does.

    A `Build` brings its own labels. `read`, or its fields as keywords, say how logs are read.
    """
    if seed < 0 or not (share is None or 0 < share <= 1):
        raise LeaseError("Pass a --share above 0 and up to 1, and a --seed of 0 or more.")
    if isinstance(dataset, Build):
        labels = dataset.preferences if labels is None else labels
        dataset = dataset.data
    if labels is None:
        raise LeaseError("Pass labels. `lease label --mode episodes` collects ratings.")
    sources = source_paths(dataset)
    folder = None if output is None else Path(output).expanduser()
    if folder is not None:
        label_files = [] if isinstance(labels, Preferences) else label_paths(labels)
        files.check_output(folder, [*sources, *label_files])

    data = load_dataset(dataset, read, **reading)
    given = labels.on(data) if isinstance(labels, Preferences) else load_preferences(labels, data)
    data = find_roles(data)
    ranking = replace(rank_episodes(watched(data, watch), given, seed, share), data=data)
    if folder is not None:
        files.write(ranking, folder, sources, watch)
    if ranking.doubt:
        warn(ranking.doubt)
    return ranking
