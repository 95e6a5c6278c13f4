"""Reading newer logs as a build read its own."""

from collections.abc import Mapping

from lease_envs.builds.build import Build
from lease_envs.data.extending import load_like
from lease_envs.data.loading import DatasetLike
from lease_envs.data.options import ReadOptions
from lease_envs.data.transitions import Transitions

_OF_COLUMNS = {"observations", "actions", "episode", "time", "time_format", "where", "tag", "value"}
_NAMES = {"observation_names", "action_names"}


def stored_options(build: Build) -> ReadOptions:
    """Format 1 kept them only for logs that came from a path."""
    manifest = build.manifest
    located = manifest["location"]["options"] if "location" in manifest else {}
    return ReadOptions().updated(**manifest.get("read", located))


def read_new_logs(build: Build, dataset: DatasetLike, read: ReadOptions) -> Transitions:
    """What `read` gives takes the place of the build's own option."""
    unfit: set[str] = set()
    if isinstance(dataset, Transitions):
        unfit = _OF_COLUMNS | _NAMES
    elif isinstance(dataset, Mapping) and "observations" in dataset:
        unfit = set() if build.data.format == "arrays" else _OF_COLUMNS
    options = {name: v for name, v in stored_options(build).given().items() if name not in unfit}
    return load_like(build.data, dataset, ReadOptions().updated(**options | read.given()))
