"""Finding where episodes end and why, from whatever the rows say about it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from lease_envs.base.arrays import chunks
from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.text import step_time
from lease_envs.data.assembly.rows import Rows
from lease_envs.data.readers.log import FLAGS
from lease_envs.data.transitions import FAILED, SUCCEEDED, Numbering, spread


@dataclass(frozen=True)
class Episodes:
    """The rows, with their end flags and next observations."""

    rows: Rows
    successors: np.ndarray
    has_next: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray


def find_episodes(rows: Rows, exact_successors: bool) -> Episodes:
    flags = {part: rows.parts[part] for part in FLAGS if part in rows.parts}
    cuts = np.append(np.diff(rows.parts["step"]) != 1, True)
    cuts |= rows.parts.get("finals", False)
    if "episode" in rows.parts:
        cuts |= _episode_changes(rows)
    if "gaps" in rows.parts:
        flagged = [np.roll(flag, -1) if part == "starts" else flag for part, flag in flags.items()]
        if (gaps := rows.parts["gaps"] & ~np.any([cuts, *flagged], axis=0)).any():
            usual = f", where a step usually takes {step_time(rows.rate)}" if rows.rate else ""
            warn(
                f"The time {rows.keys.get('time', '')!r} skips or starts again after "
                f"{gaps.sum():,} of the rows (first: row {rows.parts['row'][gaps.argmax()]})"
                f"{usual}. Episodes are cut there."
            )
        cuts |= rows.parts["gaps"]

    jumped = None
    if rows.successors is not None and not exact_successors:
        jumped = _jumps(rows.observations, rows.successors, rows.half_precision)
    terminations, truncations = _resolve_flags(flags, cuts, rows.observations, jumped)
    last = terminations | truncations
    if rows.successors is None:
        successors = np.concatenate([rows.observations[1:], rows.observations[-1:]])
        has_next = ~last
    else:
        successors = np.require(rows.successors, requirements="W")
        has_next = np.ones(len(last), bool)
    if jumped is not None:
        unmarked = jumped & ~last
        if unmarked.any() and ("truncations" in flags or unmarked.mean() > 0.5):
            warn(
                f"In {unmarked.sum()} rows (first: {unmarked.argmax()}) the next observation is "
                "not the following row's, yet no flag is set. Episodes are cut there."
            )
        truncations |= unmarked
        last |= unmarked
        has_next = ~_crossing(rows.observations, successors, last, jumped)
        if rows.half_precision:
            successors[:-1][~last[:-1]] = rows.observations[1:][~last[:-1]]
    successors[~has_next] = rows.observations[~has_next]
    found = Episodes(
        rows=rows,
        successors=successors,
        has_next=has_next,
        terminations=terminations,
        truncations=truncations,
    )
    return _without_final_rows(found)


def _without_final_rows(found: Episodes) -> Episodes:
    """Turn each row that holds only a last observation into the end of the step before it."""
    finals = found.rows.parts.get("finals")
    if finals is None or not finals.any():
        return found
    last = found.terminations | found.truncations
    before = np.flatnonzero(finals[1:] & ~last[:-1])
    ended = np.flatnonzero(finals[1:] & last[:-1] & (np.diff(found.rows.parts["step"]) == 1))
    found.successors[ended] = found.rows.observations[ended + 1]
    found.has_next[ended] = True
    parts = {part: values.copy() for part, values in found.rows.parts.items()}
    for flag in (found.terminations, found.truncations, parts.get("success", last)):
        flag[before] = flag[before + 1]
    if finals.all():
        raise LeaseError("No row has an action. Log the action of each step.")
    return replace(
        found,
        rows=replace(found.rows, parts=parts).only(~finals),
        successors=found.successors[~finals],
        has_next=found.has_next[~finals],
        terminations=found.terminations[~finals],
        truncations=found.truncations[~finals],
    )


def with_outcomes(found: Episodes) -> tuple[Episodes, np.ndarray | None]:
    """Read each episode's outcome from a `success` column.

    If nothing else marks terminations, a success before the time limit counts as one.
    """
    success = found.rows.parts.get("success")
    if success is None or np.isnan(success).all():
        return found, None
    last = found.terminations | found.truncations
    succeeded = last & (success > 0)
    if not found.rows.parts.keys() & {"terminations", "truncations", "dones"}:
        ends = np.flatnonzero(last)
        lengths = np.diff(ends, prepend=-1)
        at_limit = ends[lengths == lengths.max()]
        terminations = succeeded.copy()
        terminations[at_limit] &= len(at_limit) == 1 < len(ends)
        found = replace(found, terminations=terminations, truncations=last & ~terminations)
    outcomes = np.where(succeeded, SUCCEEDED, FAILED) * (found.terminations & ~np.isnan(success))
    return found, outcomes.astype(np.int8)


def numbering(found: Episodes) -> Numbering | None:
    """Return the source's episode and step numbers, or None if they are the same as ours."""
    parts = found.rows.parts
    starts = np.flatnonzero(np.roll(found.terminations | found.truncations, 1))
    if found.rows.names is not None:
        own = found.rows.names[parts["episode"][starts]]
        if own.dtype.kind == "f" and (own % 1 == 0).all():
            own = own.astype(np.int64)
        own = own if own.dtype.kind in "iuf" else own.astype(str)
        return Numbering(own, parts["step"][starts].astype(np.int64))
    if found.rows.successors is not None or parts.keys() & {*FLAGS}:
        return None
    return Numbering(np.zeros_like(starts), parts["step"][starts])


def _episode_changes(rows: Rows) -> np.ndarray:
    """Mark the last row [N] of each run of one episode number or name."""
    key = rows.keys["episode"]
    episodes = rows.parts["episode"]
    if (episodes < 0).any():
        row = rows.parts["row"][(episodes < 0).argmax()]
        raise LeaseError(f"{key!r} is empty in row {row}. Give every row its episode.")
    last = np.append(episodes[1:] != episodes[:-1], True)
    counts = np.bincount(episodes[last])
    if counts.max() > 1 and "time" not in rows.keys and rows.names is not None:
        episode = rows.names[counts.argmax()].item()
        name = f"{episode:g}" if isinstance(episode, float) else repr(episode)
        raise LeaseError(
            f"Episode {name} of {key!r} comes again after another one. Sort the rows by episode "
            "and time, or give each episode a number of its own."
        )
    return last


def _jumps(observations: np.ndarray, successors: np.ndarray, half: bool) -> np.ndarray:
    """Mark the rows whose stored next observation is not the next row. `half` allows for
    float16."""
    found = np.zeros(len(observations), dtype=bool)
    with np.errstate(invalid="ignore", over="ignore"):
        for rows in chunks(len(observations) - 1):
            following = observations[1:][rows]
            size = np.abs(following)
            slack = 0.51 * np.spacing(size.astype(np.float16)).astype("f4") if half else 1e-6 * size
            found[rows] = (np.abs(successors[rows] - following) > slack + 1e-30).any(axis=1)
    return found


def _is_ordinary_step(observations: np.ndarray, rows: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Return whether the move from each row to the next looks like a step, rather than a reset."""
    inner = np.flatnonzero(~last)
    if not (inner := inner[spread(len(inner), 10_000)]).size:
        return np.zeros(len(rows), bool)
    usual = np.abs(observations[inner + 1] - observations[inner])
    asked = np.abs(observations[rows + 1] - observations[rows])
    return (asked <= 3 * usual.max(axis=0) + 1e-6).all(axis=1)


def _resolve_flags(
    flags: Mapping[str, np.ndarray],
    cuts: np.ndarray,
    observations: np.ndarray,
    jumped: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the terminations and the truncations. `cuts` are the ends that are known without a
    flag."""
    none = np.zeros(len(cuts), bool)
    timeouts = flags.get("truncations", none)
    hard = cuts | timeouts | flags.get("ends", none) | np.roll(flags.get("starts", none), -1)
    dones = flags.get("dones", none)
    soft = flags.get("terminations", none) | dones
    # A flag that stays true while the robot carries on marks one end, at its last step.
    held = np.flatnonzero(soft[:-1] & soft[1:] & ~hard[:-1])
    if held.size:
        held = held if jumped is None else held[~jumped[held]]
        held = held[_is_ordinary_step(observations, held, soft | hard)]
    if held.size:
        soft[held] = False
        warn(
            f"The end flag stays true over several steps ({held.size:,} rows, first: {held[0]}). "
            "Each such run ends one episode, at its last step."
        )
    last = soft | hard
    terminations = soft & flags.get("terminations", ~timeouts)
    if dones.any() and not flags.keys() & {"terminations", "truncations"}:
        ends = np.flatnonzero(last)
        lengths = np.diff(ends, prepend=-1)
        longest = ends[(lengths == lengths.max()) & dones[ends]]
        if (
            len(longest) > 1
            and dones[ends[:-1]].all()
            and not (jumped is not None and (jumped & ~last).any())
        ):
            terminations[longest] = False
            warn(
                f"{len(longest):,} episodes are done after exactly {lengths.max():,} steps, which "
                "is taken as a time limit. If they failed or finished, name the flag 'terminals'."
            )
    return terminations, timeouts | (last & ~terminations)


def _crossing(
    observations: np.ndarray, successors: np.ndarray, last: np.ndarray, jumped: np.ndarray
) -> np.ndarray:
    """Mark the last steps whose stored next observation is the next episode's first, as after a
    shift."""
    crossed = last & ~jumped
    crossed[-1] = False
    shifted = 2 * crossed.sum() > last.sum() - 1
    crossed &= shifted
    wraps = (successors[-1] == observations[0]).all() and (successors[-1] != observations[-1]).any()
    crossed[-1] = shifted or (wraps and last.sum() == 1)
    if crossed.any():
        warn(
            f"The next observation of {crossed.sum():,} last steps is the start of the following "
            "episode, as if the array had been shifted. Those next observations are not used."
        )
    return crossed
