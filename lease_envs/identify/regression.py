"""The regression that answers every question about structure: ARX by ridge, on held-out blocks.

Its regressors come in named groups, such as one channel's recent past. A question is always whether
some groups lower the held-out error that the others leave.
"""

from collections.abc import Hashable, Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from lease_envs.data.memory import shortest
from lease_envs.data.transitions import Transitions, spread

BLOCKS = 20
FOLDS = 5
RUN = 25
"""One step's errors are uncorrelated, so their folds can alternate in runs of this many rows. Each
fold then gets a part of a short plant test."""
PENALTY = 1e-7
"""It is small, so that a controller's exact law leaves no error."""
NONLINEAR_PENALTY = 1e-3
"""Nonlinear regressors are nearly collinear, and would extrapolate wildly without this."""
MATERIAL = 0.05
"""A group of regressors matters if it removes this share of the held-out squared error."""
SIGNIFICANT = 3.0
"""A difference is significant if it exceeds this many standard errors."""
EXACT = 1e-3
"""An error below this share of the target's variance counts as none."""

CELLS = 2_500_000
MOST_CELLS = 12_000_000
LEAST_ROWS = 12_000
"""The regression's table has about `CELLS` values, or up to `MOST_CELLS` to reach these rows."""
ROWS_A_REGRESSOR = 10
SPANS = (1, 2, 3, 5, 8, 13, 21, 34, 55)
"""A signal's past is summarised by its mean over each of these numbers of steps."""
AHEAD = (1, 5, 20)
KNOTS = (0.2, 0.4, 0.6, 0.8)
MAX_LEVELS = 24
"""A signal with this many values at most, such as the hour, gets a regressor for each."""
FOURIER_FEATURES = 96


Groups = Mapping[Hashable, np.ndarray]


class Gain(NamedTuple):
    """How much of a squared error a larger model removes, for each target."""

    share: np.ndarray
    error: np.ndarray
    """The standard error of `share`, over blocks of consecutive rows."""

    @property
    def material(self) -> np.ndarray:
        return self.share > MATERIAL

    @property
    def significant(self) -> np.ndarray:
        return self.share > SIGNIFICANT * self.error


def gain(before: np.ndarray, after: np.ndarray, floor: np.ndarray | float = 0.0) -> Gain:
    """Compare two models' held-out residuals [N, T]. `floor` is an error that counts as none."""
    scale = np.mean(before**2, axis=0) + floor + 1e-30
    blocks = np.array_split(before**2 - after**2, min(BLOCKS, len(before)))
    shares = np.array([block.mean(axis=0) for block in blocks]) / scale
    return Gain(shares.mean(axis=0), shares.std(axis=0) / max(len(shares) - 1, 1) ** 0.5)


def shrunk(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return a larger model's residuals, once it is shrunk towards a smaller one as far as helps.

    Otherwise the many regressors that do nothing would hide the few that do (Clark and West, 2007).
    """
    step = before - after
    weight = np.clip((before * step).sum(axis=0) / ((step**2).sum(axis=0) + 1e-30), 0, 1)
    return before - weight * step


def nested_gain(before: np.ndarray, after: np.ndarray, targets: np.ndarray) -> Gain:
    """Compare the residuals of a model with those of a larger one that contains it."""
    return gain(before, shrunk(before, after), EXACT * targets.var(axis=0))


def short_folds(count: int) -> np.ndarray:
    return np.arange(count) // min(RUN, max(count // BLOCKS, 1)) % FOLDS


class Regression:
    """Ridge regressions on any choice of some named groups of regressors [N, k]."""

    def __init__(
        self, linear: Groups, nonlinear: Groups | None = None, one_step: bool = False
    ) -> None:
        groups = {**linear, **(nonlinear or {})}
        count = len(next(iter(groups.values())))
        folds = short_folds(count) if one_step else np.arange(count) * BLOCKS // count % FOLDS
        self._order = np.argsort(folds, kind="stable")
        ends = np.cumsum(np.bincount(folds, minlength=FOLDS))
        self._folds = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
        table = np.vstack([group.T[:, self._order] for group in groups.values()], dtype=float)
        table -= table.mean(axis=1, keepdims=True)
        table /= np.where((sizes := table.std(axis=1, keepdims=True)) > 1e-12, sizes, 1)
        self._table = np.vstack([table, np.ones(count)])
        self._grams = [self._table[:, fold] @ self._table[:, fold].T for fold in self._folds]
        firsts = [0, *accumulate(group.shape[1] for group in groups.values())]
        self._columns = {name: range(*firsts[i : i + 2]) for i, name in enumerate(groups)}
        self._penalties = np.full(len(self._table), PENALTY * count)
        self._penalties[firsts[len(linear)] : -1] = NONLINEAR_PENALTY * count

    @property
    def names(self) -> set[Hashable]:
        return {*self._columns}

    def residuals(
        self, names: Iterable[Hashable], targets: np.ndarray, held_out: bool = True
    ) -> np.ndarray:
        """Return the residuals [N, T]. By default each is of a fit that left out its row's fold."""
        columns = [*sorted(c for name in {*names} for c in self._columns[name]), -1]
        table = self._table[columns]
        ordered = (targets - targets.mean(axis=0, dtype=float))[self._order]
        grams = [gram[np.ix_(columns, columns)] for gram in self._grams]
        products = [table[:, fold] @ ordered[fold] for fold in self._folds]
        whole = sum(grams) + np.diag(self._penalties[columns])
        found = np.empty_like(ordered)
        for fold, gram, product in zip(self._folds, grams, products, strict=True):
            weights = np.linalg.solve(whole - held_out * gram, sum(products) - held_out * product)
            found[self._order[fold]] = ordered[fold] - table[:, fold].T @ weights
        return found


def fourier_features(values: np.ndarray) -> np.ndarray:
    """Map values [N, D] to random features, in which a linear model can form their products."""
    rng = np.random.default_rng(0)
    sizes = values.std(axis=0)
    standardised = (values - values.mean(axis=0)) / np.where(sizes > 0, sizes, 1)
    frequencies = rng.standard_normal((values.shape[1], FOURIER_FEATURES)) / values.shape[1] ** 0.5
    return np.cos(standardised @ frequencies + rng.uniform(0, 2 * np.pi, FOURIER_FEATURES))


def _curved(values: np.ndarray, turn: tuple[float, float] | None) -> np.ndarray:
    if turn is not None:
        radians = values * 2 * np.pi / (turn[1] - turn[0])
        return np.column_stack([np.sin(radians), np.cos(radians)])
    if len(levels := np.unique(values)) <= MAX_LEVELS:
        return values[:, None] == levels[2:]
    return abs(values[:, None] - np.quantile(values, KNOTS))


def recent_past(
    signal: np.ndarray, rows: np.ndarray, ages: np.ndarray, turn: tuple[float, float] | None = None
) -> np.ndarray:
    """Return [rows, 1 + spans]: a signal's value, and each span's mean minus that value.

    Before its run began, a signal counts as unchanged. `ages` are those of `rows`.
    """
    series = signal.astype(float)
    if turn is not None:
        series = np.unwrap(series, period=turn[1] - turn[0])
    series -= series[0]
    sums = np.append(0, series.cumsum())
    columns = [signal[rows].astype(float)]
    for span in SPANS:
        known = np.minimum(span, ages)
        total = sums[rows] - sums[rows - known] + (span - known) * series[rows - known]
        columns.append(np.round(total / span - series[rows], 12 - int(np.log10(len(series)))))
    return np.column_stack(columns)


class LaggedLogs(Regression):
    """The regression on every channel's recent past, at a sample of the logs' rows.

    Its groups are named by a kind and a column. `reading` and `past action` are linear in a
    signal's past. Unless it is `linear`, there are more: `curved reading` and `action` are
    functions of one present value, `mixed` of all of them, and `age` of the time since a run began.
    """

    def __init__(self, data: Transitions, rows: np.ndarray, linear: bool) -> None:
        self.data = data
        self.rows = rows
        self.columns = _columns(data)
        self.horizons = _horizons(data, linear)
        ages = data.ages[rows]
        turns = data.channels.turns
        groups: dict[Hashable, np.ndarray] = {}
        for column in self.columns:
            signal = data.readings[:, column]
            groups["reading", column] = recent_past(signal, rows, ages, turns.get(column))
        for column, action in enumerate(data.actions.T):
            groups["past action", column] = recent_past(action, rows - 1, ages - 1)
        self.linear = groups
        self.nonlinear = {} if linear else self._nonlinear()
        self.clocks = self._clocks() if linear else {}
        super().__init__(self.linear | self.clocks, self.nonlinear)

    def _clocks(self) -> dict[Hashable, np.ndarray]:
        """Give a regressor to each value of a clock: it has few, and each has one successor."""
        clocks: dict[Hashable, np.ndarray] = {}
        for column in self.columns:
            now = self.data.readings[self.rows, column]
            if 2 < (count := len(np.unique(now))) <= MAX_LEVELS:
                pairs = np.c_[now, self.data.next_observations[self.rows, column]]
                if len(np.unique(pairs, axis=0)) == count and (now != pairs[:, 1]).all():
                    clocks["clock", column] = _curved(now, None)
        return clocks

    def _nonlinear(self) -> dict[Hashable, np.ndarray]:
        readings = self.data.readings[self.rows]
        actions = self.data.actions[self.rows]
        turns = self.data.channels.turns
        return {
            **{("curved reading", c): _curved(readings[:, c], turns.get(c)) for c in self.columns},
            **{("action", c): np.c_[a, _curved(a, None)] for c, a in enumerate(actions.T)},
            "mixed": fourier_features(np.hstack([readings[:, self.columns], actions])),
            "age": _curved(np.log(self.data.ages[self.rows]), None),
        }

    @classmethod
    def of(cls, data: Transitions, linear: bool = False) -> Self | None:
        """Set up the regression, or return None if the logs are too short for it."""
        signals = len(_columns(data)) + data.actions.shape[1]
        width = signals * (len(SPANS) + 1)
        width += 0 if linear else signals * len(KNOTS) + FOURIER_FEATURES
        ends = data.episode_ends - ~data.has_next[data.episode_ends - 1]
        room = ends[data.episode_of_row] - np.arange(len(data))
        rows = np.flatnonzero((room >= _horizons(data, linear)[-1]) & (data.ages > 1))
        # Where runs seldom begin, their first rows are unlike all others, and would be outliers.
        is_early = data.ages[rows] < SPANS[-1]
        rows = rows[~is_early] if is_early.sum() < MATERIAL * len(rows) else rows
        rows = rows[spread(len(rows), max(CELLS // width, min(LEAST_ROWS, MOST_CELLS // width)))]
        return cls(data, rows, linear) if len(rows) >= ROWS_A_REGRESSOR * width else None

    @property
    def actions(self) -> range:
        return range(self.data.actions.shape[1])

    @staticmethod
    def named(kinds: Iterable[str], columns: Iterable[int]) -> set[Hashable]:
        return {(kind, column) for column in columns for kind in kinds}

    def futures(self, column: int) -> np.ndarray:
        """Return [rows, horizons]: a reading's change over each of `horizons`."""
        data = self.data
        later = data.next_observations[self.rows[:, None] + self.horizons - 1, column]
        changes = later.astype(float) - data.observations[self.rows, column, None]
        return shortest(changes, data.channels.turns.get(column))

    def moves(self) -> np.ndarray:
        """Return [rows, A]: each action's change since the last step."""
        return self.data.actions[self.rows].astype(float) - self.data.actions[self.rows - 1]


def _columns(data: Transitions) -> list[int]:
    return sorted([*data.channels.measured, *data.channels.exogenous])


def _horizons(data: Transitions, linear: bool) -> np.ndarray:
    """The linear regression is cheap enough to look past a long dead time."""
    longest = max(int(data.episode_lengths.mean()) // 4, 1)
    return np.unique(np.minimum(SPANS if linear else AHEAD, longest))
