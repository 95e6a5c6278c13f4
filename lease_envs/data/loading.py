"""Loading logs, in any supported format, as validated `Transitions`."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from minari import MinariDataset

from lease_envs.base.errors import LeaseError
from lease_envs.data.assembly.actions import as_choices, settle_actions, with_stated_limits
from lease_envs.data.assembly.assemble import assemble
from lease_envs.data.assembly.comparing import require_same_ranges
from lease_envs.data.assembly.joining import NEW, OLD, join, matched, without_overlaps
from lease_envs.data.assembly.layouts import holds_all
from lease_envs.data.assembly.selection import UnknownName
from lease_envs.data.assembly.stacking import by_own_times, stacked
from lease_envs.data.assembly.validation import check_finite, warn_of_sentinels
from lease_envs.data.channels import are_unnamed
from lease_envs.data.options import ReadOptions
from lease_envs.data.readers import minari, tables
from lease_envs.data.readers.log import Log
from lease_envs.data.roles import ADDING_OPTIONS, ROLE_OPTIONS, with_stated_roles
from lease_envs.data.sources import DatasetLike, list_sources, open_source
from lease_envs.data.transitions import FAILED, SUCCEEDED, Transitions, check_size

OF_THE_BUILD = (*ROLE_OPTIONS, *ADDING_OPTIONS, "ends", "memory", "action_low", "action_high")
"""The options that describe the plant or its policy, and not how a file is read."""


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
        sources = list_sources(dataset)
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


def _read(source: Any, options: ReadOptions, keep_takeovers: bool) -> Transitions:
    if isinstance(source, Transitions):
        return source.without_past()
    log = open_source(source, options)
    if log.is_table and (trends := by_own_times(log, options)):
        log, options = stacked(trends, replace(options, time=None))
    data = assemble(log, options, keep_takeovers)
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
        parts, messages = _read_each(named, options, keep_takeovers)
    except LeaseError as error:
        logs = _tables(named, options)
        if logs and isinstance(error, UnknownName):
            if any(holds_all(log, options) for log in logs.values()):
                raise
            return assemble(*stacked(logs, options), keep_takeovers)  # They share out the channels.
        if whole := _one_history(logs, options, keep_takeovers, 0):
            return whole
        raise
    accounts = [part.account for part in parts.values() if part.account]
    if any(+account.held and +account.dropped for account in accounts):
        steps = sum(map(len, parts.values()))
        if whole := _one_history(_tables(named, options), options, keep_takeovers, steps):
            return whole
    _repeat(messages)
    if any(part.is_one_hot for part in parts.values()):  # Some were loaded before.
        parts = {name: _one_hot_like(part, parts.values()) for name, part in parts.items()}
    # Only tables with times are exports of a period. A robot may well repeat an episode.
    are_periods = all(part.rate and tables.is_table(part.format) for part in parts.values())
    return join(without_overlaps(parts) if are_periods else parts)


def _read_each(
    sources: Mapping[str, Any], options: ReadOptions, keep_takeovers: bool
) -> tuple[dict[str, Transitions], list[Warning]]:
    """Read sources that each hold all channels. Their warnings begin with their names."""
    parts = {}
    messages: list[Warning] = []
    steps = 0
    for name, source in sources.items():
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                parts[name] = part = _read(source, options, keep_takeovers)
        except LeaseError as error:
            raise type(error)(f"{name}: {error}") from error
        messages += [warning.category(f"{name}: {warning.message}") for warning in caught or ()]
        check_size(steps := steps + len(part), part.observations.shape[1], part.actions.shape[1])
    return parts, messages


def _repeat(messages: Iterable[Warning | str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=2)


def _tables(sources: Mapping[str, Any], options: ReadOptions) -> dict[Path, Log]:
    """Open the sources if all of them are tables. Otherwise return none."""
    logs = {}
    for name, source in sources.items():
        with suppress(LeaseError):
            if (
                not isinstance(source, Transitions)
                and (log := open_source(source, options)).is_table
            ):
                logs[Path(name)] = log
                continue
        return {}
    return logs


def _one_history(
    logs: Mapping[Path, Log], options: ReadOptions, keep_takeovers: bool, steps: int
) -> Transitions | None:
    """Read exports of successive periods as one, so that a value holds from one to the next.

    Returns None unless they have dates, and give more than `steps` steps in that way.
    """
    if not logs or any(log.parts.keys() - {"episode"} or log.successors for log in logs.values()):
        return None
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            data = assemble(*stacked(logs, options, needs_dates=True), keep_takeovers)
    except LeaseError:
        return None
    if len(data) <= steps or not (data.account and +data.account.held):
        return None
    _repeat(warning.message for warning in caught or ())
    return data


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
