"""The sets of the field benchmark, by name."""

from benchmarks.field import neorl2, plants, robots, spoiled

SOUND = {
    "dmsd": neorl2.DMSD,
    "rocket": neorl2.ROCKET,
    "safety-cheetah": neorl2.SAFETY_CHEETAH,
    "heaters": plants.HEATERS,
    "pipe": neorl2.PIPE,
    "tank": plants.TANK,
    "oven": plants.OVEN,
    "pusht": robots.PUSHT,
    "lander": robots.LANDER,
    "dock": robots.DOCK,
}
SPOILED = {
    "heaters-gentle": spoiled.GENTLE_HEATERS,
    "dmsd-no-relations": spoiled.DMSD_WITHOUT_RELATIONS,
    "dmsd-few-labels": spoiled.DMSD_WITH_FEW_LABELS,
}
SETS = SOUND | SPOILED
