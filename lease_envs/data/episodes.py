"""Where episodes end, from whatever a log says about it."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lease_envs.base.arrays import chunks
from lease_envs.base.errors import LeaseError, LeaseWarning
from lease_envs.data.channels import numbers
from lease_envs.data.transitions import Numbering, Transitions, spread

FLAGS = ("terminations", "truncations", "dones", "ends", "starts")
GAP = 1.75
"""A step that takes this many times the usual one has missed a sample."""


def warn(message: str) -> None:
    warnings.warn(message, LeaseWarning, stacklevel=3)


def as_flags(key: str, values: np.ndarray, kept: np.ndarray | None) -> np.ndarray:
    if values.dtype == bool:
        return values.ravel().copy()
    values = numbers(key, values).ravel()
    wrong = (values != 0) & (values != 1)
    if (rows := np.flatnonzero(wrong if kept is None else wrong & kept)).size:
        raise LeaseError(f"{key!r} holds {values[rows[0]]} in row {rows[0]}. Use 0 or 1.")
    return values == 1


def changes(key: str, episodes: np.ndarray) -> np.ndarray:
    """[N]: true on the last row of each run of one episode number or name."""
    last = np.append(episodes[1:] != episodes[:-1], True)
    seen = set()
    for row, episode in zip(np.flatnonzero(last), episodes[last].tolist(), strict=True):
        if episode is None or episode != episode:
            raise LeaseError(f"{key!r} is empty in row {row}. Give every row its episode.")
        if episode in seen:
            raise LeaseError(
                f"Episode {episode!r} of {key!r} comes again after another one. Sort the rows by "
                "episode and time, or give each episode a number of its own."
            )
        seen.add(episode)
    return last


def seconds(key: str, times: np.ndarray) -> np.ndarray:
    """A column of numbers or dates, as seconds. An empty cell is NaN."""
    if times.dtype.kind not in "mM":
        try:
            return numbers(key, times).astype(float)
        except LeaseError as error:
            try:
                times = times.astype("datetime64[us]")
            except ValueError:
                raise LeaseError(f"{error} Write dates as 2024-01-31 13:00:05.") from None
    return (times - times[np.isnat(times).argmin()]) / np.timedelta64(1, "s")


def gaps(key: str, times: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, float | None]:
    """The rows after which time jumps or runs back, and the steps a second."""
    steps = np.diff(times)
    if not (inner := steps[~last[:-1]]).size:
        return np.zeros_like(last), None
    if (usual := np.median(inner[spread(len(inner), 100_000)])) <= 0:
        raise LeaseError(
            f"The time {key!r} does not rise from row to row. Sort the rows by episode and time, "
            "or leave out --time and pass --rate."
        )
    jumps = np.append((steps > GAP * usual) | (steps < 0), False) & ~last
    if jumps.any():
        warn(
            f"{key!r} skips or runs back after {jumps.sum():,} rows (first: row {jumps.argmax()}), "
            f"where a step usually takes {usual:.4g}. Episodes are cut there."
        )
    regular = inner[(inner >= 0) & (inner <= GAP * usual)]
    return jumps, float(f"{1 / regular.mean():.4g}")


def jumps(observations: np.ndarray, successors: np.ndarray, half: bool) -> np.ndarray:
    """Rows whose stored successor is not the next row. `half`: one of the two was float16."""
    found = np.zeros(len(observations), dtype=bool)
    with np.errstate(invalid="ignore", over="ignore"):
        for rows in chunks(len(observations) - 1):
            following = observations[1:][rows]
            size = np.abs(following)
            slack = 0.51 * np.spacing(size.astype(np.float16)).astype("f4") if half else 1e-6 * size
            found[rows] = (np.abs(successors[rows] - following) > slack + 1e-30).any(axis=1)
    return found


def _is_ordinary_step(observations: np.ndarray, rows: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Whether the move from each row to the next is like those within episodes, and no reset."""
    inner = np.flatnonzero(~last)
    if not (inner := inner[spread(len(inner), 10_000)]).size:
        return np.zeros(len(rows), bool)
    usual, asked = (np.abs(observations[r + 1] - observations[r]) for r in (inner, rows))
    return (asked <= 3 * usual.max(axis=0) + 1e-6).all(axis=1)


def resolve_flags(
    flags: Mapping[str, np.ndarray],
    cuts: np.ndarray,
    observations: np.ndarray,
    jumped: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Terminations and truncations. `cuts` are the ends that are known without any flag."""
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


def crossing(
    observations: np.ndarray, successors: np.ndarray, last: np.ndarray, jumped: np.ndarray
) -> np.ndarray:
    """Last steps whose stored successor is the next episode's start, as shifting an array gives."""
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


def cut(data: Transitions, length: int) -> Transitions:
    """Episodes of at most `length` steps. No step is lost: each cut keeps its next observation."""
    steps = np.arange(len(data)) - np.repeat(data.episode_starts, data.episode_lengths)
    truncations = data.truncations | ((steps % length == length - 1) & ~data.terminations)
    starts = np.flatnonzero(steps % length == 0)
    files = data.numbering.files if data.numbering else None
    if files is not None:
        files = files[np.searchsorted(data.episode_ends, starts, side="right")]
    numbering = Numbering(*data.source_numbers(starts), files)
    return replace(data, truncations=truncations, numbering=numbering)
