"""Backpropagation through time: follow the gradient of the learned return through the model.

    python -m lease_agents.bptt --env-id LEASE-plant

It suits smooth plants, where it trains in seconds. It also exploits a wrong model or reward more
than any other agent does. So it is penalised for leaving the data, and for more actuator travel
than the logs have. docs/agents.md describes the metrics.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor, nn

from lease_agents import flags
from lease_agents.results import Result
from lease_agents.run import Run
from lease_envs import (
    Build,
    Count,
    LeaseError,
    Policy,
    Positive,
    Seed,
    TrainingSet,
    Weight,
    choose_device,
    load_training_set,
    plain_errors,
)

AGENT = "bptt"
CLONING_STEPS = 600
DISAGREEMENT_EVERY = 11
"""The ensemble's disagreement is computed at one step in this many."""
SATURATION = 2.5
"""Beyond this, the gradient of tanh vanishes, so larger outputs are penalised."""


@dataclass(frozen=True)
class Args:
    """Train a small actor on the gradient of the learned model. It never steps a real env."""

    env_id: str | None = None
    """The LEASE env to train in. A task is built on first use."""
    dataset_id: str | None = None
    """A build's Minari dataset, to train in that build's model. Pass it in place of --env-id."""
    preset: Literal["fast", "careful"] = "fast"
    """The settings that other flags override. Careful keeps nearer to the logs' behaviour."""
    seed: Seed = 0
    """Seeds the actor, the rollouts and the evaluation episodes."""
    steps: Count = 250
    """How many updates to make."""

    num_envs: Count = 100
    """How many rollouts an update has. Each stays in one of the model's elites."""
    rollout_steps: Count = 60
    """How many steps a rollout has, in addition to the length of the build's memory."""
    noise: Weight = 0.5
    """Multiplies the model's noise."""
    disagreement_penalty: Weight = 0.1
    """The penalty on a step at the logs' 99th percentile of ensemble disagreement, in standard
    deviations of the reward."""
    reward_caution: Weight = 1.0
    """Lower the reward by this many of its posterior standard deviations."""
    cloning_weight: Weight = 0.0
    """The weight of the squared distance from the guide's action, in standard deviations of the
    reward."""
    max_effort: Positive = 1.2
    """The limit on each actuator's travel, as a multiple of its travel in the logs."""
    hidden_layers: Count = 2
    """How many hidden layers the actor has."""
    hidden_units: Count = 96
    """How many units each hidden layer has."""
    learning_rate: Positive = 3e-3
    """Adam's learning rate. It falls to 0 along a cosine."""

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


PRESETS = {
    "fast": Args(),
    "careful": Args(
        preset="careful",
        disagreement_penalty=0.3,
        reward_caution=2.0,
        cloning_weight=1.0,
        noise=1.0,
    ),
}
"""The settings of each preset, by name."""


class Agent(nn.Module):
    """The actor. It maps an observation's standardised features to actions before their tanh."""

    prices: Tensor

    def __init__(self, inputs: int, actions: int, args: Args) -> None:
        super().__init__()
        sizes = [inputs, *[args.hidden_units] * args.hidden_layers]
        hidden = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.SiLU())]
        self.actor = nn.Sequential(*hidden, nn.Linear(sizes[-1], actions))
        # The Lagrange multiplier of each actuator's travel, in standard deviations of the reward.
        self.register_buffer("prices", torch.zeros(actions))


class Rollouts(NamedTuple):
    """N rollouts of T steps. Every field is [T, N, ...]."""

    observations: Tensor
    outputs: Tensor
    actions: Tensor
    """The actions as they were applied, within their limits."""
    running: Tensor


class Model:
    """The build's world model on tensors, with the statistics of its logs."""

    def __init__(self, build: Build, args: Args, device: torch.device) -> None:
        def tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(array, device=device)

        logs = build.states
        guidance = build.guidance_on(str(device))
        self.world = replace(build.world.convert(tensor), noise=args.noise, fixed_elites=True)
        self.guide = guidance.policy.convert(tensor)
        self.starts = tensor(guidance.starts)
        self.start_rows = tensor(guidance.start_rows)
        self.usual_disagreement = guidance.usual_disagreement
        self.steps = args.rollout_steps + (build.channels.memory or 0)
        self.reward_deviation = (
            float(build.reward.of(logs.inputs(logs.spread_rows(10_000))).std()) or 1.0
        )
        # Compare with the logged travel after the same starts, which favour calm episodes.
        firsts = guidance.start_rows[guidance.start_rows >= 0][::10]
        rows = (firsts[:, None] + np.arange(1, self.steps + 1)).clip(max=len(logs) - 1).ravel()
        moves = abs(logs.actions[rows] - logs.actions[rows - 1])[logs.ages[rows] > 0]
        self.usual_travel = tensor(moves.mean(axis=0)) + 1e-6 * self.width
        self.limits_effort = not build.reward_sees_travel

    @property
    def width(self) -> Tensor:
        return self.world.action_high - self.world.action_low

    def scaled(self, actions: Tensor) -> Tensor:
        """Scale raw actions to [-1, 1]."""
        return (actions - self.world.action_low) / self.width * 2 - 1

    def roll_out(self, agent: Agent, count: int, generator: torch.Generator) -> Rollouts:
        world = self.world
        device = self.starts.device
        picks = torch.randint(len(self.starts), (count,), generator=generator, device=device)
        observations = self.starts[picks]
        rows: Tensor | None = self.start_rows[picks]
        running = torch.ones(count, dtype=torch.bool, device=device)
        steps = []
        for _ in range(self.steps):
            outputs = agent.actor(self.guide.inputs(observations))
            wanted = world.action_low + (outputs.tanh() + 1) / 2 * self.width
            moved = world.transition(observations, wanted, generator, rows=rows)
            steps.append((observations, outputs, moved.actions, running))
            reached = moved.observations
            if world.ends.reason != "none":
                running = running & ~world.ends.terminated(reached.detach())
                reached = torch.where(running[:, None], reached, observations.detach())
            observations = reached
            rows = moved.rows
        return Rollouts(*map(torch.stack, zip(*steps, strict=True)))


def clone(agent: Agent, model: Model, generator: torch.Generator) -> None:
    """Initialise the actor by cloning the build's guide."""
    inputs = model.guide.inputs(model.starts)
    targets = model.scaled(model.guide.act(model.starts))
    optimiser = torch.optim.Adam(agent.parameters(), 3e-3, fused=True)
    for _ in range(CLONING_STEPS):
        rows = torch.randint(len(inputs), (256,), generator=generator, device=inputs.device)
        optimiser.zero_grad()
        (agent.actor(inputs[rows]).tanh() - targets[rows]).square().mean().backward()
        optimiser.step()


def total_loss(
    agent: Agent, model: Model, found: Rollouts, args: Args
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Return the loss, each actuator's travel relative to the logs', and the metrics."""

    def mean(values: Tensor) -> Tensor:
        return (values.view_as(found.running) * found.running).mean()

    steps = torch.cat([found.observations, found.actions], -1).flatten(0, 1)
    rewards = model.world.reward.lowered(args.reward_caution).of(steps)
    moves = found.actions.diff(dim=0).abs() * found.running[1:, :, None]
    efforts = moves.sum((0, 1)) / found.running[1:].sum().clamp(min=1) / model.usual_travel
    applied = model.scaled(found.actions)
    asked = slice(None, None, DISAGREEMENT_EVERY)
    predictions, _ = model.world.gaussian(
        found.observations.flatten(0, 1)[asked], found.actions.flatten(0, 1)[asked]
    )
    disagreements = model.world.dynamics.disagreement(predictions)
    losses = {
        "return_loss": -mean(rewards) / model.reward_deviation,
        "disagreement_loss": args.disagreement_penalty
        * (disagreements * found.running.flatten()[asked]).mean()
        / model.usual_disagreement,
        "effort_loss": (agent.prices * efforts).sum(),
        # An output far beyond what is applied would get no gradient, and so never come back.
        "bound_loss": mean((found.outputs.abs() - SATURATION).relu().square().sum(-1))
        + mean((found.outputs.tanh() - applied.detach()).square().sum(-1)),
    }
    if args.cloning_weight:
        cloned = model.scaled(model.guide.act(found.observations.detach().flatten(0, 1)))
        distances = (applied.flatten(0, 1) - cloned).square().mean(-1)
        losses["cloning_loss"] = args.cloning_weight * mean(distances)
    metrics = {name: value.detach() for name, value in losses.items()}
    metrics |= {"reward": mean(rewards).detach(), "effort": efforts.detach().mean()}
    return torch.stack([*losses.values()]).sum(), efforts.detach(), metrics


def make_update(
    agent: Agent, model: Model, args: Args, generator: torch.Generator
) -> tuple[Callable[[int], dict[str, Tensor]], torch.optim.Optimizer]:
    """Return the function that makes update number `step`, and its optimiser."""
    optimiser = torch.optim.Adam(agent.parameters(), betas=(0.9, 0.99), fused=True)

    def update(step: int) -> dict[str, Tensor]:
        decay = (1 + math.cos(math.pi * (step - 1) / args.steps)) / 2
        optimiser.param_groups[0]["lr"] = args.learning_rate * decay * min(step / 10, 1)
        loss, efforts, metrics = total_loss(
            agent, model, model.roll_out(agent, args.num_envs, generator), args
        )
        optimiser.zero_grad()
        loss.backward()
        # Through an unstable stretch of the model, a gradient can grow past any bound.
        if nn.utils.clip_grad_norm_(agent.parameters(), 1.0).isfinite():
            optimiser.step()
        if model.limits_effort:
            excess = (efforts / args.max_effort - 1).clamp(max=1)
            agent.prices.add_((0.005 + 0.2 * agent.prices) * excess).clamp_(0, 10)
        return metrics

    return update, optimiser


def train(args: Args, training_set: TrainingSet | None = None) -> Result:
    """Train, evaluate and save a policy.

    Args:
        args: The settings.
        training_set: The data, if it is already loaded. By default `args` names it.

    Returns:
        What the run folder's result.json holds. Its `folder` is what `load_policy` takes.

    Raises:
        LeaseError: If a setting is invalid, the folder is in use, or training diverges.
    """
    args = flags.checked(args)
    device = choose_device(args.device)
    training_set = training_set or load_training_set(args.env_id, args.dataset_id)
    build = training_set.require_build("BPTT")
    if build.discrete:
        raise LeaseError("BPTT needs continuous actions. Use iql, cql or ppo on this data.")
    model = Model(build, args, device)

    torch.manual_seed(args.seed)
    agent = Agent(len(model.guide.observation_mean), len(model.width), args).to(device)
    generator = torch.Generator(device).manual_seed(int(torch.randint(2**62, ())))
    clone(agent, model, generator)
    update, optimiser = make_update(agent, model, args, generator)

    def policy() -> Policy:
        return Policy.from_network(agent.actor, build.states, derived=True)

    parts = {"networks": agent, "optimiser": optimiser}
    with Run(AGENT, args, training_set, parts=parts, generator=generator, policy=policy) as run:
        for step in run.steps():
            run.after_update(step, update(step))
        return run.finish()


if __name__ == "__main__":
    with plain_errors():
        train(flags.parse(AGENT, PRESETS))
