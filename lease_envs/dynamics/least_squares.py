"""The linear model with lags (ARX), which is the floor of the transition model.

A plant's networks only correct it, and a robot's compete with it. For each channel, a network is
used only if it wins on held-out episodes.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import lsq_linear

from lease_envs.base.arrays import moments
from lease_envs.data.features import Feature
from lease_envs.dynamics.ensemble import Dynamics
from lease_envs.dynamics.logged_steps import LoggedSteps
from lease_envs.identify.regression import (
    BLOCKS,
    FOLDS,
    MATERIAL,
    ROWS_A_REGRESSOR,
    RUN,
    Regression,
    nested_gain,
    recent_past,
    short_folds,
)
from lease_envs.settings import is_small_plant

PENALTIES = (1e-8, 1e-6, 1e-4, 1e-2, 1.0)
"""Cross-validation chooses one of these ridge penalties for each channel."""
STABILISING_PENALTY = 1e-4
"""The least penalty of a plant whose rollouts diverge with a smaller one.

Where one reading follows from others, as a position does from a speed, their weights can be huge
and cancel on every logged step. The model's own small errors upset that balance. This penalty only
shrinks combinations of inputs that vary by less than `EXACT`, which no test counts as excited.
"""
STARTS = 200
TRACE = 0.02
"""A robot's networks keep this share where they lose. Exact lines would agree everywhere, whereas
the networks' disagreement still tells where the data ends."""


def _has_feedforward(steps: LoggedSteps) -> bool:
    """Test whether the logged actions respond to a disturbance.

    Their past then stands in for the disturbance's past, which an observation does not hold. So
    that past must be among the regressors, or the actions are credited with its effect.
    """
    data = steps.data
    rows = np.flatnonzero(data.ages > 0)
    rows = steps.with_whole_history(rows)
    if not (steps.disturbances and data.has_past) or len(rows) < BLOCKS * ROWS_A_REGRESSOR:
        return False
    history = np.delete(data.observations[rows], steps.disturbances, axis=1)
    pasts = [recent_past(data.readings[:, c], rows, data.ages[rows]) for c in steps.disturbances]
    regression = Regression({"history": history, "disturbances": np.hstack(pasts)})
    moves = data.actions[rows] - data.actions[rows - 1]
    without, with_them = (regression.residuals(n, moves) for n in (["history"], regression.names))
    return bool(nested_gain(without, with_them, moves).material.any())


def _ridge(gram: np.ndarray, product: np.ndarray, penalty: float) -> np.ndarray:
    return np.linalg.solve(gram + penalty * np.eye(len(gram)), product)


def _chosen_penalties(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each channel's penalty [P]: the smallest whose cross-validated error is about least.

    Shrinking hides the effect of an action that is seldom excited, at almost no cost in error.
    """
    folds = short_folds(len(inputs))
    parts = [(inputs[folds == fold], targets[folds == fold]) for fold in range(FOLDS)]
    grams = [x.T @ x for x, _ in parts]
    products = [x.T @ y for x, y in parts]
    errors = np.zeros((len(PENALTIES), targets.shape[1]))
    for (x, y), gram, product in zip(parts, grams, products, strict=True):
        for row, penalty in zip(errors, PENALTIES, strict=True):
            weights = _ridge(sum(grams) - gram, sum(products) - product, penalty * len(inputs))
            row += np.square(x @ weights - y).sum(axis=0)
    near_best = errors <= (1 + MATERIAL / 10) * errors.min(axis=0)
    return np.array(PENALTIES)[near_best.argmax(axis=0)] * len(inputs)


def _with_signs(
    gram: np.ndarray,
    product: np.ndarray,
    variance: float,
    signed: Sequence[tuple[list[int], np.ndarray]],
) -> np.ndarray:
    """Solve the normal equations so that some actions' effects have their stated signs.

    Each of `signed` lists an action's inputs, and the factors that turn their weights into effects
    of the stated sign. No running sum of those effects may be negative. Their total is at least its
    standard error, since the effect is known to exist.
    """
    to_weights = np.eye(len(gram))
    least = np.full(len(gram), -np.inf)
    for columns, factors in signed:
        differences = np.eye(len(columns)) - np.eye(len(columns), k=-1)
        to_weights[np.ix_(columns, columns)] = differences / factors[:, None]
        least[columns] = 0
    gram = to_weights.T @ gram @ to_weights
    totals = [columns[-1] for columns, _ in signed]
    least[totals] = np.sqrt(variance * np.linalg.inv(gram)[totals, totals])
    root = np.linalg.cholesky(gram)
    right = np.linalg.solve(root, to_weights.T @ product)
    return to_weights @ lsq_linear(root.T, right, (least, np.inf), method="bvls").x


def _stated_effects(steps: LoggedSteps, place: int) -> list[tuple[int, int]]:
    """List each action that has a stated effect on a measured channel, with its sign."""
    channels = steps.data.channels
    signs = (dict(action.effects).get(channels.measured[place]) for action in channels.actions)
    return [(action, sign) for action, sign in enumerate(signs) if sign]


def _fit(
    steps: LoggedSteps, model: Dynamics, rows: np.ndarray, members: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the weights [members, F + 1 + lags, P] of the inputs, of a constant, and of any
    `disturbance_lags`. Each member weights runs of rows at random: the Bayesian bootstrap."""
    rows = steps.with_whole_history(rows)
    inputs = (steps.inputs(rows).astype(float) - model.input_mean) / model.input_std
    lags = np.zeros((len(rows), 0)) if steps.feedforward is None else steps.disturbance_lags(rows)
    table = np.hstack([inputs, lags / (sizes := moments(lags)[1])])
    targets = replace(steps, feedforward=None).targets(rows, model).astype(float)
    centre, level = table.mean(axis=0), targets.mean(axis=0)
    table -= centre
    targets -= level
    penalties = _chosen_penalties(table, targets).clip(min=steps.least_penalty * len(table))
    fitted = np.empty((members, table.shape[1], targets.shape[1]))
    for weights in fitted:
        shares = rng.exponential(size=len(rows) // RUN + 1).repeat(RUN)
        weighted = table.T * shares[: len(rows)]
        gram, product = weighted @ table, weighted @ targets
        for place, penalty in enumerate(penalties):
            weights[:, place] = _ridge(gram, product[:, place], penalty)
            signed = [
                (columns := steps.lags_of(action), sign / model.input_std[columns])
                for action, sign in _stated_effects(steps, place)
            ]
            if signed:
                variance = np.var(table @ weights[:, place] - targets[:, place])
                penalised = gram + penalty * np.eye(len(gram))
                weights[:, place] = _with_signs(penalised, product[:, place], variance, signed)
    own, lagged = np.split(fitted, [inputs.shape[1]], axis=1)
    constants = (level - centre @ fitted)[:, None]
    return np.hstack([own, constants, lagged / sizes[:, None]], dtype=np.float32)


def _with_linear(model: Dynamics, weights: np.ndarray) -> Dynamics:
    count = len(model.input_mean)
    return replace(model, skip=weights[:, :count], intercept=weights[:, count : count + 1])


def _with_start_up(steps: LoggedSteps, model: Dynamics) -> Dynamics:
    """Add the correction for the made-up history of an episode's first steps.

    At each age it is linear in the episode's first readings, which tell where the actuators were.
    Where the logs have few real starts, runs are cut to give more.
    """
    data = steps.data
    memory = steps.stepper.memory
    listed = steps.stepper.features.listed
    if not memory.steps:
        return model
    measured = data.channels.measured
    selector = np.zeros((len(listed), 1 + len(measured)), np.float32)
    selector[listed.index(Feature("value", memory.width - 1)), 0] = memory.steps
    for place, column in enumerate(measured):
        if column not in data.channels.turns:
            change = memory.first_action - len(measured) + place
            value, changed = (listed.index(Feature("value", c)) for c in (column, change))
            selector[[value, changed], 1 + place] = np.array([1, -1]) / model.input_std[value]
    if np.count_nonzero(data.ages == 0) < ROWS_A_REGRESSOR * len(selector.T):
        firsts = np.arange(0, len(data), max(len(data) // STARTS, memory.steps + 1))
        kept = (firsts[:, None] + np.arange(memory.steps)).ravel()
        steps = LoggedSteps(
            data.without_past().only(kept[kept < len(data)]).with_past(), steps.stepper
        )
    start_up = np.zeros((memory.steps + 1, *selector.shape[1:], len(measured)), np.float32)
    for age in range(memory.steps):
        rows = np.flatnonzero((steps.data.ages == age) & steps.data.has_next)[: 10 * STARTS]
        if len(rows):
            inputs = steps.inputs(rows)
            left = steps.targets(rows, model) - model.linear(inputs).mean(axis=0)
            first = inputs @ selector[:, 1:].astype(float)
            centred = first - first.mean(axis=0)
            slopes = _ridge(centred.T @ centred, centred.T @ left, 1.0)
            start_up[age] = np.vstack([left.mean(axis=0) - first.mean(axis=0) @ slopes, slopes])
    return replace(model, start_inputs=selector, start_up=start_up)


def on_least_squares(
    steps: LoggedSteps,
    untrained: Dynamics,
    splits: Sequence[tuple[np.ndarray, int, np.random.Generator]],
) -> tuple[LoggedSteps, Dynamics]:
    """Put a linear model under a plant's untrained networks.

    Each of `splits` has some members' training rows, their number and their random stream.
    """
    if _has_feedforward(steps):
        steps = replace(steps, feedforward=np.zeros(0))
    weights = np.concatenate([_fit(steps, untrained, *split) for split in splits])
    if steps.feedforward is not None:
        lagged = weights[: splits[0][1], len(untrained.input_mean) + 1 :]
        steps = replace(steps, feedforward=lagged.mean(axis=0))
    small = [*untrained.weights[:-1], 0.1 * untrained.weights[-1]]
    model = _with_start_up(steps, _with_linear(untrained, weights))
    return steps, replace(model, weights=small)


def _breaks_a_sign(steps: LoggedSteps, model: Dynamics, rows: np.ndarray) -> np.ndarray:
    """Return the channels [P] on which a lasting step of some action has the wrong effect."""
    inputs = steps.inputs(rows)
    usual = model.gaussian(inputs)[0]
    broken = np.zeros(usual.shape[-1], bool)
    for place in range(len(broken)):
        for action, sign in _stated_effects(steps, place):
            stepped = inputs.copy()
            columns = steps.lags_of(action)
            stepped[:, columns] += 0.1 * model.input_std[columns[0]]
            effects = sign * (model.gaussian(stepped)[0] - usual)[..., place]
            broken[place] |= (effects <= 0).any()
    return broken


def better_of_each(
    steps: LoggedSteps,
    model: Dynamics,
    train: np.ndarray,
    held_out: np.ndarray,
    rng: np.random.Generator,
    mixed: bool,
) -> Dynamics:
    """Turn the networks off for each channel on which they do not clearly beat least squares.

    The errors are compared by their ratio in blocks of rows, so that one freak episode does not
    decide. In a `mixed` ensemble, every second member keeps its networks unless they lose. It then
    holds both kinds of model wherever the logs cannot tell which is right.

    A robot's lines can win each single step and yet be unstable together. So it keeps its networks
    if the lines' rollouts lose both to theirs and to guessing that nothing changes.
    """
    corrects = model.skip is not None
    linear = model if corrects else _with_linear(model, _fit(steps, model, train, model.size, rng))
    rows = np.sort(held_out)
    inputs, targets = steps.inputs(rows), steps.targets(rows, model)
    networks, lines = (
        np.array([b.mean(axis=(0, 1)) for b in np.array_split(e**2, min(BLOCKS, len(rows)), 1)])
        for e in (model.gaussian(inputs)[0] - targets, linear.linear(inputs) - targets)
    )
    ratios = np.log((networks + 1e-10) / (lines + 1e-10))
    upper = ratios.mean(axis=0) + 2 * ratios.std(axis=0) / len(ratios) ** 0.5
    allowed = ~_breaks_a_sign(steps, model, rows)
    if corrects:
        allowed &= networks.mean(axis=0) < (1 + MATERIAL * mixed) * lines.mean(axis=0)
    used = np.tile(allowed & (upper < np.log(1 - MATERIAL)), (model.size, 1, 1))
    # What a line leaves, and no network finds, is a disturbance. Where many channels need their
    # networks, as a robot's do, it is the model's own error, which would mean nothing if replayed.
    is_disturbed = used.mean() < 0.5 and (corrects or np.median(lines) > MATERIAL)
    replays = np.ones(1, bool) if is_disturbed or is_small_plant(steps.data.channels) else None
    linear = replace(linear, replays=replays)
    if mixed and corrects:
        used[1::2] = allowed
    if used.all():
        return replace(model, replays=replays)
    assert linear.skip is not None and linear.intercept is not None
    shares = np.where(used, 1, TRACE * (replays is None and not corrects)).astype(np.float32)
    kept = np.concatenate([shares, np.ones_like(shares)], axis=2)  # The variances stay.
    combined = replace(
        linear,
        weights=[*model.weights[:-1], model.weights[-1] * kept],
        biases=[*model.biases[:-1], model.biases[-1] * kept],
        skip=linear.skip * (1 if corrects else 1 - shares),
        intercept=linear.intercept * (1 if corrects else 1 - shares),
    )
    if corrects:
        return combined
    error, no_change = steps.rollout_errors(combined, rows)
    is_unstable = error > no_change and error > steps.rollout_errors(model, rows)[0]
    return model if is_unstable else combined


def refitted(steps: LoggedSteps, model: Dynamics, rng: np.random.Generator) -> Dynamics:
    """Fit the channels that have no network again, on all rows.

    The held-out rows may include the only plant test that the logs have.
    """
    data = steps.data
    is_linear = ~model.weights[-1][..., : len(model.low)].any(axis=1, keepdims=True)
    if model.skip is not None and model.intercept is not None and is_linear.any():
        rows = np.flatnonzero(data.has_next)
        whole = _with_linear(model, _fit(steps, model, rows, model.size, rng))
        model = replace(
            model,
            skip=np.where(is_linear, whole.skip, model.skip),
            intercept=np.where(is_linear, whole.intercept, model.intercept),
        )
    return model
