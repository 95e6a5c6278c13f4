"""Behaviour cloning with action chunks, for people's demonstrations.

    python -m lease_agents.bc --env-id LEASE-demos

A person's next action depends more on the motion that they have begun than on the readings. So the
network plans a chunk of actions, relative to the present position where actions are positions, and
the policy takes the first half of them before it plans again.
"""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor, nn

from lease_agents import flags
from lease_agents.results import Result
from lease_agents.run import Run
from lease_envs import (
    Build,
    Chunking,
    Count,
    LeaseError,
    Policy,
    Positive,
    Ranking,
    RunFolder,
    Seed,
    TrainingSet,
    Transitions,
    Weight,
    choose_device,
    load_training_set,
    plain_errors,
    rank,
)

AGENT = "bc"
MAX_ROWS = 200_000
LEAST_VARIANCE = 0.01


@dataclass(frozen=True)
class Args:
    """Clone demonstrations in chunks of actions. It never steps a model or a real env."""

    env_id: str | None = None
    """The LEASE env whose logs are cloned. A task is built on first use."""
    dataset_id: str | None = None
    """A build's Minari dataset. Pass it in place of --env-id."""
    preset: Literal["fast"] = "fast"
    """The settings that other flags override."""
    seed: Seed = 0
    """Seeds the actor, the batches and the evaluation episodes."""
    steps: Count = 15_000
    """How many updates to make."""

    chunk: Annotated[int, Interval(ge=1, le=100)] = 8
    """How many actions are taken from one plan. Twice as many are learned."""
    history: Annotated[int, Interval(ge=1, le=64)] = 1
    """How many past steps the actor sees. With more it tends to carry on with its last motion."""
    pace: Annotated[int, Interval(ge=1, le=10)] | None = None
    """How many logged steps each step of the policy covers. By default 1, or enough to bring a
    typical demonstration within the task's time limit."""
    episode_weighting: bool = True
    """Leave out the episodes that `lease rank` would drop."""
    dropout: Annotated[float, Interval(ge=0, lt=1)] = 0.1
    """The dropout rate of the hidden layers."""
    hidden_layers: Count = 3
    """How many hidden layers the actor has."""
    hidden_units: Count = 256
    """How many units each hidden layer has."""
    batch_size: Count = 256
    """Steps in a batch."""
    learning_rate: Positive = 2e-3
    """AdamW's learning rate. It falls to 0 along a cosine."""
    weight_decay: Weight = 0.01
    """AdamW's weight decay."""

    eval_env_id: str | None = None
    """A Gymnasium env to evaluate in, in place of the dataset's simulator."""
    eval_every: Count = 10_000
    """Updates between evaluations. The last one is always evaluated."""
    eval_episodes: Annotated[int, Interval(ge=0, le=1000)] = 10
    """Episodes in an evaluation. 0 turns evaluation off."""
    final_evaluations: Count = 1
    """The final score is the mean of this many last evaluations."""
    log_every: Count = 250
    """Updates between records in TensorBoard."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project."""
    run_folder: Path | None = None
    """Where logs, checkpoint, policy and result go. By default a new folder under runs/."""
    checkpoint_every: Count = 2000
    """Updates between checkpoints."""
    stop_after: Count | None = None
    """Save and stop after this step, to resume later."""
    resume: Path | None = None
    """Continue the run in this folder, with its settings."""
    device: str | None = None
    """The torch device to train on. By default CUDA where present, else the CPU."""


PRESETS = {"fast": Args()}
"""The settings of each preset, by name."""


def subsampled(data: Transitions, pace: int) -> tuple[Transitions, np.ndarray]:
    """Split each episode into `pace` interleaved, faster ones. Each step's original row is returned
    too."""
    turns = data.episode_of_row * pace + np.arange(len(data)) % pace
    rows = np.argsort(turns, kind="stable")
    last = np.append(np.diff(turns[rows]) > 0, True)
    steps = data.only(rows)
    return replace(
        steps,
        next_observations=steps.observations[np.arange(len(rows)) + ~last],
        terminations=np.zeros_like(last),
        truncations=last,
        has_next=~last,
    ), rows


def pace_of(build: Build, args: Args) -> int:
    if args.pace or build.task is None:
        return args.pace or 1
    limit = build.task.robot.max_episode_steps
    pace = math.ceil(np.median(build.data.episode_lengths) / limit)
    if pace > 1:
        print(f"Most episodes outlast the task's {limit} steps, so --pace is {pace}.")
    return pace


def migrated(args: Args, build: Build) -> Args:
    """A checkpoint without a `history` among its settings was trained on the build's memory."""
    if args.resume is None or "history" in RunFolder(args.resume).read_checkpoint()["settings"]:
        return args
    return replace(args, history=build.channels.memory or 1)


class Demonstrations:
    """Logged steps, each with the actions that followed it, standardised."""

    def __init__(
        self, data: Transitions, weights: np.ndarray, args: Args, device: torch.device
    ) -> None:
        """`weights` [E] are the episodes' sampling weights."""
        odds = weights[data.episode_of_row]
        data, order = subsampled(data, args.pace or 1)
        self.data = data = data.with_past(args.history)
        self.chunking = Chunking.of(data, args.chunk)
        rows = data.spread_rows(MAX_ROWS)
        episodes = data.episode_of_row[rows]
        # Past an episode's end, its last action is held.
        ahead = np.minimum(
            rows[:, None] + np.arange(2 * args.chunk), data.episode_ends[episodes, None] - 1
        )
        offsets = self.chunking.offsets(data.channels, data.readings[rows], data.actions[ahead])
        targets = torch.tensor(offsets, device=device).flatten(1)
        self.mean = targets.mean(0)
        self.std = targets.std(0, correction=0) + 1e-8
        self.targets = (targets - self.mean) / self.std
        inputs = torch.tensor(data.standardised(data.observations[rows]))
        # Whitening makes a small difference between two channels as visible as the channels.
        variances, axes = torch.linalg.eigh(inputs.T.cov(correction=0))
        self.whitening = (axes / (variances + LEAST_VARIANCE).sqrt() @ axes.T).to(device)
        self.inputs = inputs.to(device) @ self.whitening
        odds = odds[order[rows]]
        self.odds = torch.tensor(odds.cumsum() / odds.sum(), dtype=torch.float32, device=device)

    def batch(self, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        draws = torch.rand(size, generator=generator, device=self.odds.device)
        rows = torch.searchsorted(self.odds, draws).clamp(max=len(self.odds) - 1)
        return self.inputs[rows], self.targets[rows]


def make_actor(shown: Demonstrations, args: Args) -> nn.Sequential:
    sizes = [shown.inputs.shape[1], *[args.hidden_units] * args.hidden_layers]
    hidden = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(sizes[-1], shown.targets.shape[1]))


def make_update(
    actor: nn.Sequential, shown: Demonstrations, args: Args, generator: torch.Generator
) -> tuple[Callable[[int], dict[str, Tensor]], torch.optim.Optimizer]:
    """Return the function that makes update number `step`, and its optimiser."""
    optimiser = torch.optim.AdamW(actor.parameters(), weight_decay=args.weight_decay, fused=True)

    def update(step: int) -> dict[str, Tensor]:
        decay = (1 + math.cos(math.pi * (step - 1) / args.steps)) / 2
        optimiser.param_groups[0]["lr"] = args.learning_rate * decay
        inputs, targets = shown.batch(args.batch_size, generator)
        # Random numbers are slow to draw, so the layers share one dropout mask, with shifted rows.
        shape = args.batch_size, args.hidden_units
        mask = torch.rand(shape, generator=generator, device=inputs.device) >= args.dropout
        mask = mask / (1 - args.dropout)
        for depth, layer in enumerate(actor):
            inputs = layer(inputs)
            if isinstance(layer, nn.ReLU):
                inputs = inputs * mask.roll(depth, 0)
        # Where demonstrations are bimodal, the L1 loss picks one mode, and L2 would average them.
        loss = (inputs - targets).abs().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return {"cloning_loss": loss.detach()}

    return update, optimiser


@torch.no_grad()
def stored(actor: nn.Sequential, shown: Demonstrations) -> Policy:
    """Convert the actor to a `Policy`, folding the whitening and the targets' scale into its
    layers."""
    actor = deepcopy(actor)
    first, *_, last = (layer for layer in actor if isinstance(layer, nn.Linear))
    first.weight.copy_(first.weight @ shown.whitening.T)
    last.weight.mul_(shown.std[:, None])
    last.bias.mul_(shown.std).add_(shown.mean)
    return Policy.from_network(actor, shown.data, derived=True, chunking=shown.chunking)


def weights_of(build: Build, args: Args) -> np.ndarray:
    count = len(build.data.episode_ends)
    if not args.episode_weighting or count < Ranking.MIN_EPISODES:
        return np.ones(count)
    ranking = rank(build)
    print(ranking)
    # Kept episodes weigh the same. A lower score often means a harder start, which a clone needs.
    return ranking.keep.astype(float)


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
    build = training_set.require_build("BC")
    if build.discrete:
        raise LeaseError("BC needs continuous actions. Use iql, cql or ppo on this data.")
    args = migrated(args, build)
    paced = replace(args, pace=pace_of(build, args))
    shown = Demonstrations(build.data, weights_of(build, args), paced, device)

    torch.manual_seed(args.seed)
    actor = make_actor(shown, args).to(device)
    generator = torch.Generator(device).manual_seed(int(torch.randint(2**62, ())))
    update, optimiser = make_update(actor, shown, args, generator)

    def policy() -> Policy:
        return stored(actor, shown)

    parts = {"networks": actor, "optimiser": optimiser}
    with Run(AGENT, args, training_set, parts=parts, generator=generator, policy=policy) as run:
        for step in run.steps():
            run.after_update(step, update(step))
        return run.finish()


if __name__ == "__main__":
    with plain_errors():
        train(flags.parse(AGENT, PRESETS))
