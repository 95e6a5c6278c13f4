"""Training the paper's reward: pretraining by Eq. 3, and the one refit by Eq. 9."""

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from lease_envs.base.arrays import new_layers
from lease_envs.feedback.pairs import TIE, SegmentPairs
from lease_envs.learning.rewards.mixed_loss import MixedLoss, is_mixed, step_rewards
from lease_envs.learning.rewards.models import NetworkModel
from lease_envs.learning.settings import RewardSettings
from lease_envs.learning.training import minimise, parameters_of, to_numpy, to_tensors


def preference_logits(model: NetworkModel, pairs: SegmentPairs) -> torch.Tensor:
    """Eq. 2: each member's log-odds [M, P] that the second segment is the better one."""
    rewards = step_rewards(model, np.stack([pairs.first, pairs.second]))
    rewards = rewards * torch.from_numpy(pairs.step_weights)
    return (rewards[:, 1] - rewards[:, 0]).sum(-1)


def preference_loss(logits: torch.Tensor, labels: np.ndarray) -> torch.Tensor:
    """Eq. 3: cross-entropy, averaged over pairs and summed over members."""
    targets = torch.from_numpy(labels).expand_as(logits)
    return binary_cross_entropy_with_logits(logits, targets) * len(logits)


def refit_loss(model: NetworkModel, labelled: SegmentPairs, selected: SegmentPairs) -> torch.Tensor:
    """Eq. 9: the mean loss on labelled pairs plus the mean loss on selected generated pairs."""
    first, second = (
        preference_loss(preference_logits(model, pairs), pairs.labels)
        for pairs in (labelled, selected)
    )
    return first + second


def pretrain(
    pairs: SegmentPairs,
    scalers: tuple[np.ndarray, np.ndarray],
    settings: RewardSettings,
    rng: np.random.Generator,
    device: str,
) -> NetworkModel:
    """Train in shuffled passes, until the members get `reward_accuracy` of a pass right."""
    sizes = [pairs.first.shape[-1], *[settings.reward_width] * settings.reward_depth, 1]
    model = to_tensors(
        NetworkModel(*new_layers(settings.reward_members, sizes, rng), *scalers), device
    )
    if is_mixed(pairs):
        mixed = MixedLoss(model, pairs, settings.reward_batch_size, rng)
        minimise(
            mixed,
            parameters_of(model),
            steps=settings.reward_steps,
            learning_rate=settings.reward_learning_rate,
            title="Reward",
            done=lambda step: mixed.accuracy >= settings.reward_accuracy,
        )
        return to_numpy(model)
    waiting: list[np.ndarray] = []
    right: list[np.ndarray] = []

    def loss() -> torch.Tensor:
        if not waiting:
            size = settings.reward_batch_size
            waiting.extend(np.split(rng.permutation(len(pairs)), range(size, len(pairs), size)))
            right.clear()
        batch = pairs[waiting.pop(0)]
        logits = preference_logits(model, batch)
        right.append(((logits > 0).numpy() == (batch.labels > TIE))[:, batch.labels != TIE])
        return preference_loss(logits, batch.labels)

    def accurate(step: int) -> bool:
        return not waiting and bool(np.hstack(right).mean() >= settings.reward_accuracy)

    minimise(
        loss,
        parameters_of(model),
        steps=settings.reward_steps,
        learning_rate=settings.reward_learning_rate,
        title="Reward",
        done=accurate,
    )
    return to_numpy(model)


def refit(
    pretrained: NetworkModel,
    *,
    labelled: SegmentPairs,
    selected: SegmentPairs,
    settings: RewardSettings,
    rng: np.random.Generator,
    device: str,
) -> NetworkModel:
    model = to_tensors(pretrained, device)

    def batch(pairs: SegmentPairs) -> SegmentPairs:
        return pairs[rng.permutation(len(pairs))[: settings.refit_batch_size]]

    mixed = (
        MixedLoss(model, labelled, settings.refit_batch_size, rng) if is_mixed(labelled) else None
    )

    def loss() -> torch.Tensor:
        if mixed is None:
            return refit_loss(model, batch(labelled), batch(selected))
        pseudo = batch(selected)
        return mixed() + preference_loss(preference_logits(model, pseudo), pseudo.labels)

    minimise(
        loss,
        parameters_of(model),
        steps=settings.refit_steps,
        learning_rate=settings.reward_learning_rate,
        title="Reward refit",
    )
    return to_numpy(model)
