"""One door for every kind of dataset."""

import glob
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from minari import MinariDataset

from lease_envs.base.errors import LeaseError
from lease_envs.data import d4rl_layout, formats, minari_reader, table_reader
from lease_envs.data.actions import as_choices, within_limits
from lease_envs.data.assembly import assemble, join
from lease_envs.data.checks import check_finite, warn_of_sentinels
from lease_envs.data.episodes import cut
from lease_envs.data.log import natural_order
from lease_envs.data.options import ReadOptions
from lease_envs.data.transitions import Transitions, check_size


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
_UNREADABLE = (
    OSError,
    ValueError,
    KeyError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


def load_dataset(
    dataset: DatasetLike, options: ReadOptions | None = None, **changes: object
) -> Transitions:
    """Read and check logged episodes.

    `dataset` is a file or folder in one of the known formats, a Minari id or dataset, a data
    frame, a dict of arrays, or several of these: a list, a folder or a path with wildcards.
    Each field of `ReadOptions` is also a keyword, as in `observations=["Temperature*"]`.
    """
    options = (options or ReadOptions()).updated(**changes)
    if isinstance(dataset, Transitions):
        data = dataset
        if options.observations or options.actions or options.episode or options.time:
            raise LeaseError(
                "These transitions are already read. Choose columns when loading them."
            )
        check_finite(data)
        if options.action_low or options.action_high or options.action_type:
            data = data if data.discrete else _settle_actions(data, options)
    else:
        sources = _sources(dataset)
        data = _read_all(sources, options)
        check_finite(data)
        if not _is_discrete(data, options):
            data = _named(data, options, "action")
        warn_of_sentinels(data := _named(data, options, "observation"))
        data = _settle_actions(data, options)
        if data.discrete and isinstance(sources[0], MinariDataset):
            choices = minari_reader.description(sources[0]).get("action_names")
            data = replace(data, action_names=choices or data.action_names)
    data = _named(_named(data, options, "observation"), options, "action")
    data = replace(data, rate=options.rate) if options.rate else data
    return cut(data, options.episode_length) if options.episode_length else data


def _named(data: Transitions, options: ReadOptions, kind: str) -> Transitions:
    names, present = getattr(options, f"{kind}_names"), getattr(data, f"{kind}_names")
    if names and (len(names) != len(present) or len(set(names)) != len(names)):
        raise LeaseError(
            f"--{kind}-names gives {len(set(names))} different names for {len(present)} values. "
            "Give one for each, in order."
        )
    return replace(data, **{f"{kind}_names": names}) if names else data


def _is_discrete(data: Transitions, options: ReadOptions) -> bool:
    return options.action_type == "discrete" if options.action_type else data.discrete


def _settle_actions(data: Transitions, options: ReadOptions) -> Transitions:
    high = np.array(options.action_high or data.action_high)
    if not _is_discrete(data, options):
        return within_limits(
            replace(data, discrete=False), options.action_low or data.action_low, high
        )
    return as_choices(data, int(high[0]) + 1 if np.isfinite(high[0]) else len(options.action_names))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise LeaseError(f"Cannot read {path} ({error}). Check its permissions.") from error
    except _UNREADABLE as error:
        raise LeaseError(
            f"Cannot read {path}: it is truncated or damaged ({error}). Copy or save it again."
        ) from error


def _sources(dataset: DatasetLike) -> list[Any]:
    """Each single source: a path in a known format, or something in memory."""
    if isinstance(dataset, list | tuple):
        return [source for part in dataset for source in _sources(part)]
    if not isinstance(dataset, str | PathLike):
        return [dataset]
    if (path := Path(dataset).expanduser()).exists():
        with _explained(path):
            if format := formats.find_format(path):
                return [minari_reader.open_folder(path) if format.name == "Minari" else path]
            if path.is_dir() and (found := formats.sources_in(path)):
                return found
        raise formats.unknown_format(path)
    if isinstance(dataset, str) and minari_reader.is_minari_id(dataset):
        return [minari_reader.open_id(dataset)]
    if matches := _matches(path):
        return _sources(matches)
    raise LeaseError(
        f"There is no file or folder {path}, and it is not a Minari id either (an id ends in a "
        "version, as in D4RL/door/human-v2). Check the spelling."
    )


def _matches(pattern: Path) -> list[Path]:
    return sorted(map(Path, glob.glob(str(pattern), recursive=True)), key=natural_order)


def source_paths(dataset: DatasetLike) -> list[Path]:
    """The absolute paths from which a loaded dataset can be read again, or none."""
    if isinstance(dataset, list | tuple):
        parts = [source_paths(part) for part in dataset]
        return [path for part in parts for path in part] if all(parts) else []
    if not isinstance(dataset, str | PathLike):
        return []
    if (path := Path(dataset).expanduser()).exists():
        return [path.resolve()]
    if isinstance(dataset, str) and minari_reader.is_minari_id(dataset):
        return [minari_reader.folder_of(dataset).resolve()]
    return [match.resolve() for match in _matches(path)]


def _read(source: Any, options: ReadOptions) -> Transitions:
    if isinstance(source, Path):
        with _explained(source):
            format = formats.find_format(source)
            assert format is not None
            data = assemble(format.read(source), options)
        return replace(data, file=source) if source.is_file() else data
    if isinstance(source, MinariDataset):
        return assemble(minari_reader.read_dataset(source), options)
    if isinstance(source, Mapping):
        return assemble(d4rl_layout.read_mapping(source), options)
    if hasattr(source, "__arrow_c_stream__"):
        return assemble(table_reader.read_frame(source), options)
    raise LeaseError(
        f"A {type(source).__name__} is not a dataset. Pass a path, a Minari id, a data frame, a "
        "dict of arrays with D4RL's keys, or a list of these."
    )


def _read_all(sources: list[Any], options: ReadOptions) -> Transitions:
    if not sources:
        raise LeaseError("The dataset is empty. Pass one with at least one episode of steps.")
    if len(sources) == 1:
        return _read(sources[0], options)
    paths = [source.resolve() for source in sources if isinstance(source, Path)]
    if len(set(paths)) < len(paths):
        raise LeaseError(f"{max(paths, key=paths.count)} is given twice. Name each file once.")
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    parts, steps = {}, 0
    for place, source in enumerate(sources):
        name = (
            os.path.relpath(source.resolve(), root) if isinstance(source, Path) else f"part {place}"
        )
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                parts[name] = part = _read(source, options)
        except LeaseError as error:
            raise LeaseError(f"{name}: {error}") from error
        for warning in caught or ():
            warnings.warn(f"{name}: {warning.message}", warning.category, stacklevel=2)
        check_size(steps := steps + len(part), part.observations.shape[1], part.actions.shape[1])
    return join(parts)


def load_with_rewards(dataset: DatasetLike) -> tuple[Transitions, np.ndarray]:
    data = load_dataset(dataset)
    if data.rewards is None:
        raise LeaseError(
            "The dataset has no rewards. Run `lease build NAME` on it, then pass lease/NAME-v0."
        )
    return data, data.rewards
