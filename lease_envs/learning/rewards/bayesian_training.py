"""Fitting the default reward: features from the data, then their weights from the labels."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from threadpoolctl import threadpool_limits

from lease_envs.base.arrays import chunks, column_range, moments
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pairs import SegmentPairs
from lease_envs.learning.rewards.likelihoods import length_feature, likelihoods
from lease_envs.learning.rewards.models import BayesianModel
from lease_envs.learning.rewards.posterior import Density, Groups, sample

KNOTS, WAVES, MEMBERS = 5, 128, 64
MAX_PSEUDO_PAIRS = 256
"""Selected pairs that a refit looks at. Together they weigh the same whatever their number."""
LENGTH_LEVEL = 0.0
"""Before any label, clip length is expected to matter about as much as all inputs together."""
_STATISTICS_ROWS = 4096


class Samples(NamedTuple):
    weights: np.ndarray
    """[S, F], on a basis's scaled features."""
    mistake_rate: float
    contrasts: np.ndarray
    """[P, F]: what each label is about, as in `Basis.contrasts`."""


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
        """Segments [P, L, D] to scaled features, summed with the weights `mask` [P, L]."""
        sums = np.empty((len(segments), len(self.scale)), np.float32)
        for part in chunks(len(segments), max(1, 512 // mask.shape[1])):
            features = self.model.features(segments[part].reshape(-1, segments.shape[-1]))
            steps = mask[part, None].astype(np.float32)
            sums[part] = (steps @ features.reshape(len(steps), mask.shape[1], -1))[:, 0]
        return sums / self.scale

    def contrasts(self, labelled: SegmentPairs) -> np.ndarray:
        """[P, F]: a pair's second clip less its first, or a graded clip less its scale's mean."""
        weights, pairs = labelled.step_weights, ~labelled.graded
        contrasts = self.sums(labelled.second, weights[1])
        contrasts[pairs] -= self.sums(labelled.first[pairs], weights[0, pairs])
        for members in labelled.by_scale().values():
            contrasts[members] -= contrasts[members].mean(axis=0)
        return contrasts

    def posterior(
        self,
        labelled: SegmentPairs,
        rng: np.random.Generator,
        pseudo: tuple[SegmentPairs, float] | None = None,
    ) -> Samples:
        """`pseudo` are pseudo-labelled pairs, with a rate of mistakes that is fixed for them.

        The prior is stated for a clip of the labels' typical length.
        """
        contrasts, length, groups = self.contrasts(labelled), labelled.typical_length, self.groups
        features, pairs = contrasts / length, ~labelled.graded
        if (lengths := length_feature(labelled)) is not None:
            features = np.column_stack([features, lengths])
            groups = groups.with_one_more(LENGTH_LEVEL + np.log(len(groups.sizes)))
        graded = [(found, features[found.members]) for found in likelihoods(labelled)]
        differences, labels = features[pairs], labelled.labels[pairs]
        counts, fixed = np.ones(len(labels)), np.full(len(labels), np.nan)
        if pseudo is not None:
            selected, mistakes = pseudo
            more = np.zeros((len(selected), features.shape[1]), np.float32)
            more[:, : len(self.scale)] = self.contrasts(selected) / length
            differences, labels = np.vstack([differences, more]), np.r_[labels, selected.labels]
            counts = np.r_[counts, np.full(len(more), len(labelled) / len(more))]
            fixed = np.r_[fixed, np.full(len(more), mistakes)]
        density = Density(differences, labels, counts, groups, graded, fixed)
        # Threads gain nothing on such small products, and on a busy machine they stall.
        with threadpool_limits(1, "blas"):
            weights, rates = sample(density, rng)
        return Samples(weights[:, : len(self.scale)] / length, float(rates.mean()), contrasts)

    def fitted(self, samples: Samples) -> BayesianModel:
        weights, mistakes, differences = samples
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
    return basis.fitted(basis.posterior(pairs, rng))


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
    # The selected pairs agree with the reward by construction, so they must not lower its rate.
    mistakes = pretrained.mistake_rate.item()
    samples = basis.posterior(labelled, rng, (selected, mistakes))
    return basis.fitted(samples._replace(mistake_rate=mistakes))
