"""PID loops with feedforward, tuned to the learned reward on a family of plants.

    python -m lease_agents.pid --env-id LEASE-plant

It prints gains that can be typed into a DCS. `--preset network` goes on to train a network beside
them. Either is offset-free, since it runs in velocity form with integral action. Each rollout has
its own gain, load and dead time, so that the controller survives a plant that has changed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from annotated_types import Interval
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from lease_agents import flags
from lease_agents.results import Result
from lease_agents.run import Run
from lease_envs import (
    Build,
    ChangedPlants,
    Count,
    IntegralAction,
    LeaseError,
    PlantChanges,
    Policy,
    Positive,
    ProcessModel,
    Seed,
    TrainingSet,
    Transitions,
    Weight,
    choose_device,
    describe_gains,
    load_training_set,
    plain_errors,
)

AGENT = "pid"
DERIVATIVE_FILTER = 10
"""The derivative's filter is this many times faster than the derivative time, as in most DCSs."""
LEAST_MEMORY = 4
"""The filter needs this much history."""
WEAK = 0.2
"""A spare actuator joins a loop if it has this share of the effect of the loop's own."""
CAP_WEIGHT = 2.0
"""The cost of exceeding --max-travel by a factor of e, in standard deviations of the reward."""
REWARD_EVERY = 3
"""The reward is computed at one step in this many, since it takes longer than the step."""
REACH = 4.0
"""The network's output spans this many times the action's range."""


@dataclass(frozen=True)
class Args:
    """Tune PID loops on the gradient of the learned model. It never steps a real env."""

    env_id: str | None = None
    """The LEASE env to tune in. Its build must have set points."""
    dataset_id: str | None = None
    """A build's Minari dataset, to tune in that build's model. Pass it in place of --env-id."""
    preset: Literal["fast", "network"] = "fast"
    """The settings that other flags override. Network adds a network to the loops."""
    seed: Seed = 0
    """Seeds the network, the rollouts and the evaluation episodes."""
    steps: Count = 50
    """How many updates to make."""

    hidden_units: Annotated[int, Interval(ge=0, le=4096)] = 0
    """How many units each of the network's two hidden layers has. 0 tunes the loops alone."""
    loop_steps: Count = 30
    """How many updates the loops get before a network joins them."""
    num_envs: Count = 200
    """How many rollouts an update has. Each stays in one of the model's elites."""
    rollout_steps: Count = 60
    """How many steps a rollout has, in addition to three dead times."""
    gain_spread: Weight = 0.25
    """Half the rollouts get another process gain, whose logarithm has this standard deviation."""
    load_spread: Weight = 0.5
    """A quarter get a constant load, of about this many of the action's standard deviations."""
    dead_time_spread: Weight = 0.5
    """A fifth of the rollouts get up to this share more dead time."""
    travel_weight: Weight = 0.3
    """The cost of moving an actuator by its standard deviation, in those of the reward."""
    max_travel: Positive | None = None
    """A cap on each actuator's travel, as a multiple of its travel in the logs."""
    loop_learning_rate: Positive = 0.15
    """Adam's learning rate for the logarithms of the gains. It falls to 0 along a cosine."""
    learning_rate: Positive = 3e-3
    """Adam's learning rate for the network. It falls in the same way."""

    eval_env_id: str | None = None
    """A Gymnasium env to evaluate in, in place of the dataset's simulator."""
    eval_every: Count = 100
    """Updates between evaluations. The last one is always evaluated."""
    eval_episodes: Annotated[int, Interval(ge=0, le=1000)] = 10
    """Episodes in an evaluation. 0 turns evaluation off."""
    final_evaluations: Count = 1
    """The final score is the mean of this many last evaluations."""
    log_every: Count = 10
    """Updates between records in TensorBoard."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project."""
    run_folder: Path | None = None
    """Where logs, checkpoint, policy and result go. By default a new folder under runs/."""
    checkpoint_every: Count = 50
    """Updates between checkpoints."""
    stop_after: Count | None = None
    """Save and stop after this step, to resume later."""
    resume: Path | None = None
    """Continue the run in this folder, with its settings."""
    device: str | None = None
    """The torch device to train on. By default CUDA where present, else the CPU."""


PRESETS = {"fast": Args(), "network": Args(preset="network", steps=200, hidden_units=64)}
"""The settings of each preset, by name."""


def paired(build: Build) -> list[ProcessModel]:
    """Give each loop its own actuator, so that the product of their effects is greatest.

    A spare actuator, such as the cooling valve beside a heating valve, joins the loop that it moves
    most.
    """
    readings = [column for column, _ in build.channels.loops]
    models = [model for model in build.process_models if model.reading in readings]
    table = [models[i : i + len(readings)] for i in range(0, len(models), len(readings))]
    strengths = np.array([[model.strength for model in row] for row in table]) + 1e-12
    pairs = dict(zip(*linear_sum_assignment(-np.log(strengths)), strict=True))
    for row, own in enumerate(strengths):
        if row not in pairs and own.max() > WEAK * strengths[:, own.argmax()].max():
            pairs[row] = own.argmax()
    if not (loops := [table[row][loop] for row, loop in pairs.items() if table[row][loop].gain]):
        raise LeaseError(
            "In the model, no actuator moves a controlled variable. See `lease plan-test`."
        )
    return loops


def simc(model: ProcessModel) -> tuple[float, float, float]:
    """Return a cautious first gain, reset time and derivative time, by Skogestad's SIMC rule."""
    lag = 2 * (model.dead_time + 1)
    gain = model.time_constant / model.gain / max(lag, model.time_constant / 4)
    return gain, max(min(model.time_constant, 4 * lag), 1), lag / 8


def gap_column(data: Transitions, reading: int) -> int:
    return [feature[:2] for feature in data.features.listed].index(("gap", reading))


def disturbances(data: Transitions) -> list[int]:
    """List the readings that feedforward may use."""
    channels = data.channels
    others = {*channels.setpoints.values(), *channels.turns}
    return [c for c in channels.exogenous if c not in others and np.ptp(data.readings[:, c])]


def resting_actions(data: Transitions, loops: list[ProcessModel]) -> np.ndarray:
    """Regress the logged actions on the set points and the disturbances: [F + 1, A]."""
    setpoints = [c for c in data.channels.setpoints.values() if c not in data.channels.turns]
    columns = [*setpoints, *disturbances(data)]
    rows = data.spread_rows(20_000)
    inputs, actions = data.readings[rows][:, columns].astype(float), data.actions[rows]
    slopes = np.linalg.lstsq(inputs - inputs.mean(axis=0), actions - actions.mean(axis=0))[0]
    weights = np.zeros((len(data.features) + 1, actions.shape[1]), np.float32)
    weights[[data.features.listed.index(("value", c, 0)) for c in columns]] = slopes
    weights[-1] = actions.mean(axis=0) - inputs.mean(axis=0) @ slopes
    return weights


def present_gains(data: Transitions, loop: ProcessModel) -> list[float] | None:
    """Fit a PID in velocity form to the logged moves, away from the actuator's limits.

    The result is None unless it explains most of them.
    """
    action = data.actions[:, loop.action].astype(float)
    inside = (action > data.action_low[loop.action]) & (action < data.action_high[loop.action])
    rows = np.flatnonzero(inside & np.roll(inside, 1) & (data.ages > 1))[:200_000]
    if len(rows) < 20:
        return None
    gap = gap_column(data, loop.reading)
    error, before = (-data.features(data.observations[r])[:, gap] for r in (rows, rows - 1))
    now, last, earlier = (data.readings[rows - lag].astype(float) for lag in range(3))
    bend = (now - 2 * last + earlier)[:, loop.reading]
    inputs = np.c_[error - before, error, -bend, (now - last)[:, disturbances(data)]]
    moves = action[rows] - action[rows - 1]
    gain, integral, derivative, *_ = weights = np.linalg.lstsq(inputs, moves)[0]
    if np.var(moves - inputs @ weights) >= moves.var() / 2:
        return None
    reset_time = gain / integral if gain * integral > 0 else math.inf
    return [float(gain), float(reset_time), max(float(derivative / gain), 0.0)]


class Agent(nn.Module):
    """The control law: a linear layer that is built from the loops' settings, and a network."""

    signs: Tensor
    mean: Tensor
    std: Tensor
    resting: Tensor
    bounds: Tensor
    sizes: Tensor

    def __init__(self, build: Build, data: Transitions, args: Args) -> None:
        super().__init__()
        self.data = data
        self.loops = paired(build)
        self.disturbances = disturbances(data)
        first = torch.tensor([*map(simc, self.loops)])
        self.logarithms = nn.Parameter(first.abs().log())
        self.feedforward = nn.Parameter(torch.zeros(len(self.disturbances), len(self.loops)))
        self.network = None
        if units := args.hidden_units:
            last = nn.Linear(units, data.actions.shape[1])
            nn.init.normal_(last.weight, std=1e-3)
            nn.init.zeros_(last.bias)
            hidden = nn.Linear(len(data.features), units), nn.SiLU(), nn.Linear(units, units)
            self.network = nn.Sequential(*hidden, nn.SiLU(), last)
        arrays = {
            "signs": first[:, 0].sign().numpy(),
            "mean": data.feature_moments[0],
            "std": data.feature_moments[1],
            "resting": resting_actions(data, self.loops),
            "bounds": setpoint_bounds(build, data),
            "sizes": data.actions.std(axis=0) + 1e-6 * (data.action_high - data.action_low),
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32))

    def column(self, observed: int) -> int:
        return self.data.features.listed.index(("value", observed, 0))

    @torch.no_grad()
    def ignore_levels(self) -> None:
        """Let the network see how the actuators have moved, but not where they are.

        A load or a fouled plant puts them where the logs never had them.
        """
        if self.network is None:
            return
        weights = self.network.get_parameter("0.weight")
        memory = self.data.features.memory
        count = len(self.sizes)
        for action in range(count):
            lags = [*map(self.column, range(memory.first_action + action, memory.width - 1, count))]
            raw = weights[:, lags] / self.std[lags]
            weights[:, lags] = (raw - raw.mean(1, keepdim=True)) * self.std[lags]

    def feedforward_gains(self) -> Tensor:
        """Return [disturbances, loops], in the plant's units."""
        spreads = self.std[[*map(self.column, self.disturbances)]]
        return (
            0.3 * self.feedforward * self.sizes[[m.action for m in self.loops]] / spreads[:, None]
        )

    def law(self) -> tuple[Tensor, IntegralAction]:
        """Return the weights [F, A] of the proportional, derivative and feedforward terms."""
        memory = self.data.features.memory
        measured = self.data.channels.measured
        proportional, integral, others = (torch.zeros_like(self.resting) for _ in range(3))
        feedforward = self.feedforward_gains()
        for index, loop in enumerate(self.loops):
            size, reset_time, derivative_time = self.logarithms[index].exp()
            gain = self.signs[index] * size
            gap = gap_column(self.data, loop.reading)
            proportional[gap, loop.action] = -gain
            integral[gap, loop.action] = -gain / reset_time
            first = memory.first_difference + measured.index(loop.reading)
            changes = [self.column(first + lag * len(measured)) for lag in range(memory.steps)]
            newest = 1 / (1 + derivative_time / DERIVATIVE_FILTER)
            shares = newest * (1 - newest) ** torch.arange(memory.steps, device=gain.device)
            shares = shares - nn.functional.pad(shares[1:], (0, 1))
            others[changes, loop.action] = -gain * derivative_time * shares
            others[[*map(self.column, self.disturbances)], loop.action] = feedforward[:, index]
        action = IntegralAction(integral[:-1], self.resting + proportional, self.bounds)
        return (proportional + others)[:-1], action

    def policy(self) -> Policy:
        data = self.data
        with torch.no_grad():
            weights, action = self.law()
        half = (data.action_high - data.action_low) / 2
        layer = (weights * self.std[:, None]).cpu().numpy().T / half[:, None], 0 * half
        arrays = {name: array.cpu().numpy() for name, array in vars(action).items()}
        policy = Policy.from_layers([layer], data, squash="clip", derived=True)
        policy = replace(policy, integral_action=IntegralAction(**arrays))
        if self.network is None:
            return policy
        reach = REACH * self.sizes.cpu().numpy() / half
        return replace(policy, reach=reach, activation="silu").with_correction(self.network, data)

    def gains(self) -> Iterator[dict[str, Any]]:
        """Yield each loop's settings in the plant's units, with times in seconds if known."""
        channels = self.data.channels
        units = np.array([1, *[1 / (self.data.rate or 1)] * 2])
        settings = self.logarithms.exp().detach().cpu().numpy() * units
        settings[:, 0] *= self.signs.cpu().numpy()
        names = [channels.reading_names[column] for column in self.disturbances]
        for index, loop in enumerate(self.loops):
            reading, action = channels.readings[loop.reading], channels.actions[loop.action]
            present = present_gains(self.data, loop)
            yield {
                "reading": reading.name,
                "action": action.name,
                "gain_unit": f"{action.unit or action.name} per {reading.unit or reading.name}",
                "time_unit": "s" if self.data.rate else "steps",
                "tuned": settings[index].tolist(),
                "present": present and [min(x, 1e30) for x in (units * present).tolist()],
                "feedforward": dict(
                    zip(names, self.feedforward_gains()[:, index].tolist(), strict=True)
                ),
            }


def setpoint_bounds(build: Build, data: Transitions) -> np.ndarray:
    """Keep each set point far enough inside its reading's --keep limits to cost nothing."""
    channels = data.channels
    bounds = np.outer([-1e30, 1e30], np.ones(data.observations.shape[1]))
    for column, width in zip(channels.kept, build.reward.keep_widths, strict=False):
        reading = channels.readings[column]
        if reading.setpoint is not None and reading.low is not None:
            bounds[0, reading.setpoint] = reading.low + 2 * width
        if reading.setpoint is not None and reading.high is not None:
            bounds[1, reading.setpoint] = reading.high - 2 * width
    return bounds


class Rollouts(NamedTuple):
    """N rollouts of T steps. Every field but the last is [T, N, ...]."""

    observations: Tensor
    actions: Tensor
    gaps: Tensor
    running: Tensor
    efforts: Tensor
    """[A]: the travel on the unchanged plants, as a multiple of the logs' over the same steps."""


class Model:
    """The family of plants around the build's world model, on tensors."""

    def __init__(self, build: Build, agent: Agent, args: Args, device: torch.device) -> None:
        self.tensor = tensor = partial(torch.tensor, device=device)
        self.args = args
        self.logs = logs = build.states
        self.data = data = agent.data
        self.world = replace(build.world.convert(tensor), fixed_elites=True)
        self.dead_time = max(loop.dead_time for loop in agent.loops)
        self.steps = args.rollout_steps + 3 * int(self.dead_time)
        self.pivot = PlantChanges.pivot_of(data)
        self.gaps = [gap_column(data, column) for column, _ in data.channels.loops]
        rows = data.spread_rows(20_000)
        gaps = data.features(data.observations[rows])[:, self.gaps]
        self.largest_gaps = tensor(abs(gaps).max(axis=0))
        self.gap_sizes = gaps.std(axis=0) + 1e-12
        self.reward_deviation = float(build.reward.of(logs.inputs(rows)).std()) or 1.0

    def changes(self, rows: np.ndarray, rng: np.random.Generator) -> PlantChanges:
        """Draw each rollout's plant. A third also get a step of their set points."""
        args = self.args
        data = self.data
        channels = data.channels
        shape = len(rows), data.actions.shape[1]

        def some(share: float) -> np.ndarray:
            return rng.random((len(rows), 1)) < share

        shifts = np.zeros((len(rows), len(channels.exogenous)))
        for (_, column), size in zip(channels.loops, self.gap_sizes, strict=True):
            if column in channels.exogenous:
                others = data.readings[rng.integers(len(data), size=len(rows)), column]
                wanted = rng.normal(others, size * (not np.ptp(others)) * 2)
                shifts[:, channels.exogenous.index(column)] = wanted - data.readings[rows, column]
        # A plant that needs no memory has no transport delay, though two lags look like one.
        longest = args.dead_time_spread * min(self.dead_time, self.logs.channels.memory or 0)
        arrays = PlantChanges(
            gains=np.exp(rng.normal(0, args.gain_spread, shape) * some(0.5)),
            loads=rng.normal(0, args.load_spread * data.actions.std(axis=0), shape) * some(0.25),
            delays=np.round(rng.uniform(0, longest + 0.5, (len(rows), 1))) * some(0.2),
            pivot=self.pivot,
            shifts=shifts * some(1 / 3),
        )
        return PlantChanges(*(self.tensor(array, dtype=torch.float32) for array in arrays))

    def roll_out(self, agent: Agent, with_network: bool, generator: torch.Generator) -> Rollouts:
        """Start a quarter of the rollouts as an episode does, and the rest in mid-operation."""
        data = self.data
        world = self.world
        memory = data.features.memory
        count = self.args.num_envs
        seed = torch.randint(2**62, (), generator=generator, device=generator.device)
        rng = np.random.default_rng(int(seed))
        is_first = rng.random(count) < 0.25
        starts = np.where(
            is_first, rng.choice(data.episode_starts, count), rng.choice(len(data), count)
        )
        blank = memory.begin(data.readings[starts])
        own = self.tensor(np.where(is_first[:, None], blank, data.observations[starts]))
        observations = self.tensor(self.logs.observations[starts])
        rows: Tensor | None = self.tensor(starts)
        changes = self.changes(starts, rng)
        plants = ChangedPlants(world, observations, changes)
        weights, integral_action = agent.law()
        queue = own.new_zeros(count, integral_action.queue_size)
        running = torch.ones(count, dtype=torch.bool, device=own.device)
        steps = []
        for _ in range(self.steps):
            features = data.features(own.clamp(*agent.bounds))
            outputs = features @ weights
            if with_network and agent.network is not None:
                corrections = agent.network((features - agent.mean) / agent.std).clamp(-1, 1)
                outputs = outputs + REACH * agent.sizes * corrections
            last = memory.last_actions(own)
            limit = partial(world.allowed, observations)
            actions, queue = integral_action.follow(
                outputs, queue, features, last, memory.has_begun(own), limit
            )
            steps.append((observations, actions, features[:, self.gaps], running))
            observations, _, rows, _ = plants.transition(
                observations, actions, generator, rows=rows
            )
            if memory.steps == world.stepper.memory.steps and len(steps) > memory.steps:
                own = observations
            else:
                own = memory.advance(own, actions, observations[:, : memory.first_difference])
            if world.ends.reason != "none":
                running = running & ~world.ends.terminated(observations.detach())
        seen, taken, gaps, alive = map(torch.stack, zip(*steps, strict=True))
        return Rollouts(seen, taken, gaps, alive, self.efforts(taken, starts, changes))

    def efforts(self, actions: Tensor, starts: np.ndarray, changes: PlantChanges) -> Tensor:
        data = self.data
        differences: list[Any] = [changes.gains - 1, changes.loads, changes.delays, changes.shifts]
        is_unchanged = (torch.cat(differences, 1) == 0).all(1)
        rows = starts + np.arange(1, self.steps)[:, None]
        is_logged = rows < data.episode_ends[data.episode_of_row[starts]]
        rows = np.where(is_logged, rows, starts)
        counted = (self.tensor(is_logged) & is_unchanged)[..., None]
        logged = self.tensor(abs(data.actions[rows] - data.actions[rows - 1]))
        own, usual = (
            (moves * counted).sum((0, 1)) for moves in (actions.diff(dim=0).abs(), logged)
        )
        return own / (usual + 1e-9)


def total_loss(
    agent: Agent, model: Model, found: Rollouts, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the loss and the metrics."""
    steps = torch.cat([found.observations[::REWARD_EVERY], found.actions[::REWARD_EVERY]], -1)
    rewards = model.world.reward.of(steps.flatten(0, 1)) * found.running[::REWARD_EVERY].flatten()
    travel = found.actions.diff(dim=0).abs().mean((0, 1))
    efforts = found.efforts
    # The reward is flat beyond the largest logged error, where an unstable loop goes.
    beyond = (found.gaps.abs() - model.largest_gaps).relu() / model.tensor(model.gap_sizes)
    losses = {
        "return_loss": -rewards.mean() / model.reward_deviation,
        "beyond_loss": beyond.mean(),
        "travel_loss": args.travel_weight * (travel / agent.sizes).mean(),
    }
    if args.max_travel:
        losses["cap_loss"] = CAP_WEIGHT * (efforts / args.max_travel).clamp(min=1).log().sum()
    metrics = {name: value.detach() for name, value in losses.items()}
    metrics |= {"reward": rewards.detach().mean(), "effort": efforts.detach().mean()}
    return torch.stack([*losses.values()]).sum(), metrics


def make_update(
    agent: Agent, model: Model, args: Args, generator: torch.Generator
) -> tuple[Callable[[int], dict[str, Tensor]], torch.optim.Optimizer]:
    """Return the function that makes update number `step`, and its optimiser."""
    groups = [[agent.logarithms, agent.feedforward], [*(agent.network or nn.Module()).parameters()]]
    optimiser = torch.optim.Adam([{"params": group} for group in groups], betas=(0.7, 0.95))

    def update(step: int) -> dict[str, Tensor]:
        joined = agent.network is not None and step > args.loop_steps
        decay = (1 + math.cos(math.pi * (step - 1) / args.steps)) / 2
        warm_up = min(max(step - args.loop_steps, 0) / 10, 1)
        optimiser.param_groups[0]["lr"] = args.loop_learning_rate * decay * (0.2 if joined else 1)
        optimiser.param_groups[1]["lr"] = args.learning_rate * decay * warm_up
        found = model.roll_out(agent, joined, generator)
        loss, metrics = total_loss(agent, model, found, args)
        optimiser.zero_grad()
        loss.backward()
        # Through an unstable loop, a gradient can grow past any bound.
        if all(nn.utils.clip_grad_norm_(group, 1.0).isfinite() for group in groups):
            optimiser.step()
        agent.ignore_levels()
        return metrics

    return update, optimiser


def train(args: Args, training_set: TrainingSet | None = None) -> Result:
    """Tune, evaluate and save a controller.

    Args:
        args: The settings.
        training_set: The data, if it is already loaded. By default `args` names it.

    Returns:
        What the run folder's result.json holds. Without a network, it has each loop's `gains`.

    Raises:
        LeaseError: If the build has no set point, a setting is invalid, or the folder is in use.
    """
    args = flags.checked(args)
    device = choose_device(args.device)
    training_set = training_set or load_training_set(args.env_id, args.dataset_id)
    build = training_set.require_build("A PID")
    if build.discrete or not build.channels.loops:
        raise LeaseError(
            "A PID needs continuous actions and a set point. Build with --setpoints PV=SP or "
            "--setpoints PV=65, or use another agent."
        )
    data = build.states.with_past(max(build.channels.memory or 0, LEAST_MEMORY))

    torch.manual_seed(args.seed)
    agent = Agent(build, data, args).to(device)
    generator = torch.Generator(device).manual_seed(int(torch.randint(2**62, ())))
    update, optimiser = make_update(agent, Model(build, agent, args, device), args, generator)

    parts = {"networks": agent, "optimiser": optimiser}
    options: dict[str, Any] = {"parts": parts, "generator": generator, "policy": agent.policy}
    with Run(AGENT, args, training_set, **options) as run:
        for step in run.steps():
            run.after_update(step, update(step))
        if build.model_doubt:  # Settings from such a model can make the real loop unstable.
            print(f"No settings are given. {build.model_doubt}")
        elif agent.network is None:
            run.gains = [*agent.gains()]
            print(*describe_gains(run.gains), sep="\n")
        return run.finish()


if __name__ == "__main__":
    with plain_errors():
        train(flags.parse(AGENT, PRESETS))
