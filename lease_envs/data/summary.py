"""What was understood of some logs, in words."""

import numpy as np

from lease_envs.base.arrays import column_range
from lease_envs.base.errors import LeaseError
from lease_envs.data.channels import listing
from lease_envs.data.transitions import Transitions


def _camera(data: Transitions, camera: str) -> str:
    """Tries the first frame of some episodes, since a video may be missing for any."""
    starts = data.episode_starts[np.linspace(0, len(data.episode_starts) - 1, 20, dtype=int)]
    starts, shapes, problem = np.unique(starts), [], ""
    for start in starts:
        try:
            shapes.append(data.frames(camera, [start]).shape)
        except LeaseError as error:
            problem = problem or f". {error}"
    size = f"{shapes[0][2]} x {shapes[0][1]}" if shapes else "unreadable"
    share = f", found for {len(shapes)} of {len(starts)} episodes tried" if problem else ""
    return f"{camera}: {size}{share}{problem}"


def _channels(data: Transitions) -> list[str]:
    rows = [("ROLE", "NAME", "LEAST", "GREATEST", "")]
    for name, low, high in zip(
        data.observation_names, *column_range(data.observations), strict=True
    ):
        rows.append(
            ("observation", name, f"{low:.5g}", f"{high:.5g}", "constant" * bool(low == high))
        )
    for place, (low, high) in enumerate(zip(*column_range(data.actions), strict=True)):
        name = data.action_names[place]
        if data.discrete:
            rows.append(("choice", name, "", "", f"{data.actions[:, place].mean():.1%} of steps"))
        else:
            note = f"limits {data.action_low[place]:.5g} to {data.action_high[place]:.5g}"
            rows.append(
                ("action", name, f"{low:.5g}", f"{high:.5g}", "constant" if low == high else note)
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def describe_logs(data: Transitions) -> str:
    lengths, own = data.episode_lengths, data.source_numbers(data.episode_starts)[0]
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
        ("Steps", f"{len(data):,}"),
        ("Episodes", f"{len(lengths):,}, of {lengths.min():,} to {lengths.max():,} steps{numbers}"),
        ("Ends", f"{data.terminations.sum():,} failed or finished; the others were cut off"),
        (
            "Rate",
            f"{data.rate:g} steps a second" if data.rate else "unknown (see --time and --rate)",
        ),
        ("Rewards", rewards),
        *(("Camera", _camera(data, camera)) for camera in data.cameras),
    ]
    if data.unused:
        facts.append(("Not used", listing(data.unused, 20)))
    notes = []
    if data.cameras:
        notes.append("Cameras are shown to you. The reward sees only the channels above.")
    if len(lengths) == 1:
        notes.append("This is one long run. --episode-length cuts it into episodes.")
    few = data.actions.shape[1] == 1 and not (data.actions % 1).any() and data.actions.max() < 10
    if few and data.actions.min() >= 0:
        notes.append("If the action is a choice and not an amount, pass --action-type discrete.")
    head = [f"{heading:<9} {text}" for heading, text in facts]
    return "\n".join([*head, "", *_channels(data), *([""] if notes else []), *notes])
