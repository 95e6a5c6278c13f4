"""Planning a short, bounded plant test: random binary offsets on the present controller's output.

The loop stays closed, so the controller goes on rejecting disturbances, and the offsets too.
"""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lease_envs.base.arrays import Array
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import write_atomically
from lease_envs.base.text import escape_formula, listing, matching, suggestion, with_unit
from lease_envs.builds.build import Build, load_build
from lease_envs.data.features import Feature, Features
from lease_envs.data.options import Condition
from lease_envs.dynamics.changed_plants import ChangedPlants, PlantChanges
from lease_envs.dynamics.present_controller import present_controller
from lease_envs.feedback.pools import loop_time

HOLDS = 120
"""A test holds this many values for each actuator, by default."""
LEAST_HOLD = 3
USUAL_STEPS = (600, 3000)
MAX_STEPS = 1_000_000
ROLLOUTS = 12
"""The cost is estimated from this many rollouts in each member of the ensemble."""
COST_STEPS = 400
FIRST_COLUMN = "test step"

Sizes = Mapping[str, float] | Sequence[str]


def _sizes(build: Build, size: Sizes) -> np.ndarray:
    """Return each action's amplitude [A]. One that is not named is not tested."""
    channels = build.channels
    if isinstance(size, Mapping):
        size = [f"{name}={amount}" for name, amount in size.items()]
    if channels.discrete or not size or isinstance(size, str):
        raise LeaseError(
            "A test adds offsets to continuous actions. Give the size of each that is to be "
            f"tested, as in --size {channels.action_names[0]}=2."
        )
    sizes = np.zeros(len(channels.actions), np.float32)
    names = channels.action_names
    for text in size:
        name, sign, amount = Condition.parse(text, "--size", "Valve=2")
        if not (found := matching(names, name)):
            raise LeaseError(
                f"No action matches --size {name!r}. {suggestion(name, names)}Choose from "
                f"{listing(names)}."
            )
        for column in map(names.index, found):
            half = (channels.action_high[column] - channels.action_low[column]) / 2
            try:
                sizes[column] = float(amount)
            except ValueError:
                sizes[column] = np.nan
            if sign != "=" or not 0 < sizes[column] <= half:
                raise LeaseError(
                    f"--size {text!r} needs a number above 0 and up to {half:.4g}, which is half "
                    f"the range of {names[column]!r}. If it has a wider range, build with "
                    "--action-low and --action-high."
                )
    return sizes


def plan_test(
    name: str | Build, size: Sizes, steps: int | None = None, seed: int = 0
) -> np.ndarray:
    """Plan a plant test, from which a model can learn what the actuators do.

    Add one row a step to the present controller's output, and log the sum as the action. Then pass
    those logs to `update_build`.

    Args:
        name: A build, or its name.
        size: The largest offset of each actuator that is to be tested, in its own units.
        steps: The length of the test. By default it follows from how fast the loops are.
        seed: Seeds the offsets.

    Returns:
        The offsets [steps, A]. Each actuator has its own random binary sequence, with a mean of
        about 0. It switches within any `--max-change`.

    Raises:
        LeaseError: If an actuator is unknown, or a size or the length is out of range.

    Examples:
        >>> offsets = plan_test("tank", size={"Valve": 2}, steps=300)
        >>> offsets.shape, float(abs(offsets).max())
        ((300, 1), 2.0)
    """
    build = name if isinstance(name, Build) else load_build(name)
    sizes = _sizes(build, size)
    hold = max(loop_time(build.data) // 2, (build.channels.memory or 0) // 2, LEAST_HOLD)
    steps = int(np.clip(HOLDS * hold, *USUAL_STEPS)) if steps is None else steps
    if not 2 <= steps <= MAX_STEPS or seed < 0:
        raise LeaseError(f"Pass from 2 to {MAX_STEPS:,} --steps, and a --seed of 0 or more.")
    hold = min(hold, max(steps // 20, 1))
    balanced = np.tile(np.resize(np.array([1, -1], "f"), -(-steps // hold)), (len(sizes), 1))
    signs = np.random.default_rng(seed).permuted(balanced, axis=1).T.repeat(hold, axis=0)
    offsets = signs[:steps] * sizes + 0
    rates = np.array([action.max_change or np.inf for action in build.channels.actions], "f")
    before = np.zeros_like(sizes)
    for row in offsets if build.channels.limits_changes else ():
        before = row[:] = row.clip(before - rates, before + rates)
    return offsets


def _readings_under(build: Build, offsets: np.ndarray) -> np.ndarray:
    """Roll the present controller out with these offsets: [steps, members, rollouts, O]."""
    data = build.states
    world = replace(build.world, fixed_elites=True)
    longest = np.argsort(-data.episode_lengths, kind="stable")[:ROLLOUTS]
    rows: Array = np.tile(data.episode_starts[longest], world.dynamics.size)
    steps = min(COST_STEPS, data.episode_lengths[longest].min())
    shifts = np.arange(len(rows)) * len(offsets) // len(rows)
    controller = present_controller(data, rows)
    seen = data.observations[rows]
    ones = np.ones((len(rows), 1), np.float32)
    plants = ChangedPlants(world, seen, PlantChanges(ones, 0, 0 * ones, 0))
    rng = np.random.default_rng(0)
    readings = []
    for step in range(steps):
        plants.changes = plants.changes._replace(loads=offsets[(step + shifts) % len(offsets)])
        seen, _, rows, _ = plants.transition(seen, controller(seen), rng, rows=rows)
        readings.append(seen[:, : len(data.channels.readings)])
    return np.reshape(readings, (steps, world.dynamics.size, len(longest), -1))


def describe_cost(build: Build, offsets: np.ndarray) -> Iterator[str]:
    """Say what a test will cost, in the user's units."""
    data = build.data
    channels = build.channels
    hours = f", or {len(offsets) / data.rate / 3600:.3g} hours" if data.rate else ""
    yield f"The test takes {len(offsets):,} steps{hours}."
    usual = abs(np.diff(data.actions, axis=0))[data.ages[1:] > 0].mean(axis=0)
    for action, own, travel in zip(channels.actions, offsets.T, usual, strict=True):
        if own.any():
            size = with_unit(f"{abs(own).max():g}", action.unit)
            yield (
                f"{action.name} is offset by at most {size}. That adds about "
                f"{abs(np.diff(own)).mean():.2g} a step to its travel of {travel:.2g}."
            )
    without, with_it = (_readings_under(build, each) for each in (0 * offsets, offsets))
    loops = dict(channels.loops)
    for column in loops or channels.measured:
        reading = channels.readings[column]
        strays = np.quantile(abs(with_it - without)[..., column], 0.99, axis=(0, 2)).max()
        line = f"{reading.name} is estimated to stray by up to "
        line += with_unit(f"{strays:.2g}", reading.unit) + " from its course."
        if column in loops:
            distance = Features(channels, (Feature("distance", column, loops[column]),))
            before, after = (distance(r).mean(axis=(0, 2, 3)).max() for r in (without, with_it))
            line += f" The mean {distance.names[0]} goes from {before:.3g} to {after:.3g}."
        yield line
    if any(problem.blocks for problem in build.problems):
        yield (
            "These estimates come from the model that the test is to mend, and can be far off. "
            "Watch the first steps, and stop if the plant strays too far."
        )


def write_test(build: Build, offsets: np.ndarray, path: Path) -> None:
    """Write the offsets as a CSV file. Only an earlier plan is overwritten."""
    if not path.parent.is_dir() or path.is_dir():
        raise LeaseError(f"Cannot write {path}. Pass --output a file in a folder that exists.")
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(FIRST_COLUMN)) not in (b"", FIRST_COLUMN.encode()):
                raise LeaseError(f"{path} exists and is not a test's plan. Pass another --output.")
    writer = csv.writer(text := io.StringIO())
    writer.writerow([FIRST_COLUMN, *map(escape_formula, build.channels.action_names)])
    writer.writerows([step, *(f"{x:g}" for x in row)] for step, row in enumerate(offsets))
    write_atomically(path, text.getvalue().encode())
