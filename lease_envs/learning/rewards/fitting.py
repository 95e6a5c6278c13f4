"""Fit either reward model to labelled pairs."""

from dataclasses import replace

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pairs import Preferences, SegmentPairs
from lease_envs.learning.rewards import bayesian_training
from lease_envs.learning.rewards.models import NetworkModel
from lease_envs.learning.rewards.reward import Reward, RewardModel
from lease_envs.learning.settings import Settings


def fit_reward(
    data: Transitions,
    preferences: Preferences,
    seed: int = 0,
    model: str = "bayesian",
    **settings: object,
) -> Reward:
    """Learn a reward from labels alone, without refinement.

    The result maps raw `observations` [N, O] and `actions` [N, A] to rewards [N]. `model="paper"`
    gives the paper's ensemble of networks. `settings` are those of `build`.
    """
    resolved = Settings().updated(seed=seed, model=model, **settings).for_task(None)
    return pretrain(data, preferences.on(data).segments(data), resolved)


def check_labels(labelled: Preferences | SegmentPairs) -> None:
    if not len(labelled):
        raise LeaseError("There are no labels to learn from. Answer some pairs first or second.")
    if labelled.informative:
        return
    if labelled.graded.any():
        raise LeaseError(
            f"None of the {len(labelled)} labels puts one clip above another. Add clips that are "
            "rated differently, such as failures beside successes."
        )
    raise LeaseError(
        f"All {len(labelled)} labels are ties, which say nothing about what is better. "
        "Answer some pairs first or second."
    )


def pretrain(
    data: Transitions, pairs: SegmentPairs, settings: Settings, device: str = "cpu"
) -> Reward:
    """Line 3 of Algorithm 1. Only the paper's networks train on `device`."""
    check_labels(pairs)
    rng = settings.stream("reward")
    model: RewardModel
    if settings.reward.model == "paper":
        from lease_envs.learning.rewards import network_training  # Only this model needs torch.

        model = network_training.pretrain(data, pairs, settings.reward, rng, device)
    else:
        model = bayesian_training.pretrain(data, pairs, rng)
    if data.discrete:
        model = replace(model, action_count=np.array(data.actions.shape[1:], np.int64))
    return Reward(model).transformed(data, settings.reward.reward_transform)


def refit(
    pretrained: Reward,
    data: Transitions,
    labelled: SegmentPairs,
    selected: SegmentPairs,
    settings: Settings,
    device: str = "cpu",
) -> Reward:
    """Line 11 of Algorithm 1."""
    rng, model = settings.stream("refit"), pretrained.model
    if isinstance(model, NetworkModel):
        from lease_envs.learning.rewards import network_training

        model = network_training.refit(model, labelled, selected, settings.reward, rng, device)
    else:
        model = bayesian_training.refit(model, data, labelled, selected, rng)
    return Reward(model).transformed(data, settings.reward.reward_transform)
