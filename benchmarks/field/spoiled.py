"""Sets on which the learned reward is wrong on purpose, to test the verdicts."""

from dataclasses import replace

import numpy as np

from benchmarks.field.neorl2 import DMSD
from benchmarks.field.plants import HEATERS, Heaters, Step, heater_loops
from benchmarks.field.sets import record

GENTLE_POWER = 80
"""The logged loops exceed this power in about one step of 600, so hardly any labelled clip does."""


def wear(powers: np.ndarray) -> np.ndarray:
    return 6 * np.maximum(powers - GENTLE_POWER, 0).mean(axis=-1)


class GentleHeaters(Heaters):
    """The heaters, with a further cost for high power."""

    def step(self, action: np.ndarray) -> Step:
        seen, reward, terminated, truncated, info = super().step(action)
        return seen, reward - float(wear(action)), terminated, truncated, info


def gentle_teacher(seen: np.ndarray, powers: np.ndarray) -> np.ndarray:
    assert HEATERS.teacher is not None
    return HEATERS.teacher(seen, powers) - wear(powers)


GENTLE_HEATERS = replace(
    HEATERS,
    logs=lambda: record(GentleHeaters(), heater_loops, 100),
    simulator=GentleHeaters,
    teacher=gentle_teacher,
)
DMSD_WITHOUT_RELATIONS = replace(DMSD, settings={"structure": "stated"})
DMSD_WITH_FEW_LABELS = replace(DMSD, labels=40, mistakes=8)
