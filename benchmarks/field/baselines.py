"""What an engineer would do instead: keep the present controller, or retune a PID.

The search runs in the real simulator, which no user has, so its PID is a strong baseline.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import differential_evolution

from benchmarks.field.sets import CHANGES, UNCHANGED, Change, FieldSet, OnePerEpisode, Tuning

SEARCH_SEED = 500_000
"""Its episodes are neither logged nor used for scoring."""
GENERATIONS = 15
POPULATION = 6
"""For each parameter."""
DERIVATIVE_FILTER = 10
"""The derivative's filter is this many times faster than the derivative time, as in most DCSs."""


@dataclass
class PID:
    """The standard form, with a filtered derivative on the measurement and a clamped integral.

    Times are in steps. A negative gain is direct acting.
    """

    gain: float
    reset_time: float
    derivative_time: float
    limits: tuple[float, float]
    integral: float
    """Starts as the output at rest."""
    _last: float | None = None
    _slope: float = 0.0

    def __call__(self, measurement: float, setpoint: float) -> float:
        change = 0.0 if self._last is None else measurement - self._last
        self._last = measurement
        self._slope += (change - self._slope) / (1 + self.derivative_time / DERIVATIVE_FILTER)
        error = setpoint - measurement
        self.integral = self._clamped(self.integral + self.gain * error / self.reset_time)
        return self._clamped(
            self.integral + self.gain * (error - self.derivative_time * self._slope)
        )

    def _clamped(self, output: float) -> float:
        return min(max(output, self.limits[0]), self.limits[1])


def _tuned(tuning: Tuning, parameters: Mapping[str, float]) -> OnePerEpisode:
    return OnePerEpisode(lambda _: tuning.controller(**parameters), seed=0)


def _on_changed(chosen: FieldSet, change: Change) -> FieldSet:
    assert chosen.baselines and chosen.baselines.changed
    return replace(chosen, simulator=partial(chosen.baselines.changed, change))


def search(chosen: FieldSet, tuning: Tuning) -> dict[str, float]:
    """Find the parameters with the best real score, by differential evolution."""
    shortened = replace(chosen, episodes=tuning.episodes)

    def named(values: np.ndarray) -> dict[str, float]:
        return dict(zip(tuning.bounds, values.tolist(), strict=True))

    best = differential_evolution(
        lambda values: -shortened.real_score(_tuned(tuning, named(values)), SEARCH_SEED),
        [*tuning.bounds.values()],
        maxiter=GENERATIONS,
        popsize=POPULATION,
        tol=0,
        polish=False,
        seed=0,
    )
    return named(best.x)


def tune(chosen: FieldSet) -> dict[str, dict[str, float]]:
    """Tune for the set's own simulator, and for the unchanged member of its changed plants."""
    assert chosen.baselines
    tuning = chosen.baselines.tuning
    found = {"nominal": search(chosen, tuning)}
    if chosen.baselines.changed:
        found["for_changes"] = search(_on_changed(chosen, UNCHANGED), tuning)
    return found


def compare(chosen: FieldSet, tunings: Mapping[str, Any], kept: Any, seed: int) -> dict[str, Any]:
    """Score the present controller and the best PID on the episodes that score the policy."""
    assert chosen.baselines
    present = OnePerEpisode(chosen.baselines.present, seed)
    tuning = chosen.baselines.tuning
    found: dict[str, Any] = {
        "logs": chosen.real_score(present, seed),
        "pid": chosen.real_score(_tuned(tuning, tunings["nominal"]), seed),
    }
    if chosen.baselines.changed:
        policies = {"logs": present, "pid": _tuned(tuning, tunings["for_changes"]), "kept": kept}
        found["changed"] = {
            title: {
                name: _on_changed(chosen, change).real_score(policy, seed)
                for name, policy in policies.items()
            }
            for title, change in CHANGES.items()
        }
    return found
