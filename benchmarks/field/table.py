"""The sets of the field benchmark, by name."""

from benchmarks.field import neorl2, plants, robots

SETS = {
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
