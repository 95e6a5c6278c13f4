"""Opening a stored build by its name."""

from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import Build, find_build, read_build
from lease_envs.tasks.table import TASKS


def open_build(name: str, fingerprint: str | None = None) -> Build:
    """The build `name`. A task is first built and exported, as far as that has not happened."""
    if name in TASKS:  # Minari and torch are slow to import.
        from lease_envs.builds.export import dataset_exists, export_dataset

        if (built := find_build(name)) is None:
            from lease_envs.builds.pipeline import build

            build(name)
        elif not dataset_exists(name):
            export_dataset(built)
    found = read_build(name)
    if fingerprint not in (None, found.fingerprint):
        raise LeaseError(
            f"This dataset came from another build than the one now named {name}: their "
            f"fingerprints differ. Run `lease export {name}` to write the current one's."
        )
    return found
