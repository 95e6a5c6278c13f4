"""Several sources as one dataset. Their channels are matched by name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.text import listing
from lease_envs.data.readers.video import by_part
from lease_envs.data.transitions import Numbering, Transitions


def matched(parts: Mapping[str, Transitions]) -> list[Transitions]:
    """Each source with its channels in the first one's order."""
    first_name, first = next(iter(parts.items()))
    for name, part in parts.items():
        if odd := sorted({*part.input_names} ^ {*first.input_names}):
            raise LeaseError(
                f"{first_name} and {name} differ in {listing(odd, 10)}. Name the same channels "
                "for all with --observations and --actions."
            )
        if {*part.action_names} != {*first.action_names} or part.discrete != first.discrete:
            raise LeaseError(f"{first_name} and {name} differ in their actions. Name the same.")
    rates = [part.rate for part in parts.values() if part.rate]
    if rates and max(rates) > 1.1 * min(rates):
        raise LeaseError(
            f"The logs were recorded at {min(rates):g} to {max(rates):g} steps a second, so a "
            "step does not mean the same in all. Resample them to one rate, or use some of them."
        )
    return [_in_order_of(first, part) for part in parts.values()]


def join(parts: Mapping[str, Transitions]) -> Transitions:
    """The sources' episodes, one source after the other, with the first one's channels."""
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
