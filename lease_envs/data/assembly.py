"""From a reader's columns to transitions, and from several sources to one dataset."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.data import episodes
from lease_envs.data.channels import Channel, choose, gather, listing, numbers, scalar_key
from lease_envs.data.checks import all_finite
from lease_envs.data.log import Log
from lease_envs.data.options import ReadOptions
from lease_envs.data.transitions import Frames, Numbering, Transitions, check_size
from lease_envs.data.video import by_part


def assemble(log: Log, options: ReadOptions) -> Transitions:
    """The log's steps. Actions and their limits are still as it states them: see `actions`."""
    observed, acted = (choose(log, r, getattr(options, r)) for r in ("observations", "actions"))
    if both := [channel.name for channel in acted if channel in observed]:
        raise LeaseError(f"--observations and --actions both match {listing(both)}. Narrow one.")
    roles = dict(log.roles)
    for role, name in (("episode", options.episode), ("time", options.time)):
        if name is not None:
            roles[role] = scalar_key(log, name, f"--{role}")
    following = []
    if all(channel.key in log.successors for channel in observed):
        following = [channel._replace(key=log.successors[channel.key]) for channel in observed]
    check_size(1 if log.steps is None else log.steps, len(observed), len(acted))
    says_ends = following or roles.keys() & {*episodes.FLAGS, "episode", "time"}
    if not (log.skips_gaps or says_ends or options.episode_length):
        raise LeaseError(
            "The dataset does not say where episodes end. Add 'timeouts' (or 'terminals'), true "
            "on each episode's last step, or cut one long run with --episode-length."
        )
    used = dict.fromkeys([*(c.key for c in (*observed, *acted, *following)), *roles.values()])
    values = log.read(list(used))
    check_size(len(values[observed[0].key]), len(observed), len(acted))
    data = _steps(log, values, roles, observed, acted, following)

    if data.rate and not 1e-5 < data.rate < 1e4 and not options.rate:
        episodes.warn(
            f"If {roles['time']!r} is in seconds, there are {data.rate:g} steps a second. If it is "
            "in another unit, pass --rate."
        )
    own_actions = tuple(dict.fromkeys(channel.key for channel in acted)) == log.actions
    limits = [np.broadcast_to(np.inf * side, len(acted)) for side in (-1, 1)]
    if own_actions:
        places = [channel.place for channel in acted]
        limits = [np.ravel(x)[places if np.size(x) > 1 else [0] * len(acted)] for x in log.limits]
    sizes, keys = Counter(channel.key for channel in observed), {}
    if log.keyed and all(math.prod(log.columns[key].shape) == n for key, n in sizes.items()):
        keys = {key: log.columns[key].shape for key in sizes}
    facts: dict[str, Any] = {"observation_keys": keys, "rate": data.rate, **log.facts}
    if options.observations or options.actions:  # The simulator speaks of other channels.
        facts |= {"simulator": {}} | ({"observation_keys": keys} if options.observations else {})
    data = replace(
        data, action_low=limits[0], action_high=limits[1], discrete=log.discrete and own_actions,
        observation_names=[c.name for c in observed], action_names=[c.name for c in acted],
        format=log.format, unused=[k for k in log.columns if k not in {*used, *log.videos}],
    )  # fmt: skip
    return replace(data, **facts)


def _kept_rows(
    log: Log, arrays: Sequence[np.ndarray], unusable: np.ndarray | None
) -> np.ndarray | None:
    """[N], or None for all."""
    kept = None if unusable is None else ~unusable
    if log.skips_gaps and not all(map(all_finite, arrays)):
        finite = np.logical_and.reduce([np.isfinite(array).all(axis=1) for array in arrays])
        kept = finite if kept is None else kept & finite
    return None if kept is None or kept.all() else kept


def _steps(
    log: Log, values: Mapping[str, np.ndarray], roles: Mapping[str, str],
    observed: list[Channel], acted: list[Channel], following: list[Channel],
) -> Transitions:  # fmt: skip
    arrays = [gather(values, observed), gather(values, acted)]
    arrays += [gather(values, following, check=False)] if following else []
    column = {role: values[key].ravel() for role, key in roles.items()}
    total = len(arrays[0])
    unusable = column.get("padding")
    if "time" in roles:
        column["time"] = episodes.seconds(roles["time"], column["time"])
        unusable = ~np.isfinite(column["time"]) | (False if unusable is None else unusable)
    kept = _kept_rows(log, arrays, unusable)
    flags = {r: episodes.as_flags(roles[r], column[r], kept) for r in episodes.FLAGS if r in roles}
    source_rows, cuts = None, np.zeros(total, bool)
    if kept is not None:
        _report_left_out(kept, arrays, [observed, acted, following])
        source_rows = np.flatnonzero(kept)
        arrays = [array[kept] for array in arrays]
        column, flags = ({k: v[kept] for k, v in part.items()} for part in (column, flags))
        cuts = np.append(np.diff(source_rows) > 1, True)
    observations, actions = arrays[:2]
    cuts[-1], rate = True, None
    if "episode" in roles:
        cuts |= episodes.changes(roles["episode"], column["episode"])
    if "step" in roles:
        cuts[:-1] |= np.diff(column["step"]) != 1
    if "time" in roles:
        flagged = [np.roll(v, -1) if role == "starts" else v for role, v in flags.items()]
        skips, rate = episodes.gaps(roles["time"], column["time"], np.any([cuts, *flagged], axis=0))
        cuts |= skips

    half = any(values[channel.key].dtype == np.float16 for channel in (*observed, *following))
    jumped = None
    if log.exact_ends:
        terminations = flags.get("terminations", np.zeros_like(cuts)) & cuts
        truncations = cuts & (~terminations | flags.get("truncations", False))
    else:
        jumped = episodes.jumps(observations, arrays[2], half) if following else None
        terminations, truncations = episodes.resolve_flags(flags, cuts, observations, jumped)
    last = terminations | truncations
    if following:
        successors, has_next = arrays[2], np.ones(len(last), bool)
    else:
        successors, has_next = np.concatenate([observations[1:], observations[-1:]]), ~last
    if jumped is not None:
        unmarked = jumped & ~last
        if unmarked.any() and ("truncations" in flags or unmarked.mean() > 0.5):
            episodes.warn(
                f"In {unmarked.sum()} rows (first: {unmarked.argmax()}) the next observation is "
                "not the following row's, yet no flag is set. Episodes are cut there."
            )
        truncations, last = truncations | unmarked, last | unmarked
        has_next = ~episodes.crossing(observations, successors, last, jumped)
        if half:
            successors[:-1][~last[:-1]] = observations[1:][~last[:-1]]
    if not has_next.all():
        successors = np.require(successors, requirements="W")
        successors[~has_next] = observations[~has_next]

    starts = np.flatnonzero(np.roll(last, 1))
    starts = starts if source_rows is None else source_rows[starts]
    return Transitions(
        observations, actions, successors, terminations, truncations, has_next,
        actions[0], actions[0], rewards=_rewards(roles, column), rate=rate,
        numbering=_numbering(bool(flags or following), values, roles, starts),
        videos={
            name: frames if source_rows is None else partial(_at, frames, source_rows)
            for name, frames in log.videos.items()
        },
    )  # fmt: skip


def _at(frames: Frames, source_rows: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return frames(source_rows[rows])


def _report_left_out(
    kept: np.ndarray, arrays: Sequence[np.ndarray], groups: Sequence[Sequence[Channel]]
) -> None:
    row = int(kept.argmin())
    cells = np.concatenate([array[row] for array in arrays])
    names = [channel.name for group in groups for channel in group]
    missing = [name for name, cell in zip(names, cells, strict=True) if not np.isfinite(cell)]
    first = f"first: row {row}" + (f", in {missing[0]!r}" if missing else "")
    if not kept.any():
        raise LeaseError(f"Every row lacks a value ({first}). Fill in or leave out such channels.")
    episodes.warn(
        f"Left out {(~kept).sum():,} of {len(kept):,} rows that are padding or hold NaN, infinity "
        f"or an empty cell ({first}). An episode ends at each such place."
    )


def _rewards(roles: Mapping[str, str], column: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """Rewards are optional, so faulty ones are dropped and not refused."""
    if "rewards" not in roles:
        return None
    try:
        with np.errstate(over="ignore"):
            rewards = numbers(roles["rewards"], column["rewards"]).astype(np.float32)
    except LeaseError:
        return None
    if (finite := np.isfinite(rewards)).all():
        return rewards
    if finite.any():
        episodes.warn(
            f"{roles['rewards']!r} holds NaN or infinity in {(~finite).sum():,} rows (first: "
            f"{finite.argmin()}), so the logs count as having no rewards. Labels need none."
        )
    return None


def _numbering(
    flagged: bool, values: Mapping[str, np.ndarray], roles: Mapping[str, str], starts: np.ndarray
) -> Numbering | None:
    """`starts` are the source's rows at which our episodes begin."""
    if "episode" not in roles:  # Flags count a source's episodes as we do. Else it is one run.
        return None if flagged else Numbering(np.zeros_like(starts), starts)
    numbers = values[roles["episode"]].ravel()
    if "step" in roles:
        steps = values[roles["step"]].ravel()[starts]
    else:
        rows = np.flatnonzero(numbers == numbers)  # A row of NaN has no episode.
        firsts = rows[np.append(True, numbers[rows[1:]] != numbers[rows[:-1]])]
        steps = starts - firsts[np.searchsorted(firsts, starts, side="right") - 1]
    own = numbers[starts]
    if own.dtype.kind == "f" and (own % 1 == 0).all():
        own = own.astype(np.int64)
    return Numbering(own if own.dtype.kind in "iuf" else own.astype(str), steps.astype(np.int64))


def join(parts: Mapping[str, Transitions]) -> Transitions:
    """The sources' episodes, one source after the other."""
    (first_name, first), *others = parts.items()
    for name, part in others:
        if part.input_names != first.input_names or part.discrete != first.discrete:
            odd = sorted({*part.input_names} ^ {*first.input_names})
            how = f"in {listing(odd, 10)}" if odd else "in the order or type of their channels"
            raise LeaseError(
                f"{first_name} and {name} differ {how}. Name the same channels for all with "
                "--observations and --actions."
            )
    every = list(parts.values())
    rates = [part.rate for part in every if part.rate]
    if rates and max(rates) > 1.1 * min(rates):
        raise LeaseError(
            f"The logs were recorded at {min(rates):g} to {max(rates):g} steps a second, so a "
            "step does not mean the same in all. Resample them to one rate, or use some of them."
        )
    stepwise = ["observations", "actions", "next_observations", "terminations", "truncations"]
    stepwise += ["has_next", *(["rewards"] if all(p.rewards is not None for p in every) else [])]
    joined: dict[str, Any] = {
        key: np.concatenate([getattr(part, key) for part in every]) for key in stepwise
    }
    joined.setdefault("rewards", None)
    own, steps = zip(*(part.source_numbers(part.episode_starts) for part in every), strict=True)
    files = np.repeat(list(parts), [len(part.episode_starts) for part in every])
    lengths = [len(part) for part in every]
    cameras = dict.fromkeys(camera for part in every for camera in part.cameras)
    return replace(
        first, **joined, rate=rates[0] if rates else None, file=None,
        action_low=np.min([part.action_low for part in every], axis=0),
        action_high=np.max([part.action_high for part in every], axis=0),
        numbering=Numbering(np.concatenate(own), np.concatenate(steps), files),
        videos={c: by_part(lengths, partial(_part_frames, every, c)) for c in cameras},
        format=f"{len(every)} x " + " or ".join(dict.fromkeys(part.format for part in every)),
        simulator=first.simulator if all(p.simulator == first.simulator for p in every) else {},
    )  # fmt: skip


def _part_frames(
    parts: Sequence[Transitions], camera: str, part: int, rows: np.ndarray
) -> np.ndarray:
    if camera not in parts[part].cameras:
        raise LeaseError(f"This episode's file has no camera {camera!r}.")
    return parts[part].frames(camera, rows)
