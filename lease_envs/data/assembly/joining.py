"""Joining several sources into one dataset, and adding newer logs to older ones.

Channels are matched by name.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.text import listing
from lease_envs.data.assembly.actions import within_limits
from lease_envs.data.readers.video import by_part
from lease_envs.data.transitions import Numbering, Transitions

OLD = "the build's logs"
NEW = "the new logs"


def matched(parts: Mapping[str, Transitions]) -> list[Transitions]:
    """Return each source with its channels in the first one's order."""
    first_name, first = next(iter(parts.items()))
    for name, part in parts.items():
        if odd := sorted({*part.input_names} ^ {*first.input_names}):
            raise LeaseError(
                f"{first_name} and {name} differ in {listing(odd, 10)}. Name the same channels "
                "for all with --observations and --actions."
            )
        if {*part.action_names} != {*first.action_names} or part.discrete != first.discrete:
            raise LeaseError(
                f"{first_name} and {name} differ in their actions. Pass the same --actions."
            )
    rates = [part.rate for part in parts.values() if part.rate]
    if rates and max(rates) > 1.1 * min(rates):
        raise LeaseError(
            f"The logs were recorded at {min(rates):g} to {max(rates):g} steps a second, so a "
            "step does not mean the same in all. Resample them to one rate, or use some of them."
        )
    return [_in_order_of(first, part) for part in parts.values()]


def join(parts: Mapping[str, Transitions]) -> Transitions:
    """Concatenate the sources' episodes, with the first one's channels."""
    every = matched(parts)
    first = every[0]

    def joined(field: str) -> np.ndarray:
        return np.concatenate([getattr(part, field) for part in every])

    outcomes = [np.zeros(len(p), np.int8) if p.outcomes is None else p.outcomes for p in every]
    own, steps = zip(*(part.source_numbers(part.episode_starts) for part in every), strict=True)
    files = np.repeat(list(parts), [len(part.episode_starts) for part in every])
    lengths = [len(part) for part in every]
    cameras = dict.fromkeys(camera for part in every for camera in part.cameras)
    return Transitions(
        observations=joined("observations"),
        actions=joined("actions"),
        next_observations=joined("next_observations"),
        terminations=joined("terminations"),
        truncations=joined("truncations"),
        has_next=joined("has_next"),
        channels=first.channels.with_action_limits(
            np.min([part.action_low for part in every], axis=0),
            np.max([part.action_high for part in every], axis=0),
        ),
        outcomes=np.concatenate(outcomes) if any(map(np.any, outcomes)) else None,
        rewards=joined("rewards") if all(part.rewards is not None for part in every) else None,
        rate=next((part.rate for part in every if part.rate), None),
        numbering=Numbering(np.concatenate(own), np.concatenate(steps), files),
        videos={camera: by_part(lengths, partial(_frames, every, camera)) for camera in cameras},
        format=f"{len(every)} x " + " or ".join(dict.fromkeys(part.format for part in every)),
        unused=first.unused,
        simulator=first.simulator if all(p.simulator == first.simulator for p in every) else {},
    )


def _in_order_of(first: Transitions, part: Transitions) -> Transitions:
    if part.input_names == first.input_names:
        return part
    readings = [*map(part.observation_names.index, first.observation_names)]
    actions = [*map(part.action_names.index, first.action_names)]
    limits = part.action_low[actions], part.action_high[actions]
    return replace(
        part,
        observations=part.observations[:, readings],
        actions=part.actions[:, actions],
        next_observations=part.next_observations[:, readings],
        channels=first.channels.with_action_limits(*limits),
    )


def _frames(parts: Sequence[Transitions], camera: str, part: int, rows: np.ndarray) -> np.ndarray:
    if camera not in parts[part].cameras:
        raise LeaseError(f"This episode's file has no camera {camera!r}.")
    return parts[part].frames(camera, rows)


def extended(old: Transitions, new: Transitions, *, fixed_limits: bool) -> Transitions:
    """Append the steps of `new` that `old` lacks. The rows and episode names of `old` stay."""
    if not (fresh := _fresh_rows(old, new)).any():
        return old
    if not fresh.all():
        warn(f"{(~fresh).sum():,} of the new steps are in the build already, and are left out.")
        new = replace(new.only(fresh), numbering=_numbering_of(new, fresh))
    if fixed_limits and not old.discrete:
        new = within_limits(new, old.action_low, old.action_high)
    both = join({OLD: old, NEW: new})
    assert both.numbering is not None
    names = np.concatenate([old.episode_names, _free_names(old.episode_names, new.episode_names)])
    return replace(both, numbering=Numbering(names, both.numbering.first_steps), format=old.format)


def _fresh_rows(old: Transitions, new: Transitions) -> np.ndarray:
    """Mark the rows that are not in `old`. A later export often repeats an earlier one's
    episodes."""
    known: dict[bytes, list[slice]] = {}
    for rows in map(slice, old.episode_starts, old.episode_ends):
        known.setdefault(old.inputs(rows)[0].tobytes(), []).append(rows)
    fresh = np.ones(len(new), bool)
    for start, end in zip(new.episode_starts, new.episode_ends, strict=True):
        steps = new.inputs(slice(start, end))
        for rows in known.get(steps[0].tobytes(), []):
            shared = min(len(steps), rows.stop - rows.start)
            if np.array_equal(old.inputs(rows)[:shared], steps[:shared]):
                fresh[start : start + shared] = False
    return fresh


def _numbering_of(data: Transitions, rows: np.ndarray) -> Numbering:
    kept = np.flatnonzero(rows)
    episodes, firsts = np.unique(data.episode_of_row[kept], return_index=True)
    return Numbering(data.episode_names[episodes], data.source_numbers(kept[firsts])[1])


def _free_names(taken: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Keep the source's own episode names or, if any is taken, continue the numbering."""
    if not np.isin(names.astype(str), taken.astype(str)).any():
        return names
    numbers = np.cumsum(np.append(True, names[1:] != names[:-1]))
    if taken.dtype.kind == "U":
        return np.char.add("episode ", (len(taken) + numbers).astype(str))
    return taken.max() + numbers
