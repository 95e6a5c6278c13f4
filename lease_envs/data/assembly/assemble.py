"""Turning a reader's columns into transitions, stage by stage."""

import math
from collections import Counter
from functools import partial

import numpy as np

from lease_envs.base.errors import LeaseError, warn
from lease_envs.data.account import Account
from lease_envs.data.assembly.episodes import find_episodes, numbering, with_outcomes
from lease_envs.data.assembly.layouts import read_table
from lease_envs.data.assembly.ordering import in_order
from lease_envs.data.assembly.rows import Rows, rows_of_arrays, rows_of_table, usable_rows
from lease_envs.data.assembly.selection import Selection, select
from lease_envs.data.assembly.time_axis import on_time_axis
from lease_envs.data.channels import Channel, Channels
from lease_envs.data.options import ReadOptions
from lease_envs.data.readers.log import FLAGS, Log
from lease_envs.data.transitions import Frames, Transitions


def assemble(log: Log, options: ReadOptions, keep_takeovers: bool = False) -> Transitions:
    """Return the log's steps. Their actions and limits are still as the log states them.

    With `keep_takeovers`, the steps that --where would leave out of an episode stay, and are
    marked.
    """
    account = Account()
    if log.is_table:
        table = in_order(read_table(log, options, account), options, account)
        table, steps = on_time_axis(table, options, account)
        log = table.log
        chosen = table.chosen
        rows = rows_of_table(table, steps)
        del table, steps
    else:
        chosen = select(log, options)
        _require_ends(log, chosen, options)
        rows = rows_of_arrays(log, chosen, options)
        account.rows = len(rows)
    account.rows += log.skipped.total()
    account.dropped += log.skipped
    rows = usable_rows(rows, log, chosen, account, keep_takeovers)
    found, outcomes = with_outcomes(find_episodes(rows, log.exact_successors))

    other_channels = bool(options.observations or options.actions)
    unused_times = {*chosen.time_keys} - {*rows.keys.get("time", "").split(" + ")}
    used = {*chosen.keys, *log.videos} - unused_times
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
        rate=log.rate or rows.rate,
        numbering=numbering(found),
        videos={name: partial(_at, frames, source_rows) for name, frames in log.videos.items()},
        format=log.format,
        unused=[key for key in log.columns if key not in used],
        simulator={} if other_channels else log.simulator,
        account=account,
        taken_over=~found.rows.parts["wanted"] if keep_takeovers else None,
    )


def _require_ends(log: Log, chosen: Selection, options: ReadOptions) -> None:
    says_ends = chosen.following or chosen.time or chosen.parts.keys() & {*FLAGS, "episode"}
    if not (log.skips_gaps or says_ends or options.episode_length):
        raise LeaseError(
            "The dataset does not say where episodes end. Add 'timeouts' (or 'terminals'), true "
            "on each episode's last step, or cut one long run with --episode-length."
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
