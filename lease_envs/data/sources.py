"""Listing the sources that a dataset consists of, and opening each with its format's reader."""

import glob
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import pyarrow as pa
from minari import MinariDataset

from lease_envs.base.errors import LeaseError
from lease_envs.data.options import ReadOptions
from lease_envs.data.readers import arrays, formats, minari, tables
from lease_envs.data.readers.log import Log, natural_order
from lease_envs.data.transitions import Transitions

_DAMAGED = (
    OSError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    json.JSONDecodeError,
    pa.ArrowInvalid,
)
"""What the formats' libraries raise for bytes that they cannot parse."""


class DataFrame(Protocol):
    def __arrow_c_stream__(self) -> object: ...


DatasetLike: TypeAlias = (
    str
    | PathLike[str]
    | Mapping[str, Any]
    | MinariDataset
    | DataFrame
    | Transitions
    | Sequence["DatasetLike"]
)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise LeaseError(f"Cannot read {path} ({error}). Check its permissions.") from error
    except _DAMAGED as error:
        raise LeaseError(
            f"Cannot read {path}: it is truncated or damaged ({error}). Copy or save it again."
        ) from error
    except (KeyError, ValueError, RuntimeError) as error:
        raise LeaseError(
            f"Cannot read {path}: its content is not what its format prescribes "
            f"({type(error).__name__}: {error}). Write it again with the program that made it."
        ) from error


def list_sources(dataset: DatasetLike) -> list[Any]:
    """List the single sources: each a path in a known format, or an object in memory."""
    if isinstance(dataset, list | tuple):
        return [source for part in dataset for source in list_sources(part)]
    if not isinstance(dataset, str | PathLike):
        return [dataset]
    if (path := Path(dataset).expanduser()).exists():
        with _explained(path):
            if format := formats.find_format(path):
                return [minari.open_folder(path) if format.name == "Minari" else path]
            if path.is_dir() and (found := formats.sources_in(path)):
                return found
        raise formats.unknown_format(path)
    if isinstance(dataset, str) and minari.is_minari_id(dataset):
        return [minari.open_id(dataset)]
    if matches := _matches(path):
        return list_sources(matches)
    raise LeaseError(
        f"There is no file or folder {path}, and it is not a Minari id either (an id ends in a "
        "version, as in D4RL/door/human-v2). Check the spelling."
    )


def _matches(pattern: Path) -> list[Path]:
    return sorted(map(Path, glob.glob(str(pattern), recursive=True)), key=natural_order)


def source_paths(dataset: DatasetLike) -> list[Path]:
    """List the absolute paths from which a dataset can be read again. Data in memory has none."""
    if isinstance(dataset, list | tuple):
        parts = [source_paths(part) for part in dataset]
        return [path for part in parts for path in part] if all(parts) else []
    if not isinstance(dataset, str | PathLike):
        return []
    if (path := Path(dataset).expanduser()).exists():
        return [path.resolve()]
    if isinstance(dataset, str) and minari.is_minari_id(dataset):
        return [minari.folder_of(dataset).resolve()]
    return [match.resolve() for match in _matches(path)]


def open_source(source: Any, options: ReadOptions) -> Log:
    if isinstance(source, Path):
        with _explained(source):
            format = formats.find_format(source)
            assert format is not None
            log = format.read(source, options)
        return replace(log, read=_explained(source)(log.read))
    if isinstance(source, MinariDataset):
        return minari.read_dataset(source)
    if isinstance(source, Mapping):
        return arrays.read_mapping(source)
    if hasattr(source, "__arrow_c_stream__"):
        return tables.read_frame(source)
    raise LeaseError(
        f"A {type(source).__name__} is not a dataset. Pass a path, a Minari id, a data frame, a "
        "dict of arrays with D4RL's keys, or a list of these."
    )
