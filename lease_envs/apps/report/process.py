"""What the report shows of the plant: its step responses, and the process model of each."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lease_envs.base.text import rounded, with_unit
from lease_envs.builds.build import Build
from lease_envs.dynamics.step_responses import HORIZON, ProcessModel, step_responses
from lease_envs.feedback.pools import clip_length

ROBOT_STEPS = 10
"""With its actions held, a robot soon does what no log shows."""
NEGLIGIBLE = 0.01
"""An effect is negligible if the usual moves change a reading by this share of its deviation."""
MAX_PLOTS = 9
"""Beyond that, each loop is shown with its strongest actuator, and each actuator with the loop
that it moves most."""


class ProcessRow(NamedTuple):
    """One actuator's effect on one reading. Each figure has two standard deviations either way."""

    action: str
    reading: str
    gain: str
    time_constant: str
    dead_time: str
    remark: str
    is_main: bool
    """Whether the reading has a set point, or is the one that this actuator moves most."""

    def __str__(self) -> str:
        times = f", time constant {self.time_constant}, dead time {self.dead_time}"
        return f"Gain {self.gain}{times * bool(self.dead_time)}. {self.remark}".strip()


def _row(build: Build, model: ProcessModel, is_main: bool) -> ProcessRow:
    action = build.channels.actions[model.action]
    reading = build.channels.readings[model.reading]
    rate = build.data.rate

    def uncertain(value: float, deviation: float, unit: str) -> str:
        return with_unit(f"{rounded(value)} ± {rounded(2 * deviation, 2)}", unit)

    def time(steps: float, deviation: float) -> str:
        return uncertain(steps / (rate or 1), deviation / (rate or 1), "s" if rate else "steps")

    has_units = action.unit or reading.unit
    unit = f"{reading.unit or 'units'} per {action.unit or 'unit'}" if has_units else ""
    gain = uncertain(model.gain, model.spread[0], unit)
    # Dead times are fitted in whole steps, so none is known to less than half a step.
    times = (
        time(model.time_constant, model.spread[1]),
        time(model.dead_time, max(model.spread[2], 0.25)),
    )
    remark = ""
    settles = model.time_constant <= HORIZON + (build.channels.memory or 0)
    if any(p.blocks and action.name in p.channels for p in build.problems):
        remark = "The logs do not show this actuator's effect, so do not rely on these figures."
    elif model.strength < NEGLIGIBLE or (settles and abs(model.gain) <= 2 * model.spread[0]):
        times = "", ""
        remark = "It has no clear effect."
    elif not settles:
        slope = with_unit(rounded(model.gain / model.time_constant * (rate or 1)), unit)
        remark = f"It does not settle, so only its slope is known: {slope} a "
        remark += "second." if rate else "step."
    return ProcessRow(action.label, reading.label, gain, *times, remark, is_main)


def process_rows(build: Build) -> dict[tuple[int, int], ProcessRow]:
    """Describe each actuator's effect on each reading, by their columns. A robot has none."""
    if build.task or not build.channels.is_plant:
        return {}
    models = build.process_models
    weakest_first = sorted(models, key=lambda model: model.strength)
    strongest = {model.action: model.reading for model in weakest_first}
    loops = dict(build.channels.loops)
    return {
        (m.action, m.reading): _row(
            build, m, m.reading in loops or m.reading == strongest[m.action]
        )
        for m in models
    }


class Response(NamedTuple):
    """One step response to plot."""

    reading: str
    cause: str
    changes: np.ndarray
    """[starts, steps + 1]"""
    model: ProcessRow | None
    largest: float
    """The largest median change that any actuator makes in this reading."""


def responses(build: Build, rows: dict[tuple[int, int], ProcessRow]) -> Iterator[Response]:
    """Yield step responses in which every loop and every actuator appears."""
    channels = build.channels
    data = build.states
    steps = ROBOT_STEPS
    if channels.is_plant:
        steps = max(clip_length(data), 2 * (channels.memory or 0))
    found = step_responses(build.world, data, steps)
    deviations = data.observation_moments[1][channels.measured]
    medians = np.array([abs(np.median(response.changes, axis=0)) for response in found])
    effects = medians.mean(axis=1) / deviations
    is_loop = np.isin(channels.measured, [*dict(channels.loops)])
    shown = np.tile(is_loop, (len(found), 1))
    if not 0 < shown.sum() <= MAX_PLOTS:
        effects = np.where(is_loop, effects, -1) if is_loop.any() else effects
        shown &= effects == effects.max(axis=0)
        shown[np.arange(len(found)), effects.argmax(axis=1)] = True
    for (action, size, changes), places in zip(found, shown, strict=True):
        actuator = channels.actions[action]
        cause = f"{actuator.label} is chosen in place of {channels.actions[0].label}"
        if size is not None:
            cause = f"{actuator.label} steps up by {rounded(size)}"
        for place in np.flatnonzero(places):
            column = channels.measured[place]
            model = rows.get((action, column))
            label, largest = channels.readings[column].label, float(medians[..., place].max())
            yield Response(label, cause, changes[..., place], model, largest)
