"""The formats that can be read. A new one is a reader's file and a row here."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import h5py

from lease_envs.base.errors import LeaseError
from lease_envs.data.options import ReadOptions
from lease_envs.data.readers import arrays, minari
from lease_envs.data.readers.lerobot import read_lerobot
from lease_envs.data.readers.log import Log, natural_order, refuse_lfs_pointer
from lease_envs.data.readers.rlds import read_rlds
from lease_envs.data.readers.robomimic import is_robomimic, read_robomimic
from lease_envs.data.readers.tables import read_parquet
from lease_envs.data.readers.text_table import read_csv
from lease_envs.data.readers.zarr import is_zarr, read_zarr

Reader = Callable[[Path, ReadOptions], Log]
Test = Callable[[Path], bool]


class Format(NamedTuple):
    name: str
    matches: Test
    read: Reader


def _holds(*names: str) -> Test:
    return lambda path: any((path / name).is_file() for name in names)


def _named(*suffixes: str) -> Test:
    return lambda path: path.suffix.lower() in suffixes and path.is_file()


def _is_hdf5(path: Path) -> bool:
    return _named(".hdf5", ".h5")(path) or h5py.is_hdf5(path)


def _read_minari(folder: Path) -> Log:
    return minari.read_dataset(minari.open_folder(folder))


def _by_path(read: Callable[[Path], Log]) -> Reader:
    """Adapt a reader that needs only the path. A text table's also needs the names asked for."""
    return lambda path, _: read(path)


FORMATS = (
    Format("LeRobot", _holds("meta/info.json"), _by_path(read_lerobot)),
    Format("Minari", _holds("data/metadata.json", "main_data.hdf5"), _by_path(_read_minari)),
    Format("RLDS", _holds("features.json"), _by_path(read_rlds)),
    Format("NPZ", _named(".npz"), _by_path(arrays.read_npz)),
    Format("Parquet", _named(".parquet", ".pq"), _by_path(read_parquet)),
    Format("CSV", _named(".csv", ".tsv", ".txt", ".dat"), read_csv),
    Format("robomimic", is_robomimic, _by_path(read_robomimic)),
    Format("HDF5", _is_hdf5, _by_path(arrays.read_hdf5)),
    Format("zarr", is_zarr, _by_path(read_zarr)),
)
"""A source is read by the first format that matches it."""
_is_bag = _named(".bag", ".mcap", ".db3")


def find_format(path: Path) -> Format | None:
    if path.is_file():
        refuse_lfs_pointer(path)
    return next((format for format in FORMATS if format.matches(path)), None)


def sources_in(folder: Path) -> list[Path]:
    """List the logs in a plain folder, in natural order. Text files beside other logs are
    ignored."""
    paths = sorted((p for p in folder.iterdir() if p.name[0] not in "._"), key=natural_order)
    found = [path for path in paths if find_format(path)]
    return [path for path in found if path.suffix.lower() != ".txt"] or found


def unknown_format(path: Path) -> LeaseError:
    if _named(".zip")(path) and not zipfile.is_zipfile(path):
        return LeaseError(f"{path} is a truncated or damaged zip file. Copy or download it again.")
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
