"""Fitting the default reward: a fixed basis of features, and a posterior over their weights."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from threadpoolctl import threadpool_limits

from lease_envs.base.arrays import chunks, column_range, moments
from lease_envs.data.features import Features
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.preferences import SegmentPairs
from lease_envs.rewards.likelihoods import length_feature, likelihoods
from lease_envs.rewards.posterior import Density, Groups, sample
from lease_envs.rewards.reward import BayesianModel

KNOTS = 5
FOURIER_FEATURES = 128
MEMBERS = 64
SETPOINT_LEVEL = 2.0
POOLED_LEVELS = (7.0, 5.0)
"""Prior log weights, relative to any other input: `SETPOINT_LEVEL` for the distance from one set
point, and these for the two sums of `_pooled`."""
_FORECAST_KINDS = ("value", "sine", "cosine")
LENGTH_LEVEL = 0.0
"""Under the prior, a clip's length matters about as much as all inputs together."""
_STATISTICS_ROWS = 4096


class Samples(NamedTuple):
    """Draws from the posterior."""

    weights: np.ndarray
    """[S, F]: the weights of the basis's scaled features."""
    mistake_rate: float
    contrasts: np.ndarray
    """[P, F]: each label's feature difference, as in `Basis.contrasts`."""


@dataclass(frozen=True)
class Basis:
    """A model's features, and the scales that give each group of them unit variance."""

    model: BayesianModel
    inputs: Features
    """The model's inputs, which are derived from a step."""
    pooled: np.ndarray
    """[F, E]: further features, as sums of the model's own."""
    mean: np.ndarray
    scale: np.ndarray
    groups: Groups

    @classmethod
    def draw(cls, data: Transitions, inputs: Features, rng: np.random.Generator) -> Self:
        """Place the knots at quantiles of the data, and draw the random Fourier features."""
        rows = data.spread_rows(_STATISTICS_ROWS)
        seen = inputs(data.inputs(rows))
        ranges = [column_range(inputs(data.inputs(part))) for part in chunks(len(data), 1 << 16)]
        low, high = column_range(np.vstack(ranges))
        mean, std = moments(seen)
        # An input that only varies in rows outside the sample is measured by its range.
        std = np.where((np.ptp(seen, axis=0) == 0) & (high > low), high - low, std)
        z = (seen - mean) / std
        following = inputs(np.hstack([data.next_observations[rows], data.actions[rows]]))
        kinds = np.array([feature.kind for feature in inputs.listed])
        ahead = ((following - mean) / std)[:, np.isin(kinds, _FORECAST_KINDS)]
        penalty = 1e-3 * len(z) * np.eye(len(mean))
        forecast = np.linalg.solve(z.T @ z + penalty, z.T @ ahead)
        knots = np.quantile(z, np.arange(1, KNOTS + 1) / (KNOTS + 1), axis=0).T
        unfitted = np.zeros(0)
        model = BayesianModel(
            input_mean=mean,
            input_std=std,
            low=low,
            high=high,
            forecast=forecast.astype(np.float32),
            knots=knots.astype(np.float32),
            frequencies=(
                rng.standard_normal((len(mean), FOURIER_FEATURES)) / len(mean) ** 0.5
            ).astype(np.float32),
            phases=rng.uniform(0, 2 * np.pi, FOURIER_FEATURES).astype(np.float32),
            weights=unfitted,
            biases=unfitted,
            mean_weights=unfitted,
            mean_bias=unfitted,
            mistake_rate=unfitted,
        )
        return cls.of(model, data, inputs)

    @classmethod
    def of(cls, model: BayesianModel, data: Transitions, inputs: Features) -> Self:
        """Group the features for the prior.

        A group is one linear term, one input's hinge features, or all the Fourier features
        together.
        """
        width, knots = model.knots.shape
        pooled = _pooled(model, inputs)
        counts = [sum(model.forecast.shape), width, 1, pooled.shape[1]]
        levels = [
            SETPOINT_LEVEL * _to_setpoints(inputs),
            np.zeros(model.forecast.shape[1]),
            np.full(width, -1),
            [np.log(width)],
            POOLED_LEVELS[: pooled.shape[1]],
        ]
        groups = Groups(
            sizes=np.repeat([1, knots, len(model.phases), 1], counts),
            kinds=np.repeat([0, 1, 2, 0], counts),
            levels=np.concatenate(levels),
        )
        features = model.features(inputs(data.inputs(data.spread_rows(_STATISTICS_ROWS))))
        features = np.hstack([features, features @ pooled])
        spread = np.sqrt(np.add.reduceat(features.var(axis=0), groups.starts))
        return cls(
            model=model,
            inputs=inputs,
            pooled=pooled,
            mean=features.mean(axis=0)[: len(pooled)],
            scale=np.repeat(np.where(spread > 1e-3, spread, 1), groups.sizes),
            groups=groups,
        )

    def sums(self, segments: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Sum the scaled features of segments [P, L, D] over their steps, with the weights `mask`
        [P, L]."""
        sums = np.empty((len(segments), len(self.pooled)), np.float32)
        for part in chunks(len(segments), max(1, 512 // mask.shape[1])):
            features = self.model.features(
                self.inputs(segments[part].reshape(-1, segments.shape[-1]))
            )
            steps = mask[part, None].astype(np.float32)
            sums[part] = (steps @ features.reshape(len(steps), mask.shape[1], -1))[:, 0]
        return np.hstack([sums, sums @ self.pooled]) / self.scale

    def contrasts(self, labelled: SegmentPairs) -> np.ndarray:
        """Return [P, F]: a pair's second clip minus its first, or a graded clip minus its scale's
        mean."""
        weights = labelled.step_weights
        pairs = ~labelled.graded
        contrasts = self.sums(labelled.second, weights[1])
        contrasts[pairs] -= self.sums(labelled.first[pairs], weights[0, pairs])
        for members in labelled.by_scale().values():
            contrasts[members] -= contrasts[members].mean(axis=0)
        return contrasts

    def posterior(self, labelled: SegmentPairs, rng: np.random.Generator) -> Samples:
        """Sample the weights. The prior is stated for a clip of the labels' typical length."""
        contrasts = self.contrasts(labelled)
        length = labelled.typical_length
        groups = self.groups
        features = contrasts / length
        pairs = ~labelled.graded
        if (lengths := length_feature(labelled)) is not None:
            features = np.column_stack([features, lengths])
            groups = groups.with_one_more(LENGTH_LEVEL + np.log(len(groups.sizes)))
        graded = [(found, features[found.members]) for found in likelihoods(labelled)]
        labels = labelled.labels[pairs]
        density = Density(features[pairs], labels, np.ones(len(labels)), groups, graded)
        # Threads gain nothing on such small products, and on a busy machine they stall.
        with threadpool_limits(1, "blas"):
            weights, rates = sample(density, rng)
        return Samples(weights[:, : len(self.scale)] / length, float(rates.mean()), contrasts)

    def fitted(self, samples: Samples) -> BayesianModel:
        """Turn posterior samples into a model with `MEMBERS` members."""
        weights, mistakes, differences = samples
        # Consistent labels bound the reward's scale only from below. With one scale for all, the
        # samples differ only in what they prefer, and no large one dominates the mean.
        magnitudes = np.sqrt(np.mean((weights @ differences.T) ** 2, axis=1, keepdims=True)) + 1e-12
        weights = weights * (np.median(magnitudes) / magnitudes) / self.scale
        own, pooled = np.split(weights, [len(self.pooled)], axis=1)
        weights = own + pooled @ self.pooled.T
        mean = weights.mean(axis=0)
        members = weights[:: -(len(weights) // MEMBERS - 1)][:MEMBERS]
        members = members - members.mean(axis=0) + mean
        return replace(
            self.model,
            weights=members,
            biases=-(members @ self.mean)[:, None],
            mean_weights=mean,
            mean_bias=-(mean @ self.mean)[None],
            mistake_rate=np.array([mistakes], np.float32),
        )


def _to_setpoints(inputs: Features) -> np.ndarray:
    """Return which inputs are a channel's distance from its set point [D]."""
    setpoints = dict(inputs.channels.loops)
    return np.array(
        [f.kind == "distance" and setpoints.get(f.column) == f.other for f in inputs.listed]
    )


def _pooled(model: BayesianModel, inputs: Features) -> np.ndarray:
    """Return [F, 2]: the sum of all set point distances, and the sum of their logarithms.

    The logarithm suits a person who minds a small error nearly as much as a large one. Without set
    points the result is [F, 0].

    Someone who cares about one set point probably cares about all. With only a separate term for
    each, a hundred labels often give one of them all the weight, and a policy then neglects the
    rest.
    """
    first_hinge = sum(model.forecast.shape)
    pooled = np.zeros((first_hinge + model.knots.size + len(model.phases), 2), np.float32)
    places = np.flatnonzero(_to_setpoints(inputs))
    sizes = model.input_std[places]
    # Distances of similar size are assumed to share a unit. Others are standardised.
    pooled[places, 0] = sizes / sizes.mean() if len(sizes) and sizes.max() < 3 * sizes.min() else 1
    for place in places:
        least, most = (
            np.array([model.low, model.high])[:, place] - model.input_mean[place]
        ) / model.input_std[place]
        gaps = np.r_[least, model.knots[place], most] - least
        steps = np.maximum(np.diff(gaps), 1e-6)
        slopes = np.diff(np.log(gaps + max(gaps[1], 1e-3))) / steps
        pooled[place, 1] = (slopes[0] + slopes[-1]) / 2
        pooled[first_hinge + place * KNOTS + np.arange(KNOTS), 1] = np.diff(slopes) / 2
    return pooled[:, pooled.any(axis=0)]


def pretrain(
    data: Transitions, inputs: Features, pairs: SegmentPairs, rng: np.random.Generator
) -> BayesianModel:
    basis = Basis.draw(data, inputs, rng)
    return basis.fitted(basis.posterior(pairs, rng))
