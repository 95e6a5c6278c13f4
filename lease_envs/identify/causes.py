"""Which readings are set points and which are disturbances, by tests of Granger causality.

Calling a controlled channel exogenous, or hiding a real cause as a set point, is the costly
mistake. So a channel gets either role only where the logs speak for it.
"""

import re
from collections.abc import Hashable, Iterable, Iterator
from functools import reduce

import numpy as np

from lease_envs.data.channels import Channels
from lease_envs.data.memory import shortest
from lease_envs.identify.excitation import Excitation
from lease_envs.identify.regression import (
    EXACT,
    MATERIAL,
    Gain,
    LaggedLogs,
    Regression,
    fourier_features,
    gain,
    nested_gain,
    shrunk,
)

READING = ("reading", "curved reading")
ACTION = ("past action", "action")
FOLLOWS = 0.75
"""A controlled variable's mean distance from its set point is below this share of its distance from
the shuffled set point."""
_SETPOINT_WORDS = {"sp", "stpt", "setpt", "setpoint"}
_DISTURBANCE_WORDS = {"oat", "outdoor", "ambient", "weather", "occupancy", "schedule", "tariff"}


def _words(name: str) -> set[str]:
    return {*re.findall(r"[a-z]+|\d+", re.sub(r"set[\s_-]point", "sp", name.lower()))}


def named_disturbances(channels: Channels) -> list[int]:
    """List the readings that are named as the weather or a schedule.

    They follow the time of day, as a plant's operation does. If the logs lack the time of day, a
    test takes that common cause for an effect of the plant.
    """
    names = channels.reading_names
    return [column for column, name in enumerate(names) if _words(name) & _DISTURBANCE_WORDS]


def named_pairs(channels: Channels) -> Iterator[tuple[int, int]]:
    """Yield each reading with the one that is named as its set point, as `SAT` and `Eff SAT Sp`.

    A set point that is reset by another reading depends on the plant, so no test would find it.
    """
    words = [*map(_words, channels.reading_names)]
    for setpoint, own in enumerate(words):
        rest = own - _SETPOINT_WORDS
        fitting = [c for c, other in enumerate(words) if set() < other - {"pv"} <= rest]
        fitting = [c for c in fitting if not words[c] & _SETPOINT_WORDS and own != rest]
        if fitting:
            yield max(fitting, key=lambda column: len(words[column])), setpoint


def holds_levels(values: np.ndarray, changes: np.ndarray) -> bool:
    """Return whether a signal is piecewise constant. A flag, which a reading may trip, is not."""
    return bool((changes != 0).mean() < MATERIAL) and len(np.unique(values)) != 2


def nearness(follower: np.ndarray, setpoint: np.ndarray, turn: tuple[float, float] | None) -> float:
    """Return the mean distance between two signals, divided by the distance that chance gives.

    For a constant set point that is the distance of a value one standard deviation from the mean.
    """
    unrelated = np.random.default_rng(0).permutation(setpoint)
    if not np.ptp(setpoint):
        unrelated = follower.mean() + follower.std() * np.array([[-1.5], [1.5]])
    by_chance = abs(shortest(follower - unrelated, turn)).mean()
    return float(abs(shortest(follower - setpoint, turn)).mean() / by_chance) if by_chance else 1.0


class Causes:
    """The tests of what causes each reading, and of what the controller responds to."""

    def __init__(self, logs: LaggedLogs) -> None:
        self._logs = logs
        self._futures = {column: logs.futures(column) for column in logs.columns}
        self._moves = logs.moves()
        self._dependences = self._dependence(logs.columns, set())

    def _given(self, columns: Iterable[int]) -> set[Hashable]:
        return self._logs.named(READING, columns) | {"age"}

    def _unexplained(self, column: int, known: set[int]) -> np.ndarray:
        """Return what is left of a reading's future by its own past and by the `known` ones'."""
        logs = self._logs
        columns = sorted({column, *known})
        names = self._given(columns)
        linear, curved = (
            {name: group for name, group in groups.items() if name in names}
            for groups in (logs.linear, logs.nonlinear)
        )
        present = np.column_stack([linear["reading", c][:, 0] for c in columns])
        mixed = fourier_features(np.c_[present, linear["reading", column][:, 1]])
        regression = Regression(linear, curved | {"mixed": mixed})
        models = linear, [*linear, *curved], regression.names
        return reduce(shrunk, (regression.residuals(m, self._futures[column]) for m in models))

    def _dependence(self, columns: list[int], known: set[int]) -> dict[int, np.ndarray]:
        """Return the share [horizons] of each reading's future that the plant explains, beyond the
        past of the reading itself and of the `known` ones."""
        logs = self._logs
        alone = [self._unexplained(column, known) for column in columns]
        helped = np.hsplit(logs.residuals(logs.names, np.hstack(alone)), len(columns))
        shares = {}
        for column, before, after in zip(columns, alone, helped, strict=True):
            # In a wide plant the full model is noisy, so the actions are also tried by themselves.
            acting = self._given([column, *known]) | logs.named(ACTION, logs.actions)
            models = after, logs.residuals(acting, before)
            gains = [nested_gain(before, model, self._futures[column]) for model in models]
            shares[column] = np.max([found.share for found in gains], axis=0)
        return shares

    def is_sudden(self, column: int) -> bool:
        """Return whether nothing in the plant predicts a reading's next step."""
        return bool(self._dependences[column][0] < MATERIAL)

    def is_free(self, column: int) -> bool:
        """Return whether a reading could be a set point: nothing in the plant predicts its moves.

        The jumps of a piecewise constant one need only be sudden. Further ahead they are slightly
        predictable, because the plant shows how long it has held.
        """
        values = self._logs.data.readings[self._logs.rows, column]
        if holds_levels(values, self._futures[column][:, 0]):
            return self.is_sudden(column)
        return bool(self._dependences[column].max() < MATERIAL)

    def _response(self, column: int) -> Gain:
        """Return how much a reading adds to the prediction of each action's move."""
        logs = self._logs
        rest = logs.named(READING, {*logs.columns} - {column})
        rest |= logs.named(["past action"], logs.actions)
        without = logs.residuals(rest, self._moves)
        with_it = logs.residuals(rest | {("reading", column)}, self._moves)
        return nested_gain(without, with_it, self._moves)

    def _drives_an_action(self, follower: int, setpoint: int) -> bool:
        """Test whether the gap between two readings explains an action's moves better than either
        of them alone, and does most of what the two do together."""
        groups = self._logs.linear
        past = {
            name: groups[name] for name in self._logs.named(["past action"], self._logs.actions)
        }
        first, second = groups["reading", follower], groups["reading", setpoint]
        regression = Regression(past | {"first": first, "second": second, "gap": first - second})
        one, other, gap, both = (
            regression.residuals([*past, *names], self._moves)
            for names in (["first"], ["second"], ["gap"], ["first", "second"])
        )
        single = np.where(one.var(axis=0) < other.var(axis=0), one, other)
        floor = EXACT * self._moves.var(axis=0)
        by_gap, by_both = (gain(single, after, floor) for after in (gap, both))
        helps = by_gap.significant | by_gap.material
        return bool((helps & (by_gap.share > by_both.share / 2)).any())

    def _direct_effect(self, cause: int, column: int) -> Gain:
        logs = self._logs
        step = self._futures[column][:, :1]
        rest = self._given({*logs.columns} - {cause}) | logs.named(ACTION, logs.actions)
        with_it = logs.residuals(rest | {("reading", cause)}, step)
        return nested_gain(logs.residuals(rest, step), with_it, step)

    def setpoint_score(self, follower: int, setpoint: int) -> float:
        """Score the evidence that a free reading is another's set point. It is 0 if there is none.

        Either their gap drives an action, or they stay close because the controller, and not
        physics, makes one follow the other.
        """
        logs = self._logs
        values, wanted = logs.data.readings[logs.rows][:, [follower, setpoint]].T.astype(float)
        near = nearness(values, wanted, logs.data.channels.turns.get(follower))
        if not np.ptp(wanted):
            is_controlled = near < FOLLOWS and self._response(follower).material.any()
            return is_controlled / (1 + near)
        score = 1 / (1 + near)
        if near < 1 - MATERIAL and self._drives_an_action(follower, setpoint):
            return score
        if near >= (1 + FOLLOWS) / 2:
            return 0.0
        direct = self._direct_effect(setpoint, follower)
        is_answered = self._response(setpoint).significant.any()
        is_stepped = holds_levels(wanted, self._futures[setpoint][:, 0])
        if is_answered and near < FOLLOWS:
            return score * (not direct.material[0])
        is_plausible = is_answered or (is_stepped and near < FOLLOWS)
        return score * (is_plausible and not direct.significant[0])

    def _is_controlled(self, column: int, excitation: Excitation) -> bool:
        """Test whether an action responds to a reading, and is not excited enough to clear it.

        Under tight feedback the action is a function of the reading's own past, so it adds nothing
        to that past in a test of causality.
        """
        alone = self._logs.residuals(self._given([column]), self._futures[column])
        if (
            np.quantile(alone**2, 1 - MATERIAL, axis=0) <= EXACT * self._futures[column].var(axis=0)
        ).all():
            return False  # It is a clock.
        responding = np.flatnonzero(self._response(column).material).tolist()
        return not all(map(excitation.is_excited, responding))

    def _follows_disturbances(self, column: int, known: set[int]) -> bool:
        """Test whether the `known` disturbances predict a reading, and its next step no worse than
        the present action does. Under a rule by the clock, the clock predicts the whole plant."""
        logs = self._logs
        future = self._futures[column]
        own = self._given([column])
        alone = logs.residuals(own, future)
        by_action, by_known = (
            nested_gain(alone, logs.residuals(own | more, future), future).share
            for more in (logs.named(ACTION[1:], logs.actions), self._given(known))
        )
        is_acted_on = by_action[0] > max(by_known[0] - MATERIAL, MATERIAL)
        return bool(by_known.max() > MATERIAL and not is_acted_on)

    def exogenous(self, known: set[int], settled: set[int], excitation: Excitation) -> set[int]:
        """Grow the `known` disturbances by each reading that depends on nothing but them.

        The `settled` readings take no part. A set point is one, since it predicts the whole loop.
        """
        found = {*known}
        left = {*self._logs.columns} - known - settled
        left -= {c for c in left if any(excitation.moves(a, c) for a in self._logs.actions)}
        free = {column for column in left if self._dependences[column].max() < MATERIAL}
        found |= {column for column in free if not self._is_controlled(column, excitation)}
        left -= free
        while left and found:
            shares = self._dependence(sorted(left), found)
            free = {column for column in left if shares[column].max() < MATERIAL}
            left -= free
            free = {column for column in free if self._follows_disturbances(column, found)}
            if not (free := {c for c in free if not self._is_controlled(c, excitation)}):
                break
            found |= free
        return found
