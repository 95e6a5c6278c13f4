"""The formats that can be read. A new one is a reader's file and a row here."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import h5py

from lease_envs.base.errors import LeaseError
from lease_envs.data import d4rl_layout, minari_reader
from lease_envs.data.lerobot_reader import read_lerobot
from lease_envs.data.log import Log, natural_order, refuse_lfs_pointer
from lease_envs.data.rlds_reader import read_rlds
from lease_envs.data.robomimic_reader import is_robomimic, read_robomimic
from lease_envs.data.table_reader import read_csv, read_parquet
from lease_envs.data.zarr_reader import is_zarr, read_zarr

Test = Callable[[Path], bool]


class Format(NamedTuple):
    name: str
    matches: Test
    read: Callable[[Path], Log]


def _holds(*names: str) -> Test:
    return lambda path: any((path / name).is_file() for name in names)


def _named(*suffixes: str) -> Test:
    return lambda path: path.suffix.lower() in suffixes and path.is_file()


def _is_hdf5(path: Path) -> bool:
    return _named(".hdf5", ".h5")(path) or h5py.is_hdf5(path)


def _read_minari(folder: Path) -> Log:
    return minari_reader.read_dataset(minari_reader.open_folder(folder))


FORMATS = (
    Format("LeRobot", _holds("meta/info.json"), read_lerobot),
    Format("Minari", _holds("data/metadata.json", "main_data.hdf5"), _read_minari),
    Format("RLDS", _holds("features.json"), read_rlds),
    Format("NPZ", _named(".npz"), d4rl_layout.read_npz),
    Format("Parquet", _named(".parquet", ".pq"), read_parquet),
    Format("CSV", _named(".csv", ".tsv", ".txt", ".dat"), read_csv),
    Format("robomimic", is_robomimic, read_robomimic),
    Format("HDF5", _is_hdf5, d4rl_layout.read_hdf5),
    Format("zarr", is_zarr, read_zarr),
)
"""The first that matches reads."""
_is_bag = _named(".bag", ".mcap", ".db3")


def find_format(path: Path) -> Format | None:
    if path.is_file():
        refuse_lfs_pointer(path)
    return next((format for format in FORMATS if format.matches(path)), None)


def sources_in(folder: Path) -> list[Path]:
    """The logs in a plain folder, in natural order. Text beside other logs is taken for notes."""
    paths = sorted((p for p in folder.iterdir() if p.name[0] not in "._"), key=natural_order)
    found = [path for path in paths if find_format(path)]
    return [path for path in found if path.suffix.lower() != ".txt"] or found


def unknown_format(path: Path) -> LeaseError:
    if _is_bag(path) or (path.is_dir() and any(map(_is_bag, path.iterdir()))):
        return LeaseError(
            f"{path} is a ROS bag, whose topics have no common steps. Export the topics that you "
            "need as one CSV or Parquet table, resampled to one rate (with PlotJuggler, or the "
            "rosbags package and pandas.merge_asof), and pass that."
        )
    return LeaseError(
        f"{path} is in an unknown format. These can be read, also several in a folder: "
        f"{', '.join(format.name for format in FORMATS)}. A table's name must end in .csv, .tsv, "
        ".txt or .parquet, and an NPZ file's in .npz."
    )
