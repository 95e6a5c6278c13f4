"""Turning a reader's columns into transitions, stage by stage."""

import math
from collections import Counter
from functools import partial

import numpy as np

from lease_envs.base.errors import LeaseError, warn
from lease_envs.data.assembly.episodes import find_episodes, numbering, with_outcomes
from lease_envs.data.assembly.long_tables import widened
from lease_envs.data.assembly.rows import FLAGS, Rows, read_rows
from lease_envs.data.assembly.selection import Selection, select
from lease_envs.data.channels import Channel, Channels
from lease_envs.data.options import ReadOptions
from lease_envs.data.readers.log import Log
from lease_envs.data.transitions import Frames, Transitions


def assemble(log: Log, options: ReadOptions) -> Transitions:
    """Return the log's steps. Their actions and limits are still as the log states them."""
    log = widened(log, options)
    chosen = select(log, options)
    says_ends = chosen.following or chosen.time_keys or chosen.parts.keys() & {*FLAGS, "episode"}
    if not (log.skips_gaps or says_ends or options.episode_length):
        raise LeaseError(
            "The dataset does not say where episodes end. Add 'timeouts' (or 'terminals'), true "
            "on each episode's last step, or cut one long run with --episode-length."
        )
    rows = read_rows(log, chosen, options)
    found, outcomes = with_outcomes(find_episodes(rows, log.exact_successors))

    if found.rate and not 1e-5 < found.rate < 1e3 and not options.rate:
        warn(
            f"If {rows.keys['time']!r} is in seconds, there are {found.rate:g} steps a second. If "
            "it is in another unit, pass --rate."
        )
    other_channels = bool(options.observations or options.actions)
    used = {*chosen.keys, *log.videos} - ({*chosen.time_keys} - {rows.keys.get("time")})
    source_rows = found.rows.parts["row"]
    return Transitions(
        observations=found.rows.observations,
        actions=found.rows.actions,
        next_observations=found.successors,
        terminations=found.terminations,
        truncations=found.truncations,
        has_next=found.has_next,
        channels=_channels(log, chosen),
        outcomes=outcomes,
        rewards=_rewards(found.rows),
        rate=log.rate or found.rate,
        numbering=numbering(found),
        videos={name: partial(_at, frames, source_rows) for name, frames in log.videos.items()},
        format=log.format,
        unused=[key for key in log.columns if key not in used],
        simulator={} if other_channels else log.simulator,
    )


def _channels(log: Log, chosen: Selection) -> Channels:
    limits = [np.full(len(chosen.acted), side * np.inf) for side in (-1, 1)]
    own_actions = tuple(dict.fromkeys(source.key for source in chosen.acted)) == log.actions
    if own_actions:
        places = [source.place for source in chosen.acted]
        limits = [np.ravel(x)[places if np.size(x) > 1 else [0] * len(places)] for x in log.limits]
    sizes = Counter(source.key for source in chosen.observed)
    shapes = {key: log.columns[key].shape for key in sizes}
    whole = all(math.prod(shapes[key]) == size for key, size in sizes.items())
    channels = Channels(
        readings=tuple(Channel(s.name, log.columns[s.key].unit) for s in chosen.observed),
        actions=tuple(Channel(s.name, log.columns[s.key].unit, "action") for s in chosen.acted),
        keys=shapes if log.keyed and whole else {},
        discrete=log.discrete and own_actions,
    )
    return channels.with_action_limits(*limits)


def _at(frames: Frames, source_rows: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return frames(source_rows[rows])


def _rewards(rows: Rows) -> np.ndarray | None:
    """Return the rewards, or None. They are optional, so faulty ones are dropped and not
    refused."""
    if "rewards" not in rows.parts:
        return None
    with np.errstate(over="ignore"):
        rewards = rows.parts["rewards"].astype(np.float32)
    finite = np.isfinite(rewards)
    if finite.any() and not finite.all():
        warn(
            f"{rows.keys['rewards']!r} holds NaN or infinity in {(~finite).sum():,} rows (first: "
            f"{finite.argmin()}), so the logs count as having no rewards. Labels need none."
        )
    return rewards if finite.all() else None
