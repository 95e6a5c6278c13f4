"""The sets of the field benchmark, by name."""

from benchmarks.field import loops, neorl2, plants, public_plants, robots, spoiled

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
ORDINARY = {
    "exchanger-steady": loops.STEADY_EXCHANGER,
    "exchanger-tested": loops.TESTED_EXCHANGER,
    "exchanger-seldom": loops.SELDOM_EXCHANGER,
    "exchanger-sluggish": loops.SLUGGISH_EXCHANGER,
    "cstr": public_plants.CSTR,
    "tennessee": public_plants.TENNESSEE,
    "battery": public_plants.BATTERY,
    "sticky-valve": loops.STICKY_VALVE,
    "dosing": loops.DOSING,
}
HELD_OUT = ("sticky-valve", "dosing")
"""No setting, threshold or design may be chosen by its result on these. They are only reported."""
SETS = SOUND | SPOILED | ORDINARY
