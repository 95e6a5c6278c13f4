"""Newer logs of the same plant: read as the first ones were, and added to them."""

from dataclasses import replace

import numpy as np

from lease_envs.base.errors import LeaseError, warn
from lease_envs.data.assembly.actions import within_limits
from lease_envs.data.assembly.joining import join, matched
from lease_envs.data.channels import are_unnamed
from lease_envs.data.loading import DatasetLike, load_dataset
from lease_envs.data.options import ReadOptions
from lease_envs.data.transitions import FAILED, SUCCEEDED, Numbering, Transitions

OLD = "the build's logs"
NEW = "the new logs"
_SETTLED = ("setpoints", "exogenous", "angles", "ends", "memory", "max_change", "keep")
"""The first logs' channels already say these."""


def load_like(old: Transitions, dataset: DatasetLike, options: ReadOptions) -> Transitions:
    """`dataset` with the channels of `old`, matched by name wherever both have names."""
    given = {name: value for name, value in options.given().items() if name not in _SETTLED}
    if old.discrete:
        given |= {"action_type": "discrete", "action_high": len(old.action_names) - 1}
    new = load_dataset(dataset, ReadOptions().updated(**given))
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
    channels = old.channels.with_action_limits(new.action_low, new.action_high)
    return _ending_like(old, replace(new, channels=channels))


def _ending_like(old: Transitions, new: Transitions) -> Transitions:
    """Where all earlier ends have one reason, so have new ones that give none."""
    reasons = {*old.end_reasons.tolist()} - {"cut off"}
    if new.outcomes is None and reasons in ({"failed"}, {"succeeded"}):
        return new.ending_in(FAILED if "failed" in reasons else SUCCEEDED)
    return new


def extended(old: Transitions, new: Transitions, *, fixed_limits: bool) -> Transitions:
    """`old`, whose rows and episode names stay, and then the steps of `new` that it lacks."""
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
    """A later export often begins with the earlier one, or repeats its episodes."""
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
    """The source's own, or where any is taken, numbers that go on from the last."""
    if not np.isin(names.astype(str), taken.astype(str)).any():
        return names
    numbers = np.cumsum(np.append(True, names[1:] != names[:-1]))
    if taken.dtype.kind == "U":
        return np.char.add("episode ", (len(taken) + numbers).astype(str))
    return taken.max() + numbers
