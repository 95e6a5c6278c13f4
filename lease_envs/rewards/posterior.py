"""The posterior over a linear reward's weights, sampled by Hamiltonian Monte Carlo.

Features come in groups, and the prior expects a few groups to carry most of the reward:

    weight    = sharpness x sqrt(share of the feature's group) x standard normal
    shares    = softmax(level of the group + shift of its kind + sparsity x its heavy-tailed term)
    P(second) = mistakes + (1 - 2 x mistakes) x sigmoid(weights . feature differences)

Sharpness, shifts, sparsity and the rate of mistakes are sampled with the weights, so nothing is
left to tune for a task. Each parameter is a standard normal before its transform, and the chains
run side by side as the rows of one array. Graded clips add the terms in `likelihoods`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lease_envs.base.arrays import sigmoid
from lease_envs.rewards.likelihoods import Fit, Likelihood

CHAINS = 16
ITERATIONS = 80
LEAPFROG_STEPS = 20

# The mean and deviation of three normal priors.
LOG_SPARSITY = (1.0, 0.5)
LOG_SHARPNESS = (3.5, 1.2)
MISTAKE_LOGIT = (-2.5, 1.5)
"""The logit of twice the rate of mistakes. The median rate is 4%, and 20% is within two
deviations."""
KIND_SPREAD = 2.0


@dataclass(frozen=True)
class Groups:
    sizes: np.ndarray
    """[G]: the number of features in each group. A group's features are next to each other."""
    kinds: np.ndarray
    """[G]: each group's kind, from 0."""
    levels: np.ndarray
    """[G]: the log of each group's prior share."""

    @property
    def starts(self) -> np.ndarray:
        return self.sizes.cumsum() - self.sizes

    def with_one_more(self, level: float) -> "Groups":
        """Append a group of one feature, of a kind of its own."""
        kinds = np.r_[self.kinds, self.kinds.max() + 1]
        return Groups(np.r_[self.sizes, 1], kinds, np.r_[self.levels, level])


class Parameters(NamedTuple):
    """The model's parameters in C chains, after their transform from standard normals."""

    weights: np.ndarray
    scales: np.ndarray
    """[C, F]: each weight's prior deviation."""
    doubled_mistakes: np.ndarray
    shares: np.ndarray
    tails: np.ndarray
    tail_slopes: np.ndarray


class Density:
    """The log posterior density of chains [C, size], and its gradient.

    The columns hold F weights, G heavy-tailed terms, one shift for each kind, the parameters of the
    graded likelihoods, the sparsity, the sharpness and the rate of mistakes.

    Args:
        differences: [P, F]: the second segment's features minus the first's.
        labels: [P]: the probability that the second segment is the better one.
        counts: [P]: how many labels each pair counts as.
        groups: The features' groups under the prior.
        graded: Each likelihood of grades, with the features [n, F] of its clips.
    """

    def __init__(
        self,
        differences: np.ndarray,
        labels: np.ndarray,
        counts: np.ndarray,
        groups: Groups,
        graded: Sequence[tuple[Likelihood, np.ndarray]] = (),
    ) -> None:
        dtype = differences.dtype
        self.differences = differences
        self.transposed = np.ascontiguousarray(differences.T)
        self.seconds = (counts * labels).astype(dtype)
        self.firsts = (counts * (1 - labels)).astype(dtype)
        self.sizes = groups.sizes
        self.starts = groups.starts
        self.levels = groups.levels.astype(dtype)
        self.kinds = np.eye(groups.kinds.max() + 1, dtype=dtype)[groups.kinds] * KIND_SPREAD
        self.features = differences.shape[1]
        self.graded = graded
        self.first_own = self.features + sum(self.kinds.shape)
        self.size = self.first_own + sum(likelihood.size for likelihood, _ in graded) + 3

    def _graded_fits(self, x: np.ndarray, p: Parameters) -> Iterator[tuple[Fit, np.ndarray]]:
        first = self.first_own
        for likelihood, features in self.graded:
            own = x[:, first : first + likelihood.size]
            first = first + likelihood.size
            yield likelihood.fit(p.weights @ features.T, own, p.doubled_mistakes), features

    def parameters(self, x: np.ndarray) -> Parameters:
        first_shift = self.features + len(self.sizes)
        e = x[:, self.features : first_shift]
        shifts = x[:, first_shift : self.first_own]
        half_sparsity = 0.5 * np.exp(LOG_SPARSITY[0] + LOG_SPARSITY[1] * x[:, -3:-2])
        # Flat below 0 and quadratic above: most groups share one floor, and a few rise far.
        root = np.sqrt(1 + e * e)
        tails = half_sparsity * e * (e + root)
        slopes = half_sparsity * (e + root) ** 2 / root
        logits = self.levels + shifts @ self.kinds.T + tails
        # The floor keeps shares out of the subnormal numbers, which are very slow to multiply.
        shares = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -40))
        shares /= shares.sum(axis=1, keepdims=True)
        sharpness = np.exp(LOG_SHARPNESS[0] + LOG_SHARPNESS[1] * x[:, -2:-1])
        scales = np.repeat(sharpness * np.sqrt(shares), self.sizes, axis=1)
        doubled = sigmoid(MISTAKE_LOGIT[0] + MISTAKE_LOGIT[1] * x[:, -1:])
        return Parameters(scales * x[:, : self.features], scales, doubled, shares, tails, slopes)

    def value(self, x: np.ndarray) -> np.ndarray:
        """Return the log density [C], up to a constant."""
        p = self.parameters(x)
        lean = (1 - p.doubled_mistakes) * np.tanh(0.5 * (p.weights @ self.transposed))
        fit = np.log1p(lean) @ self.seconds + np.log1p(-lean) @ self.firsts
        fit += sum(graded.value for graded, _ in self._graded_fits(x, p))
        return fit - 0.5 * (x * x).sum(axis=1)

    def gradient(self, x: np.ndarray) -> np.ndarray:
        """Return the gradient of `value`. It is written out, since autograd costs several times as
        much."""
        p = self.parameters(x)
        tanh = np.tanh(0.5 * (p.weights @ self.transposed))
        honest = 1 - p.doubled_mistakes
        lean = honest * tanh  # 2 x P(second) - 1
        by_lean = self.seconds / (1 + lean) - self.firsts / (1 - lean)
        by_weight = (by_lean * (1 - tanh * tanh) * (0.5 * honest)) @ self.differences
        by_log_honest = (by_lean * lean).sum(axis=1, keepdims=True)
        by_own = []
        for fit, features in self._graded_fits(x, p):
            by_weight += fit.by_score @ features
            by_log_honest -= fit.by_doubled * (1 - p.doubled_mistakes)
            by_own.append(fit.by_own)
        by_log_scale = np.add.reduceat(by_weight * p.weights, self.starts, axis=1)
        by_log_sharpness = by_log_scale.sum(axis=1, keepdims=True)
        by_logit = 0.5 * (by_log_scale - p.shares * by_log_sharpness)
        parts = [
            by_weight * p.scales,
            by_logit * p.tail_slopes,
            by_logit @ self.kinds,
            *by_own,
            LOG_SPARSITY[1] * (by_logit * p.tails).sum(axis=1, keepdims=True),
            LOG_SHARPNESS[1] * by_log_sharpness,
            -MISTAKE_LOGIT[1] * p.doubled_mistakes * by_log_honest,
        ]
        return np.concatenate(parts, axis=1) - x


def _leapfrog(
    density: Density, x: np.ndarray, step: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return each chain's proposal, and its probability of acceptance."""
    momentum = rng.standard_normal(x.shape, np.float32)
    before = density.value(x) - 0.5 * (momentum * momentum).sum(axis=1)
    step = step * (0.5 + rng.random(step.shape, np.float32))
    for _ in range(LEAPFROG_STEPS):
        x = x + 0.5 * step * momentum
        momentum += step * density.gradient(x)
        x += 0.5 * step * momentum
    gain = density.value(x) - 0.5 * (momentum * momentum).sum(axis=1) - before
    return x, np.exp(np.minimum(np.nan_to_num(gain, nan=-np.inf), 0))


def sample(
    density: Density, rng: np.random.Generator, effort: float = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Draw weights [S, F] and rates of mistakes [S], oldest first. `effort` scales the
    iterations."""
    iterations = round(effort * ITERATIONS)
    x = 0.1 * rng.standard_normal((CHAINS, density.size), np.float32)
    x[:, -2:] = -2, 1  # Low sharpness and many mistakes, so the strongest features rise first.
    step = np.full((CHAINS, 1), 0.03, np.float32)
    draws = []
    for iteration in range(iterations):
        with np.errstate(all="ignore"):  # A proposal that overflows is rejected like any other.
            proposal, chance = _leapfrog(density, x, step, rng)
        x = np.where((rng.random(CHAINS) < chance)[:, None], proposal, x)
        if iteration < iterations // 2:
            step *= np.exp(0.4 * (chance[:, None] - 0.7))
        else:
            draws.append(x)
    found = density.parameters(np.concatenate(draws))
    return found.weights, found.doubled_mistakes[:, 0] / 2
