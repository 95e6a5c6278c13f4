"""Training the paper's reward networks: pretraining by Eq. 3, and the one refit by Eq. 9.

`MixedLoss` extends the paper's loss to ratings, rankings and clips of unequal length.
"""

from collections import deque

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from lease_envs.base.arrays import new_layers
from lease_envs.base.devices import to_numpy, to_tensors
from lease_envs.base.optimisers import minimise, parameters_of
from lease_envs.feedback.preferences import TIE, SegmentPairs
from lease_envs.rewards.likelihoods import LOG_PRECISION, length_feature, likelihoods
from lease_envs.rewards.reward import NetworkModel
from lease_envs.settings import RewardSettings

MAX_STEPS_A_CLIP = 100
STEPS_A_BATCH = 12_800
_FIRST_UPDATES = 100
_UPDATES = 3
_LENGTH_SPREAD = 30.0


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
    """Train in shuffled epochs, until an epoch's accuracy reaches `reward_accuracy`."""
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


def is_mixed(labelled: SegmentPairs) -> bool:
    """Return whether the labels need `MixedLoss`."""
    return labelled.grades is not None or labelled.second_lengths is not None


def step_rewards(model: NetworkModel, steps: np.ndarray) -> torch.Tensor:
    """Map steps [..., O + A] to each member's rewards [M, ...], on the CPU, where the labels
    are."""
    inputs = torch.from_numpy(steps).flatten(0, -2).to(model.input_mean.device)
    return model.members(inputs).unflatten(1, steps.shape[:-1]).cpu()


class MixedLoss:
    """The loss for labels of any kind. Its gradient is that of the mean loss, summed over members.

    Each call takes a batch of the pairs and all graded clips, and a sample of a long clip's steps.
    The weight of clip length and the ratings' cutoffs are fitted first, so that the networks learn
    only what those cannot explain.
    """

    def __init__(
        self, model: NetworkModel, labelled: SegmentPairs, batch_size: int, rng: np.random.Generator
    ) -> None:
        self._model = model
        self._labelled = labelled
        self._batch_size = batch_size
        self._rng = rng
        self._pairs = np.flatnonzero(~labelled.graded)
        self._graded = np.flatnonzero(labelled.graded)
        self._likelihoods = likelihoods(labelled)
        self._compared = labelled.comparisons()
        self._counted = labelled.step_weights[0].sum(axis=1)
        lengths = length_feature(labelled)
        members = len(model.weights[0])
        self._lengths = torch.zeros(len(labelled)) if lengths is None else torch.from_numpy(lengths)
        sizes = [1, *(max(found.size - 1, 0) for found in self._likelihoods)]
        self._extras = [torch.zeros(members, size, requires_grad=True) for size in sizes]
        """The weight of length and then each likelihood's cutoffs, as standard normals."""
        self._optimiser = torch.optim.Adam(self._extras, 0.05)
        self._right: deque[np.ndarray] = deque(maxlen=len(self._pairs) // batch_size + 1)

    @property
    def accuracy(self) -> float:
        """The training accuracy over about the last epoch, or 0 during the first one."""
        right = np.hstack(self._right)
        return float(right.mean()) if right.size and len(self._right) == self._right.maxlen else 0

    def _scores(self, side: int, chosen: np.ndarray) -> torch.Tensor:
        labelled = self._labelled
        count = min(MAX_STEPS_A_CLIP, max(STEPS_A_BATCH // len(chosen), 8), labelled.first.shape[1])
        shares = (np.arange(count) + self._rng.random((len(chosen), 1))) / count
        steps = (shares * labelled.side_lengths[side, chosen, None]).astype(int)
        inputs = (labelled.first, labelled.second)[side][chosen[:, None], steps]
        rewards = step_rewards(self._model, inputs)
        return rewards.mean(-1) * torch.from_numpy(self._counted[chosen])

    def _with_length(self, contrasts: torch.Tensor) -> torch.Tensor:
        return contrasts + _LENGTH_SPREAD * self._extras[0] * self._lengths

    def _loss(self, contrasts: torch.Tensor, pairs: np.ndarray) -> torch.Tensor:
        logits = self._with_length(contrasts)
        labels = torch.from_numpy(self._labelled.labels[pairs])
        loss = binary_cross_entropy_with_logits(
            logits[:, pairs], labels.expand(len(logits), -1), reduction="sum"
        ) * (len(self._pairs) / max(len(pairs), 1))
        for likelihood, own in zip(self._likelihoods, self._extras[1:], strict=True):
            scores = logits[:, likelihood.members]
            if likelihood.size:  # A precision of 1, so that the networks' scores are log-odds.
                own = pad(own, (1, 0), value=-LOG_PRECISION[0] / LOG_PRECISION[1])
            no_mistakes = np.zeros((len(scores), 1), np.float32)
            fit = likelihood.fit(scores.detach().numpy(), own.detach().numpy(), no_mistakes)
            for values, slopes in ((scores, fit.by_score), (own, fit.by_own)):
                loss = loss - (values * torch.tensor(slopes)).sum()
        return loss

    def __call__(self) -> torch.Tensor:
        pairs = self._rng.permutation(self._pairs)[: self._batch_size]
        contrasts = torch.zeros(len(self._extras[0]), len(self._labelled))
        if len(pairs):
            contrasts[:, pairs] = self._scores(1, pairs) - self._scores(0, pairs)
        if len(self._graded):
            contrasts[:, self._graded] = self._scores(0, self._graded)
        for _ in range(_UPDATES if self._right else _FIRST_UPDATES):
            self._optimiser.zero_grad()
            prior = sum(extra.square().sum() for extra in self._extras) / 2
            (self._loss(contrasts.detach(), pairs) + prior).backward()
            self._optimiser.step()
        logits = self._with_length(contrasts).detach().numpy()
        first, second, labels = self._compared
        implied = first != second
        second_wins = logits[:, second] - logits[:, first] * implied > 0
        seen = (implied | np.isin(first, pairs)) & (labels != TIE)
        self._right.append((second_wins == (labels > TIE))[:, seen])
        return self._loss(contrasts, pairs) / len(self._labelled)
