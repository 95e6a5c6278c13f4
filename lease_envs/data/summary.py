"""The text of `lease inspect`: how some logs were understood."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from lease_envs.base.arrays import column_range
from lease_envs.base.errors import LeaseError
from lease_envs.base.text import aligned, listing, step_time
from lease_envs.data.channels import Channel, Channels
from lease_envs.data.limits import describe_kept, describe_rule
from lease_envs.data.transitions import Transitions


def _camera(data: Transitions, camera: str) -> str:
    """Describe a camera. The first frames of several episodes are tried, since any video may be
    missing."""
    starts = data.episode_starts[np.linspace(0, len(data.episode_starts) - 1, 20, dtype=int)]
    starts = np.unique(starts)
    shapes = []
    problem = ""
    for start in starts:
        try:
            shapes.append(data.frames(camera, [start]).shape)
        except LeaseError as error:
            problem = problem or f". {error}"
    size = f"{shapes[0][2]} x {shapes[0][1]}" if shapes else "unreadable"
    share = f", found for {len(shapes)} of {len(starts)} episodes tried" if problem else ""
    return f"{camera}: {size}{share}{problem}"


def _channels(data: Transitions) -> list[str]:
    rows = [("ROLE", "NAME", "UNIT", "MINIMUM", "MAXIMUM", "")]
    channels = data.channels
    for column, (low, high) in enumerate(zip(*column_range(data.readings), strict=True)):
        channel = channels.readings[column]
        role = "set point" if column in channels.setpoints.values() else channel.role
        notes = [*["constant"] * bool(low == high), *_notes(channels, channel)]
        rows.append(
            (role, channel.name, channel.unit, f"{low:.5g}", f"{high:.5g}", "; ".join(notes))
        )
    for column, (low, high) in enumerate(zip(*column_range(data.actions), strict=True)):
        channel = channels.actions[column]
        if data.discrete:
            share = f"{data.actions[:, column].mean():.1%} of steps"
            rows.append(("choice", channel.name, "", "", "", share))
            continue
        limits = "constant" if low == high else f"limits {channel.low:.5g} to {channel.high:.5g}"
        notes = [limits, *_notes(channels, channel)]
        rows.append(
            ("action", channel.name, channel.unit, f"{low:.5g}", f"{high:.5g}", "; ".join(notes))
        )
    return aligned(rows)


def _notes(channels: Channels, channel: Channel) -> Iterator[str]:
    names = channels.reading_names
    if channel.setpoint is not None:
        yield f"follows {names[channel.setpoint]}"
    if channel.target is not None:
        yield f"follows a target of {channel.target:g}"
    if channel.excludes is not None:
        yield f"is never open together with {channels.action_names[channel.excludes]}"
    for column, sign in channel.effects:
        yield f"{'raises' if sign > 0 else 'lowers'} {names[column]}"
    if channel.turn:
        yield f"an angle from {channel.turn[0]:.4g} to {channel.turn[1]:.4g}"
    if channel.terms:
        names = channels.action_names if channel.role == "action" else names
        terms = " ".join(f"{weight:+.4g} x {names[column]}" for column, weight in channel.terms)
        yield f"is {terms}" + (f" {channel.offset:+.4g}" if channel.offset else "")
    if channel.idle:
        yield "is constant but for noise, so the reward does not see it"
    if channel.max_change is not None:
        yield f"moves by {channel.max_change:g} a step at most"
    if channel.role != "action" and (channel.low, channel.high) != (None, None):
        yield f"to be kept: {describe_kept(channel)}"


def describe_roles(channels: Channels) -> Iterator[str]:
    """Yield a sentence for each channel with a role or a limit, and the flag that overrides it."""
    flags = {"setpoint": "--setpoints", "role": "--exogenous", "turn": "--angles"}
    for channel in (*channels.readings, *channels.actions):
        notes = [*["exogenous"] * (channel.role == "exogenous"), *_notes(channels, channel)]
        overrides = [flags[name] for name in channel.found if name in flags and not channel.terms]
        found = f" (found; see {', '.join(overrides)})" if overrides else ""
        if notes:
            yield f"{channel.name}: {'; '.join(notes)}{found}"
    for rule in channels.rules:
        yield f"To be kept: {describe_rule(channels, rule)}"


def describe_ends(data: Transitions) -> str:
    words = {"unknown": "terminated for a reason that the logs do not give (see --ends)"}
    counts = Counter(data.end_reasons.tolist())
    return ", ".join(f"{count:,} {words.get(why, why)}" for why, count in sorted(counts.items()))


def _rate(rate: float) -> str:
    return f"{rate:g} steps a second" + f", or one every {step_time(rate)}" * (rate < 1)


def describe_logs(data: Transitions) -> str:
    lengths = data.episode_lengths
    own = data.source_numbers(data.episode_starts)[0]
    numbers = (
        f"; in the source, {own[0]} to {own[-1]}"
        if own[0] != own[-1] and (own != np.arange(len(own))).any()
        else ""
    )
    rewards = (
        "none" if data.rewards is None else f"{data.rewards.min():.5g} to {data.rewards.max():.5g}"
    )
    facts = [
        ("Format", data.format),
        *(data.account.lines() if data.account else ()),
        ("Steps", f"{len(data):,}"),
        ("Episodes", f"{len(lengths):,}, of {lengths.min():,} to {lengths.max():,} steps{numbers}"),
        ("Ends", describe_ends(data)),
        (
            "Rate",
            _rate(data.rate) if data.rate else "unknown (see --time and --rate)",
        ),
        ("Rewards", rewards),
        *(("Camera", _camera(data, camera)) for camera in data.cameras),
    ]
    if data.unused:
        facts.append(("Not used", listing(data.unused, 20)))
    notes = []
    if data.cameras:
        notes.append("Cameras are shown to you. The reward sees only the channels above.")
    if any(channel.found for channel in data.channels.readings):
        notes.append(
            "Roles were found from the logs. --setpoints, --exogenous and --angles set them."
        )
    few = data.actions.shape[1] == 1 and not (data.actions % 1).any() and data.actions.max() < 10
    if few and data.actions.min() >= 0:
        notes.append("If the action is a choice and not an amount, pass --action-type discrete.")
    head = [f"{heading:<9} {text}" for heading, text in facts]
    return "\n".join([*head, "", *_channels(data), *([""] if notes else []), *notes])
