"""The two reward models: our Bayesian default, and the paper's ensemble of networks."""

from dataclasses import dataclass

from lease_envs.base.arrays import Array, forward, namespace, relu


@dataclass(frozen=True, eq=False)
class BayesianModel:
    """For D inputs, O of them observed, there are F = D + O + K x D + R features: each
    standardised input, a linear forecast of the next observation, each input's distances from K
    knots, and R random waves over all inputs together."""

    input_mean: Array
    input_std: Array
    low: Array
    """[D]. Inputs are held to the data's range, so the reward cannot be grown by leaving it."""
    high: Array
    forecast: Array
    """[D, O]. People judge a step by where it leads as much as by where it starts."""
    knots: Array
    """[D, K]"""
    frequencies: Array
    """[D, R]"""
    phases: Array
    weights: Array
    """[M, F]"""
    biases: Array
    """[M, 1]. They give each member a mean of 0 on the data."""
    mean_weights: Array
    mean_bias: Array
    mistake_rate: Array
    """[1]: the estimated share of answers that are wrong however clear the pair."""
    action_count: Array | None = None
    """[1]: how many of the last inputs are one one-hot action. None for continuous actions."""

    def features(self, inputs: Array) -> Array:
        """Raw observations and actions [N, D] to [N, F]."""
        xp = namespace(inputs)
        z = (xp.minimum(xp.maximum(inputs, self.low), self.high) - self.input_mean) / self.input_std
        bends = abs(z[:, :, None] - self.knots).reshape(len(z), -1)
        waves = xp.cos(z @ self.frequencies + self.phases)
        return xp.concatenate([z, z @ self.forecast, bends, waves], axis=1)

    def members(self, inputs: Array) -> Array:
        """[N, D] to each member's reward [M, N]."""
        return self.weights @ self.features(inputs).T + self.biases

    def mean(self, inputs: Array) -> Array:
        return self.features(inputs) @ self.mean_weights + self.mean_bias


@dataclass(frozen=True, eq=False)
class NetworkModel:
    weights: list[Array]
    biases: list[Array]
    input_mean: Array
    input_std: Array
    action_count: Array | None = None

    def members(self, inputs: Array) -> Array:
        """Raw observations and actions [N, O + A] to each member's reward [M, N]."""
        x = forward((inputs - self.input_mean) / self.input_std, self.weights, self.biases, relu)
        return namespace(x).tanh(x[..., 0])

    def mean(self, inputs: Array) -> Array:
        return self.members(inputs).mean(0)
