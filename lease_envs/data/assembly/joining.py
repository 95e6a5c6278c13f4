"""Joining several sources into one dataset, and adding newer logs to older ones.

Channels are matched by name.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.text import listing
from lease_envs.data.account import Account
from lease_envs.data.assembly.comparing import (
    repeated_steps,
    require_same_units,
    resolutions,
    step_hashes,
)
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
    ordered = [_in_order_of(first, part) for part in parts.values()]
    for name, part in zip(parts, ordered, strict=True):
        require_same_units(first, part, (first_name, name))
    return ordered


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
    accounts = [part.account for part in every if part.account]
    taken_over = [np.zeros(len(p), bool) if p.taken_over is None else p.taken_over for p in every]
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
        account=Account.total(accounts) if len(accounts) == len(every) else None,
        taken_over=np.concatenate(taken_over) if any(map(np.any, taken_over)) else None,
    )


def _in_order_of(first: Transitions, part: Transitions) -> Transitions:
    if part.input_names == first.input_names:
        return part
    readings = [*map(part.observation_names.index, first.observation_names)]
    actions = [*map(part.action_names.index, first.action_names)]
    channels = replace(
        first.channels,
        readings=tuple(part.channels.readings[column] for column in readings),
        actions=tuple(part.channels.actions[column] for column in actions),
    )
    return replace(
        part,
        observations=part.observations[:, readings],
        actions=part.actions[:, actions],
        next_observations=part.next_observations[:, readings],
        channels=channels,
    )


def _frames(parts: Sequence[Transitions], camera: str, part: int, rows: np.ndarray) -> np.ndarray:
    if camera not in parts[part].cameras:
        raise LeaseError(f"This episode's file has no camera {camera!r}.")
    return parts[part].frames(camera, rows)


def without_steps(data: Transitions, repeated: np.ndarray) -> Transitions:
    """Remove the steps under the mask [N]. The others keep the source's numbers."""
    if not repeated.any():
        return data
    kept = np.flatnonzero(~repeated)
    rest = data.only(kept)
    firsts = kept[rest.episode_starts]
    numbering = Numbering(
        data.episode_names[data.episode_of_row[firsts]], data.source_numbers(firsts)[1]
    )
    account = data.account
    if account is not None:
        # A long table uses several rows a step.
        count = round(account.used * repeated.mean())
        merged = account.merged + Counter({"in an earlier file too": count})
        account = replace(account, used=account.used - count, merged=merged)
    return replace(rest, numbering=numbering, account=account)


def without_overlaps(parts: Mapping[str, Transitions]) -> dict[str, Transitions]:
    """Remove from each source the steps that an earlier one has, as overlapping exports do."""
    kept: dict[str, Transitions] = {}
    owners: dict[int, str] = {}
    every = matched(parts)
    resolution = resolutions(*every)
    for name, part in zip(parts, every, strict=True):
        hashes = step_hashes(part, resolution).tolist()
        repeated = np.zeros(len(part), bool)
        for other in {owners[value] for value in hashes if value in owners}:
            repeated |= repeated_steps(kept[other], part)
        if repeated.any():
            warn(f"{repeated.sum():,} steps of {name} are in an earlier file too, and count once.")
        if not repeated.all():
            kept[name] = without_steps(part, repeated)
            owners |= dict.fromkeys(np.array(hashes, np.uint64)[~repeated].tolist(), name)
        elif part.account and (first := next(iter(kept.values())).account):
            first.rows += part.account.rows
            first.merged["in an earlier file too"] += part.account.rows
    return kept


def extended(old: Transitions, new: Transitions) -> Transitions:
    """Append the steps of `new` that `old` lacks. The rows and episode names of `old` stay."""
    if (repeated := repeated_steps(old, new)).all():
        return old
    if repeated.any():
        warn(f"{repeated.sum():,} of the new steps are in the build already, and are left out.")
    new = without_steps(new, repeated)
    both = join({OLD: old, NEW: new})
    assert both.numbering is not None
    names = np.concatenate([old.episode_names, _free_names(old.episode_names, new.episode_names)])
    return replace(both, numbering=Numbering(names, both.numbering.first_steps), format=old.format)


def _free_names(taken: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Keep the source's own episode names or, if any is taken, continue the numbering."""
    if not np.isin(names.astype(str), taken.astype(str)).any():
        return names
    numbers = np.cumsum(np.append(True, names[1:] != names[:-1]))
    if taken.dtype.kind == "U":
        return np.char.add("episode ", (len(taken) + numbers).astype(str))
    return taken.max() + numbers
