"""Loading logs, in any supported format, as validated `Transitions`."""

import glob
import json
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyarrow as pa
from minari import MinariDataset

from lease_envs.base.errors import LeaseError
from lease_envs.data.assembly.actions import as_choices, settle_actions, with_stated_limits
from lease_envs.data.assembly.assemble import assemble
from lease_envs.data.assembly.comparing import require_same_ranges
from lease_envs.data.assembly.joining import NEW, OLD, join, matched, without_overlaps
from lease_envs.data.assembly.layouts import holds_all
from lease_envs.data.assembly.selection import UnknownName
from lease_envs.data.assembly.tag_files import stacked
from lease_envs.data.assembly.validation import check_finite, warn_of_sentinels
from lease_envs.data.channels import are_unnamed
from lease_envs.data.options import ReadOptions
from lease_envs.data.readers import arrays, formats, minari, tables
from lease_envs.data.readers.log import Log, natural_order
from lease_envs.data.roles import ROLE_OPTIONS, with_stated_roles
from lease_envs.data.transitions import FAILED, SUCCEEDED, Transitions, check_size

OF_THE_BUILD = (*ROLE_OPTIONS, "ends", "memory", "max_change", "keep", "action_low", "action_high")
"""The options that describe the plant or its policy, and not how a file is read."""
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


def load_dataset(
    dataset: DatasetLike, options: ReadOptions | None = None, **changes: object
) -> Transitions:
    """Read and validate logged episodes. docs/data.md describes the formats.

    Args:
        dataset: A file or folder, a Minari id or dataset, a data frame, or a dict of arrays with
            D4RL's keys. Several are given as a list, a folder or a path with wildcards.
        options: How to read what the format does not say.
        **changes: Fields of `ReadOptions`, such as `observations=["Temperature*"]`.

    Returns:
        The steps of all episodes, with the roles that the options state.

    Raises:
        LeaseError: If the logs cannot be read, are ambiguous, are not finite or are too large.

    Examples:
        >>> columns = {"observations": ["PV", "SP"], "actions": "Valve", "episode": "run"}
        >>> data = load_dataset("tank.csv", **columns)
        >>> data.observations.shape, len(data.episode_lengths)
        ((3000, 2), 30)
    """
    return _load(dataset, (options or ReadOptions()).updated(**changes))


def _load(dataset: DatasetLike, options: ReadOptions, keep_takeovers: bool = False) -> Transitions:
    if isinstance(dataset, Transitions):
        chosen = options.given().keys() & {"observations", "actions", "episode", "time", "where"}
        if chosen:
            raise LeaseError(
                f"These transitions are already read. Pass {min(chosen)} when loading them."
            )
        data = dataset.without_past()
        check_finite(data)
        if options.action_type == "discrete" and not data.discrete:
            data = settle_actions(data, options)
        data = with_stated_limits(data, options)
    else:
        sources = _sources(dataset)
        data = _read_all(sources, options, keep_takeovers)
        check_finite(data)
        data = _renamed(data, options.observation_names, ())
        warn_of_sentinels(data)
        is_continuous = not (data.discrete or options.action_type)
        if data.is_one_hot or (is_continuous and all(map(_has_policy_limits, sources))):
            data = with_stated_limits(data, options)
        else:
            data = settle_actions(data, options)
    data = _renamed(data, options.observation_names, options.action_names)
    data = replace(data, rate=options.rate) if options.rate else data
    data = data.cut(options.episode_length) if options.episode_length else data
    return with_stated_roles(data, options)


def _has_policy_limits(source: object) -> bool:
    """Return whether the source was loaded before. Its limits then bind policies, not the logs."""
    if isinstance(source, MinariDataset):
        return minari.is_export(source)
    return isinstance(source, Transitions)


def _renamed(data: Transitions, readings: Sequence[str], actions: Sequence[str]) -> Transitions:
    for flag, names, present in (
        ("--observation-names", readings, data.observation_names),
        ("--action-names", actions, data.action_names),
    ):
        if names and (len(names) != len(present) or len(set(names)) != len(names)):
            raise LeaseError(
                f"{flag} gives {len(set(names))} different names for {len(present)} values. Give "
                "one for each, in order."
            )
    if not (readings or actions):
        return data
    return replace(data, channels=data.channels.renamed(readings, actions))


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


def _sources(dataset: DatasetLike) -> list[Any]:
    """List the single sources: each a path in a known format, or an object in memory."""
    if isinstance(dataset, list | tuple):
        return [source for part in dataset for source in _sources(part)]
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
        return _sources(matches)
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


def _open(source: Any, options: ReadOptions) -> Log:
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


def _read(source: Any, options: ReadOptions, keep_takeovers: bool) -> Transitions:
    if isinstance(source, Transitions):
        return source.without_past()
    data = assemble(_open(source, options), options, keep_takeovers)
    if isinstance(source, MinariDataset):
        return minari.as_exported(data, source)
    return replace(data, file=source) if isinstance(source, Path) and source.is_file() else data


def _read_all(sources: list[Any], options: ReadOptions, keep_takeovers: bool) -> Transitions:
    if not sources:
        raise LeaseError("The dataset is empty. Pass one with at least one episode of steps.")
    if len(sources) == 1:
        return _read(sources[0], options, keep_takeovers)
    paths = [source.resolve() for source in sources if isinstance(source, Path)]
    if len(set(paths)) < len(paths):
        raise LeaseError(f"{max(paths, key=paths.count)} is given twice. Name each file once.")
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    named = {
        os.path.relpath(source.resolve(), root)
        if isinstance(source, Path)
        else f"part {place}": source
        for place, source in enumerate(sources)
    }
    try:
        parts = _read_each(named, options, keep_takeovers)
    except UnknownName:
        if (table := _one_table(named, options)) is None:
            raise
        return assemble(*table, keep_takeovers)
    if any(part.is_one_hot for part in parts.values()):  # Some were loaded before.
        parts = {name: _one_hot_like(part, parts.values()) for name, part in parts.items()}
    # Only tables with times are exports of a period. A robot may well repeat an episode.
    are_periods = all(part.rate and tables.is_table(part.format) for part in parts.values())
    return join(without_overlaps(parts) if are_periods else parts)


def _read_each(
    sources: Mapping[str, Any], options: ReadOptions, keep_takeovers: bool
) -> dict[str, Transitions]:
    """Read sources that each hold all channels. Their messages begin with their names."""
    parts = {}
    messages = []
    steps = 0
    for name, source in sources.items():
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                parts[name] = part = _read(source, options, keep_takeovers)
        except LeaseError as error:
            raise type(error)(f"{name}: {error}") from error
        messages += [(f"{name}: {warning.message}", warning.category) for warning in caught or ()]
        check_size(steps := steps + len(part), part.observations.shape[1], part.actions.shape[1])
    for message, category in messages:
        warnings.warn(message, category, stacklevel=2)
    return parts


def _one_table(sources: Mapping[str, Any], options: ReadOptions) -> tuple[Log, ReadOptions] | None:
    """Stack the sources, if they are tables that share the channels out among them."""
    logs = {}
    for name, source in sources.items():
        if isinstance(source, Transitions) or not (log := _open(source, options)).is_table:
            return None
        logs[Path(name)] = log
    return None if any(holds_all(log, options) for log in logs.values()) else stacked(logs, options)


def _one_hot_like(part: Transitions, others: Iterable[Transitions]) -> Transitions:
    model = next(other for other in others if other.is_one_hot)
    if part.is_one_hot:
        return part
    part = as_choices(part, len(model.action_names))
    return replace(part, channels=part.channels.renamed(actions=model.action_names))


def load_with_rewards(dataset: DatasetLike) -> tuple[Transitions, np.ndarray]:
    """Load a dataset and its rewards for another library, with any history in its observations."""
    data = load_dataset(dataset)
    if isinstance(dataset, Transitions):
        data = dataset
    elif data.channels.memory:
        data = data.with_past()
    if data.rewards is None:
        raise LeaseError(
            "The dataset has no rewards. Run `lease build NAME` on it, then pass lease/NAME-v0."
        )
    return data, data.rewards


def load_like(
    old: Transitions, dataset: DatasetLike, options: ReadOptions, keep_takeovers: bool = False
) -> Transitions:
    """Load new logs with the channels of `old`, matched by name wherever both have names.

    With `keep_takeovers`, the steps that --where would leave out of an episode stay, and are
    marked.
    """
    given = {name: value for name, value in options.given().items() if name not in OF_THE_BUILD}
    if options.action_type not in (None, "discrete" if old.discrete else "continuous"):
        raise LeaseError(
            f"The build's actions are not {options.action_type}. Leave out --action-type."
        )
    if old.discrete:
        given |= {"action_type": "discrete", "action_high": len(old.action_names) - 1}
    new = _load(dataset, ReadOptions().updated(**given), keep_takeovers)
    for what, names, wanted in (
        ("readings", new.channels.reading_names, old.channels.reading_names),
        ("actions", new.action_names, old.action_names),
    ):
        if are_unnamed(names) or are_unnamed(wanted):
            if len(names) != len(wanted):
                raise LeaseError(
                    f"The new logs have {len(names)} {what} a step, and the build's have "
                    f"{len(wanted)}. Pass logs of the same channels."
                )
            new = replace(new, channels=new.channels.renamed(**{what: wanted}))
    _, new = matched({OLD: old, NEW: new})
    require_same_ranges(old, new)
    channels = old.channels.with_action_limits(new.action_low, new.action_high)
    return _ending_like(old, replace(new, channels=channels))


def _ending_like(old: Transitions, new: Transitions) -> Transitions:
    """If all earlier terminations have one reason, give it to new ones that state none."""
    reasons = {*old.end_reasons.tolist()} - {"cut off"}
    if new.outcomes is None and reasons in ({"failed"}, {"succeeded"}):
        return new.ending_in(FAILED if "failed" in reasons else SUCCEEDED)
    return new
