"""What is decided before any network trains: roles, memory, the reward's inputs and episode
length."""

from dataclasses import dataclass, replace

import numpy as np

from lease_envs.data.features import Features
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.imagined import ImaginedLabels
from lease_envs.feedback.preferences import Preferences
from lease_envs.identify.memory_length import memory_length
from lease_envs.identify.roles import find_roles
from lease_envs.policies.episode_weighting import effective_episodes
from lease_envs.rewards.fitting import choose_features
from lease_envs.settings import Settings

MIN_EPISODES = 15
"""With fewer episodes, a held-out tenth is too few to validate the judge on."""
PIECES = 60
PIECE_LENGTHS = (100, 1000)


@dataclass(frozen=True)
class Structure:
    data: Transitions
    """The logs as they were given, with their channels' final roles and memory."""
    features: Features
    """The reward's inputs."""
    piece_length: int | None
    """The length that a few long runs are cut to."""


def learning_states(data: Transitions, piece_length: int | None) -> Transitions:
    """Return the logs as models and agents see them: with their history, and long runs in
    pieces."""
    states = data.with_past()
    return states.cut(piece_length) if piece_length else states


def find_structure(
    data: Transitions, labels: Preferences, settings: Settings, imagined: ImaginedLabels
) -> Structure:
    finding = settings.structure == "found"
    data = find_roles(data) if finding else replace(data, channels=data.channels.as_stated())
    features = choose_features(data, labels, settings, imagined)
    memory = data.channels.memory
    if memory is None:
        needed = features.needs_past or data.channels.limits_changes
        memory = max(memory_length(data) if finding else 0, int(needed))
    channels = replace(data.channels, memory=memory)
    return Structure(
        data=replace(data, channels=channels),
        features=replace(features, channels=channels),
        piece_length=_piece_length(data) if finding else None,
    )


def _piece_length(data: Transitions) -> int | None:
    lengths = data.episode_lengths
    length = int(np.clip(len(data) // PIECES, *PIECE_LENGTHS))
    few = effective_episodes(np.ones(len(lengths)), lengths) < MIN_EPISODES
    return length if few and lengths.max() >= 2 * length else None
