"""Fitting the default reward: features from the data, then their weights from the labels."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from lease_envs.base.arrays import chunks, column_range, moments
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pairs import SegmentPairs
from lease_envs.learning.rewards.models import BayesianModel
from lease_envs.learning.rewards.posterior import Density, Groups, sample

KNOTS, WAVES, MEMBERS = 5, 128, 64
MAX_PSEUDO_PAIRS = 256
"""Selected pairs that a refit looks at. Together they weigh the same whatever their number."""
_STATISTICS_ROWS = 4096


@dataclass(frozen=True)
class Basis:
    """A model's features, and what it takes to give each group of them unit variance."""

    model: BayesianModel
    mean: np.ndarray
    scale: np.ndarray
    groups: Groups

    @classmethod
    def draw(cls, data: Transitions, rng: np.random.Generator) -> Self:
        inputs = data.inputs(rows := data.spread_rows(_STATISTICS_ROWS))
        low, high = np.hstack([column_range(data.observations), column_range(data.actions)])
        mean, std = moments(inputs)
        # An input that only varies in rows outside the sample is measured by its range.
        std = np.where((np.ptp(inputs, axis=0) == 0) & (high > low), high - low, std)
        z, width = (inputs - mean) / std, data.observations.shape[1]
        following = (data.next_observations[rows] - mean[:width]) / std[:width]
        ridge = 1e-3 * len(z) * np.eye(len(mean))
        drawn = (
            np.linalg.solve(z.T @ z + ridge, z.T @ following),
            np.quantile(z, np.arange(1, KNOTS + 1) / (KNOTS + 1), axis=0).T,
            rng.standard_normal((len(mean), WAVES)) / len(mean) ** 0.5,
            rng.uniform(0, 2 * np.pi, WAVES),
        )
        fixed, unfitted = [array.astype(np.float32) for array in drawn], [np.zeros(0)] * 5
        return cls.of(BayesianModel(mean, std, low, high, *fixed, *unfitted), data)

    @classmethod
    def of(cls, model: BayesianModel, data: Transitions) -> Self:
        """Three kinds of group: one input or forecast, one input's bends, and all the waves."""
        width, knots = model.knots.shape
        counts = [sum(model.forecast.shape), width, 1]
        groups = Groups(
            sizes=np.repeat([1, knots, len(model.phases)], counts),
            kinds=np.repeat([0, 1, 2], counts),
            levels=np.repeat([0, -1, np.log(width)], counts),
        )
        features = model.features(data.inputs(data.spread_rows(_STATISTICS_ROWS)))
        spread = np.sqrt(np.add.reduceat(features.var(axis=0), groups.starts))
        scale = np.repeat(np.where(spread > 1e-3, spread, 1), groups.sizes)
        return cls(model, features.mean(axis=0), scale, groups)

    def sums(self, segments: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Segments [P, L, D] with their `mask` [P, L] to scaled features summed over steps."""
        sums = np.empty((len(segments), len(self.scale)), np.float32)
        for part in chunks(len(segments), max(1, 512 // mask.shape[1])):
            features = self.model.features(segments[part].reshape(-1, segments.shape[-1]))
            steps = mask[part, None].astype(np.float32)
            sums[part] = (steps @ features.reshape(len(steps), mask.shape[1], -1))[:, 0]
        return sums / self.scale

    def differences(self, pairs: SegmentPairs) -> np.ndarray:
        return self.sums(pairs.second, pairs.mask) - self.sums(pairs.first, pairs.mask)

    def posterior(
        self,
        differences: np.ndarray,
        labels: np.ndarray,
        length: float,
        rng: np.random.Generator,
        counts: np.ndarray | None = None,
    ) -> tuple[np.ndarray, float]:
        """Samples [S, F] of the weights on `differences`, and the mean rate of mistakes.

        `length` is that of a typical labelled segment, for which the prior is stated.
        """
        counts = np.ones(len(labels)) if counts is None else counts
        density = Density(differences / length, labels, counts, self.groups)
        # Threads gain nothing on such small products, and on a busy machine they stall.
        with threadpool_limits(1, "blas"):
            weights, mistakes = sample(density, rng)
        return weights / length, float(mistakes.mean())

    def fitted(
        self, weights: np.ndarray, mistakes: float, differences: np.ndarray
    ) -> BayesianModel:
        # Clear labels bound sharpness only from below. At one common sharpness, the members differ
        # in what they prefer and not in magnitude, and no large sample rules the mean.
        magnitudes = np.sqrt(np.mean((weights @ differences.T) ** 2, axis=1, keepdims=True)) + 1e-12
        weights = weights * (np.median(magnitudes) / magnitudes) / self.scale
        mean, members = weights.mean(axis=0), weights[:: -(len(weights) // MEMBERS - 1)][:MEMBERS]
        members = members - members.mean(axis=0) + mean
        return replace(
            self.model,
            weights=members,
            biases=-(members @ self.mean)[:, None],
            mean_weights=mean,
            mean_bias=-(mean @ self.mean)[None],
            mistake_rate=np.array([mistakes], np.float32),
        )


def pretrain(data: Transitions, pairs: SegmentPairs, rng: np.random.Generator) -> BayesianModel:
    basis = Basis.draw(data, rng)
    differences, length = basis.differences(pairs), float(pairs.lengths.mean())
    return basis.fitted(*basis.posterior(differences, pairs.labels, length, rng), differences)


def refit(
    pretrained: BayesianModel,
    data: Transitions,
    labelled: SegmentPairs,
    selected: SegmentPairs,
    rng: np.random.Generator,
) -> BayesianModel:
    """Eq. 9 as a likelihood: the selected pairs together weigh as much as the labelled ones."""
    basis = Basis.of(pretrained, data)
    selected = selected[rng.permutation(len(selected))[:MAX_PSEUDO_PAIRS]]
    real, pseudo = basis.differences(labelled), basis.differences(selected)
    # Pseudo-labels have no mistakes by construction, so they cannot speak to that rate.
    weights, _ = basis.posterior(
        np.concatenate([real, pseudo]),
        np.concatenate([labelled.labels, selected.labels]),
        float(labelled.lengths.mean()),
        rng,
        counts=np.repeat([1, len(real) / len(pseudo)], [len(real), len(pseudo)]),
    )
    return basis.fitted(weights, pretrained.mistake_rate.item(), real)
