"""Implicit Q-learning (Kostrikov, Nair and Levine, 2021) on a Minari dataset.

    python lease_agents/iql.py --env-id LEASE-hopper-medium-expert

docs/agents.md describes the metrics, and how the `fast` preset departs from plain IQL.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor, nn

from lease_agents import acceleration, flags
from lease_agents.data import Batch, TrainingData
from lease_agents.results import Result
from lease_agents.run import Run
from lease_envs import (
    Count,
    Policy,
    Positive,
    Refiner,
    Seed,
    Share,
    TrainingSet,
    Weight,
    choose_device,
    effective_episodes,
    episode_weights,
    hidden_type,
    load_training_set,
    plain_errors,
)

AGENT = "iql"
DRAWS = 2**53


@dataclass(frozen=True)
class Args:
    """Train IQL offline. `--preset paper` sets the values of the LEASE paper."""

    env_id: str | None = None
    """A LEASE env, to train on its relabelled dataset. A task is built on first use."""
    dataset_id: str | None = None
    """Any Minari dataset, to train on its own rewards. Pass it in place of --env-id."""
    preset: Literal["fast", "paper"] = "fast"
    """The settings that other flags override."""
    seed: Seed = 0
    """Seeds the networks, the batches and the evaluation episodes."""
    steps: Count = 10_000
    """How many updates to make. The paper states no number; its preset takes a million."""

    refine: bool = False
    """Start from the pretrained reward and refine it once, as the paper does (Algorithm 1)."""
    refinement: Literal["lease", "fresh", "surf"] | None = None
    """Which generated pairs refinement selects. By default as the build did."""
    horizon: Count | None = None
    """How many steps refinement's rollouts have (H). By default the paper's Table II's."""
    min_confidence: Share | None = None
    """A generated pair needs a confidence above this (kappa_p). By default Table II's."""
    max_uncertainty: Share | None = None
    """A generated pair needs an uncertainty below this (kappa_tau). By default Table II's."""
    save_build: str | None = None
    """Store the refined reward as a build of this name."""
    control: Literal["true", "constant", "random"] | None = None
    """Train on this reward in place of the dataset's, to see what the labels are worth."""

    episode_weighting: bool = True
    """Draw steps from episodes with a high learned return more often. The paper does not."""
    weighting_temperature: Positive = 0.1
    """An episode's weight is exp(return / this), with returns scaled to [0, 1]."""
    batch_size: Count = 256
    """How many logged steps a batch holds, as in the paper."""
    hidden_layers: Count = 2
    """How many hidden layers the actor and each critic have, as in the paper."""
    hidden_units: Count = 256
    """How many units each hidden layer has, as in the paper."""
    actor_learning_rate: Positive = 1e-3
    """Adam's learning rate for the actor. The paper's is 3e-4."""
    critic_learning_rate: Positive = 1e-3
    """Adam's learning rate for the critics. The paper's is 3e-4."""
    actor_decay: bool = True
    """Lower the actor's learning rate to 0 along a cosine."""
    discount: Share = 0.99
    """The discount factor (gamma)."""
    target_rate: Share = 0.005
    """The Polyak rate at which the target critics follow the critics (tau)."""
    expectile: Share | None = None
    """The expectile of Q that V fits. By default the paper's: 0.7, or 0.8 for Adroit."""
    inverse_temperature: Weight = 1.0
    """The actor clones each action with weight exp(this x advantage). The paper's is 3."""

    eval_env_id: str | None = None
    """A Gymnasium env to evaluate in, in place of the dataset's simulator."""
    eval_every: Count = 5000
    """Steps between evaluations. The last step is always evaluated."""
    eval_episodes: Annotated[int, Interval(ge=0, le=1000)] = 10
    """Episodes in an evaluation. 0 turns evaluation off."""
    final_evaluations: Count = 1
    """The final score is the mean of this many last evaluations. The paper takes 5."""
    log_every: Count = 250
    """Steps between records in TensorBoard."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project."""
    run_folder: Path | None = None
    """Where logs, checkpoint, policy and result go. By default a new folder under runs/."""
    checkpoint_every: Count = 2500
    """Steps between checkpoints."""
    stop_after: Count | None = None
    """Save and stop after this step, to resume later."""
    resume: Path | None = None
    """Continue the run in this folder, with its settings."""
    device: str | None = None
    """The torch device to train on. By default CUDA where present, else the CPU."""
    precision: Literal["auto", "float32"] = "auto"
    """Auto takes TF32 products on CUDA, and bfloat16 hidden layers on CPUs that have it."""
    compile: Literal["auto", "on", "off"] = "auto"
    """Auto uses torch.compile on CUDA, and on the CPU for 50,000 steps or more."""
    capture: bool = True
    """On CUDA, launch each update as one captured graph."""


PRESETS = {
    "fast": Args(),
    "paper": Args(
        preset="paper",
        steps=1_000_000,
        refine=True,
        episode_weighting=False,
        actor_learning_rate=3e-4,
        critic_learning_rate=3e-4,
        inverse_temperature=3.0,
        final_evaluations=5,
        checkpoint_every=20_000,
    ),
}
"""The settings of each preset, by name."""


class EnsembleMLP(nn.Module):
    """`members` ReLU networks of one shape, stacked so that each layer is one matrix product."""

    def __init__(self, members: int, inputs: int, outputs: int, args: Args) -> None:
        super().__init__()
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        self.cpu_type = hidden_type(args.precision, torch.device("cpu"))
        sizes = [inputs, *[args.hidden_units] * args.hidden_layers, outputs]
        for fan_in, fan_out in pairwise(sizes):
            bound = fan_in**-0.5
            self.weights.append(torch.empty(members, fan_in, fan_out).uniform_(-bound, bound))
            self.biases.append(torch.empty(members, 1, fan_out).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        """Map [N, inputs] to [members, N, outputs]."""
        *hidden, last = zip(self.weights, self.biases, strict=True)
        x = x.to(self.cpu_type if x.is_cpu and self.training else x.dtype).expand(
            len(self.weights[0]), -1, -1
        )
        for weight, bias in hidden:
            x = torch.bmm(x, weight.to(x.dtype)).add_(bias.to(x.dtype)).relu_()
        weight, bias = last
        # Outputs stay in float32, since bfloat16 cannot tell a value of 100 from 100.4.
        if weight.shape[-1] == 1:  # Faster than a product with one column.
            return (x * weight.mT).sum(-1, keepdim=True) + bias
        return torch.bmm(x.float(), weight).add_(bias)


class Agent(nn.Module):
    """Observations are standardised and actions lie in [-1, 1]. Discrete actions are one-hot,
    and the actor gives their logits."""

    def __init__(self, observations: int, actions: int, args: Args, discrete: bool = False) -> None:
        super().__init__()
        self.discrete = discrete
        self.critics = EnsembleMLP(2, observations + actions, 1, args)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.value = EnsembleMLP(1, observations, 1, args)
        self.actor = EnsembleMLP(1, observations, actions, args)
        self.log_std = nn.Parameter(torch.zeros(actions))

    def gaussian(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean [N, A] and the log standard deviation [A] of the action."""
        return self.actor(observations)[0].tanh(), self.log_std.clamp(-5, 2)

    def sample(self, observations: Tensor) -> Tensor:
        if self.discrete:
            return nn.functional.gumbel_softmax(self.actor(observations)[0], hard=True)
        mean, log_std = self.gaussian(observations)
        return (mean + log_std.exp() * torch.randn_like(mean)).clamp(-1, 1)


def value_loss(advantages: Tensor, expectile: float) -> Tensor:
    """Return the expectile regression loss of V(s) towards Q(s, a), from their difference [N]."""
    return (torch.where(advantages > 0, expectile, 1 - expectile) * advantages.square()).mean()


def bellman_loss(q: Tensor, next_values: Tensor, batch: Batch, discount: float) -> Tensor:
    """Return the squared TD error of both critics [2, N], averaged over steps and summed over
    critics."""
    targets = batch.rewards + discount * batch.continues * next_values
    return (q - targets).square().mean(1).sum()


def actor_loss(
    agent: Agent, batch: Batch, advantages: Tensor, inverse_temperature: float
) -> Tensor:
    """Return the logged actions' negative log-likelihood, with advantage weights capped at 100."""
    if agent.discrete:
        losses = -batch.actions * agent.actor(batch.observations)[0].log_softmax(-1)
    else:
        mean, log_std = agent.gaussian(batch.observations)
        error = ((batch.actions - mean) / log_std.exp()).square()
        losses = 0.5 * error + log_std + 0.5 * math.log(2 * math.pi)
    return ((inverse_temperature * advantages).exp().clamp(max=100) * losses.sum(-1)).mean()


def total_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the sum of the losses, each of which reaches only its own network, and the metrics."""
    assert args.expectile is not None
    inputs = torch.cat([batch.observations, batch.actions], dim=-1)
    with torch.no_grad():
        target_q = agent.targets(inputs)[..., 0].amin(0)
        next_values = agent.value(batch.next_observations)[0, :, 0]
    q = agent.critics(inputs)[..., 0]
    advantages = target_q - agent.value(batch.observations)[0, :, 0]
    losses = {
        "critic_loss": bellman_loss(q, next_values, batch, args.discount),
        "value_loss": value_loss(advantages, args.expectile),
        "actor_loss": actor_loss(agent, batch, advantages.detach(), args.inverse_temperature),
    }
    metrics = {name: value.detach() for name, value in {**losses, "q": q.mean()}.items()}
    return torch.stack([*losses.values()]).sum(), metrics


class Sampler:
    """Draws logged steps uniformly, or more often from good episodes (Hong et al., 2023)."""

    def __init__(self, data: TrainingData, args: Args) -> None:
        self.data = data
        self.args = args
        self.cumulative = torch.zeros(len(data.logs), dtype=torch.int64, device=data.device)

    def set_rewards(self, rewards: np.ndarray) -> None:
        """Copy in new rewards and the weights that follow from them, in place."""
        logs = self.data.logs
        weights = np.ones(len(rewards))
        if self.args.episode_weighting:
            temperature = self.args.weighting_temperature
            transform = self.data.training_set.transform
            weights = episode_weights(rewards, logs, temperature, transform)
            effective = effective_episodes(weights, logs.episode_lengths)
            print(f"Episode weighting: {effective:.1f} effective episodes of {len(weights):,}.")
            weights = np.repeat(weights, logs.episode_lengths)
        shares = weights.cumsum()
        self.cumulative.copy_(torch.from_numpy(np.ceil(shares / shares[-1] * DRAWS)))
        self.data.steps.rewards.copy_(torch.from_numpy(rewards))

    def batch(self, draws: Tensor) -> Batch:
        """Return the steps that whole numbers below `DRAWS` stand for."""
        rows = torch.searchsorted(self.cumulative, draws, right=True)
        return Batch(*(column.index_select(0, rows) for column in self.data.steps))


def make_update(
    agent: Agent, sampler: Sampler, args: Args, generator: torch.Generator
) -> tuple[Callable[[int], dict[str, Tensor]], torch.optim.Optimizer]:
    """Return the function that makes update number `step`, and its optimiser."""
    device = sampler.data.device
    acceleration.keep_freed_memory()
    groups: list[dict[str, Any]] = [
        {"params": [*agent.actor.parameters(), agent.log_std]},
        {"params": agent.critics.parameters(), "lr": args.critic_learning_rate},
        {"params": agent.value.parameters(), "lr": args.critic_learning_rate},
    ]
    optimiser = torch.optim.Adam(groups, fused=True)
    critics: list[Tensor] = [*agent.critics.parameters()]
    targets: list[Tensor] = [*agent.targets.parameters()]
    actor_rate = torch.zeros((), device=device)
    draws = torch.zeros(args.batch_size, dtype=torch.int64, device=device)

    def losses() -> tuple[Tensor, dict[str, Tensor]]:
        return total_loss(agent, sampler.batch(draws), args)

    tuned_losses = acceleration.compiled(losses, args.compile, args.steps, device)
    take_step = acceleration.stepper(optimiser, device)

    def learn() -> dict[str, Tensor]:
        optimiser.zero_grad()
        with acceleration.matrix_products(args.precision, device):
            loss, metrics = tuned_losses()
            loss.backward()
        optimiser.param_groups[0]["lr"] = actor_rate
        take_step()
        with torch.no_grad():
            torch._foreach_lerp_(targets, critics, args.target_rate)
        return metrics

    tuned_learn = acceleration.captured(learn, device) if args.capture else learn

    def update(step: int) -> dict[str, Tensor]:
        """What differs between steps is written into fixed tensors, outside the captured graph."""
        decay = (1 + math.cos(math.pi * (step - 1) / args.steps)) / 2 if args.actor_decay else 1
        actor_rate.fill_(args.actor_learning_rate * decay)
        acceleration.draw(draws, DRAWS, generator)
        return tuned_learn()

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
    if args.expectile is None:
        args = replace(args, expectile=task.robot.expectile if (task := training_set.task) else 0.7)
    data = TrainingData(training_set, device)
    refiner = None
    if args.refine:
        refiner = Refiner(
            training_set.require_build("--refine"),
            args.steps,
            agent=AGENT,
            seed=args.seed,
            refinement=args.refinement,
            horizon=args.horizon,
            min_confidence=args.min_confidence,
            max_uncertainty=args.max_uncertainty,
            device=str(device),
        )

    torch.manual_seed(args.seed)
    agent = Agent(data.observation_size, data.action_size, args, data.logs.discrete).to(device)
    generator = torch.Generator(device).manual_seed(int(torch.randint(2**62, ())))
    update, optimiser = make_update(agent, sampler := Sampler(data, args), args, generator)
    parts = {"networks": agent, "optimiser": optimiser}

    def policy() -> Policy:
        return Policy.from_network(agent.actor, data.logs, derived=True)

    def explore(observations: np.ndarray) -> np.ndarray:
        return data.raw_actions(agent.sample(data.standardise(observations)))

    with Run(
        AGENT, args, training_set, parts=parts, generator=generator, policy=policy, refiner=refiner
    ) as run:
        sampler.set_rewards(run.rewards())
        for step in run.steps():
            metrics = update(step)
            if refiner is not None and (rewards := refiner.step(step, explore)) is not None:
                sampler.set_rewards(rewards)
            run.after_update(step, metrics)
        return run.finish()


if __name__ == "__main__":
    with plain_errors():
        train(flags.parse(AGENT, PRESETS))
