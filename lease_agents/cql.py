"""Conservative Q-learning, CQL(H) (Kumar, Zhou, Tucker and Levine, 2020), on a Minari dataset.

    python lease_agents/cql.py --env-id LEASE-hopper-medium-expert

docs/agents.md describes the metrics, and how the `fast` preset departs from plain CQL.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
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

AGENT = "cql"
DRAWS = 2**53


@dataclass(frozen=True)
class Args:
    """Train CQL offline. `--preset paper` sets the values of the LEASE paper."""

    env_id: str | None = None
    """A LEASE env, to train on its relabelled dataset. A task is built on first use."""
    dataset_id: str | None = None
    """Any Minari dataset, to train on its own rewards. Pass it in place of --env-id."""
    preset: Literal["fast", "paper"] = "fast"
    """The settings that other flags override."""
    seed: Seed = 0
    """Seeds the networks, the batches and the evaluation episodes."""
    steps: Count = 8000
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
    """How many hidden layers the actor and each critic have. The paper has 3."""
    hidden_units: Count = 256
    """How many units each hidden layer has, as in the paper."""
    actor_learning_rate: Positive = 1e-3
    """Adam's learning rate for the actor. The paper's is 1e-4."""
    critic_learning_rate: Positive = 1e-3
    """Adam's learning rate for the critics. The paper's is 3e-4."""
    actor_decay: bool = True
    """Lower the actor's learning rate to 0 along a cosine. The paper does not."""
    discount: Share = 0.99
    """The discount factor (gamma)."""
    target_rate: Share = 0.005
    """The Polyak rate at which the target critics follow the critics (tau)."""
    cql_weight: Weight = 5.0
    """The weight of the conservative penalty in the critics' loss, as in the paper."""
    cql_temperature: Positive = 1.0
    """The temperature of the penalty's log-sum-exp, as in the paper."""
    sampled_actions: Count = 2
    """How many actions the log-sum-exp samples from each of its three proposals. The paper's preset
    takes 10."""
    entropy_learning_rate: Positive = 1e-4
    """The learning rate of the entropy weight, whose target is an entropy of -1 for each action
    dimension."""
    cloning_weight: Weight = 100.0
    """The weight of the squared error from the logged action. The paper's is 0."""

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
        hidden_layers=3,
        actor_learning_rate=1e-4,
        critic_learning_rate=3e-4,
        actor_decay=False,
        sampled_actions=10,
        cloning_weight=0.0,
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

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        """Map [N, inputs] to [members, N, outputs]. If `frozen`, only `x` gets a gradient."""
        layers = zip(self.weights, self.biases, strict=True)
        *hidden, last = [(w.detach(), b.detach()) if frozen else (w, b) for w, b in layers]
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
        self.actor = EnsembleMLP(1, observations, actions if discrete else 2 * actions, args)
        self.log_entropy_weight = nn.Parameter(torch.zeros(()))

    def gaussian(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log standard deviation [N, A] of the action before tanh."""
        mean, log_std = self.actor(observations)[0].chunk(2, dim=-1)
        return mean, log_std.clamp(-5, 2)

    def sample(self, observations: Tensor) -> Tensor:
        if self.discrete:
            return nn.functional.gumbel_softmax(self.actor(observations)[0], hard=True)
        mean, log_std = self.gaussian(observations)
        return squash(mean, log_std, torch.randn_like(mean))[0]


def squash(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return actions [..., N, A] and their log-densities [..., N], from standard normal `noise`."""
    x = mean + log_std.exp() * noise
    gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    log_slope = 2 * (math.log(2) - x - nn.functional.softplus(-2 * x))  # log(1 - tanh(x)^2)
    return x.tanh(), (gaussian - log_slope).sum(-1)


def bellman_loss(q: Tensor, next_values: Tensor, batch: Batch, discount: float) -> Tensor:
    """Return the squared TD error of both critics [2, N], averaged over steps and summed over
    critics."""
    targets = batch.rewards + discount * batch.continues * next_values
    return (q - targets).square().mean(1).sum()


def conservative_loss(
    q: Tensor, sampled_q: Tensor, log_densities: Tensor, temperature: float
) -> Tensor:
    """Return the log-sum-exp of Q over actions, by importance sampling, minus Q of the logged
    action.

    `q` is [2, N]. `sampled_q` [2, K, N] is for K actions that were drawn with `log_densities` [K,
    N].
    """
    soft_maximum = temperature * ((sampled_q - log_densities) / temperature).logsumexp(1)
    return (soft_maximum - q).mean(1).sum()


def actor_loss(q: Tensor, log_densities: Tensor, entropy_weight: Tensor) -> Tensor:
    """Return SAC's actor loss, from both critics' values [2, N] of the actor's own actions."""
    return (entropy_weight * log_densities - q.amin(0)).mean()


def entropy_loss(log_weight: Tensor, log_densities: Tensor, target_entropy: float) -> Tensor:
    return -log_weight * (log_densities.mean() + target_entropy)


def total_loss(
    agent: Agent, batch: Batch, noise: Tensor, uniform: Tensor, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the sum of the losses, each of which reaches only its own network, and the metrics.

    `noise` [2, 1 + K, N, A] is standard normal, for this state and the next: one draw to act and K
    for the penalty. `uniform` [K, N, A] holds actions drawn from [-1, 1].
    """
    observations = batch.observations
    action_size = batch.actions.shape[-1]
    mean, log_std = agent.gaussian(observations)
    own, log_own = squash(mean, log_std, noise[0])
    with torch.no_grad():
        following, log_following = squash(*agent.gaussian(batch.next_observations), noise[1])
        next_inputs = torch.cat([batch.next_observations, following[0]], dim=-1)
        next_values = agent.targets(next_inputs)[..., 0].amin(0)
        log_uniform = torch.full_like(log_own[1:], -action_size * math.log(2))
        log_densities = torch.cat([log_uniform, log_own[1:], log_following[1:]])
        actions = torch.cat([batch.actions[None], uniform, own[1:], following[1:]])
        inputs = torch.cat([observations.expand(len(actions), -1, -1), actions], dim=-1)
    all_q = agent.critics(inputs.flatten(0, 1)).reshape(2, len(actions), -1)
    q = all_q[:, 0]
    sampled_q = all_q[:, 1:]
    own_q = agent.critics(torch.cat([observations, own[0]], dim=-1), frozen=True)[..., 0]
    penalty = conservative_loss(q, sampled_q, log_densities, args.cql_temperature)
    entropy_weight = agent.log_entropy_weight.detach().exp()
    losses = {
        "critic_loss": bellman_loss(q, next_values, batch, args.discount),
        "conservative_loss": args.cql_weight * penalty,
        "actor_loss": actor_loss(own_q, log_own[0], entropy_weight),
        "cloning_loss": args.cloning_weight * (mean.tanh() - batch.actions).square().sum(-1).mean(),
        "entropy_loss": entropy_loss(agent.log_entropy_weight, log_own[0].detach(), -action_size),
    }
    metrics = {name: value.detach() for name, value in {**losses, "q": q.mean()}.items()}
    return torch.stack([*losses.values()]).sum(), metrics


def discrete_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """Compute `total_loss` for discrete actions: with exact sums over them, and no entropy term."""
    count, size = batch.actions.shape
    every = torch.eye(size, device=batch.actions.device)[:, None].expand(size, count, size)

    def values(critics: EnsembleMLP, observations: Tensor) -> Tensor:
        inputs = torch.cat([observations.expand(size, -1, -1), every], dim=-1)
        return critics(inputs.flatten(0, 1)).reshape(2, size, count)

    with torch.no_grad():
        following = agent.actor(batch.next_observations)[0].softmax(-1).T
        next_values = (following * values(agent.targets, batch.next_observations).amin(0)).sum(0)
    all_q = values(agent.critics, batch.observations)
    own = agent.actor(batch.observations)[0].softmax(-1)
    q = (all_q * batch.actions.T).sum(1)
    penalty = conservative_loss(q, all_q, torch.zeros_like(all_q[0]), args.cql_temperature)
    losses = {
        "critic_loss": bellman_loss(q, next_values, batch, args.discount),
        "conservative_loss": args.cql_weight * penalty,
        "actor_loss": -(own.T * all_q.detach().amin(0)).sum(0).mean(),
        "cloning_loss": args.cloning_weight * (own - batch.actions).square().sum(-1).mean(),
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
        {"params": agent.actor.parameters()},
        {"params": agent.critics.parameters(), "lr": args.critic_learning_rate},
        {"params": [agent.log_entropy_weight], "lr": args.entropy_learning_rate},
    ]
    optimiser = torch.optim.Adam(groups, fused=True)
    critics: list[Tensor] = [*agent.critics.parameters()]
    targets: list[Tensor] = [*agent.targets.parameters()]
    actor_rate = torch.zeros((), device=device)
    draws = torch.zeros(args.batch_size, dtype=torch.int64, device=device)
    shape = (args.sampled_actions, args.batch_size, sampler.data.action_size)
    uniform = torch.zeros(shape, device=device)
    noise = torch.zeros(2, 1 + args.sampled_actions, *uniform.shape[1:], device=device)

    def losses() -> tuple[Tensor, dict[str, Tensor]]:
        if agent.discrete:
            return discrete_loss(agent, sampler.batch(draws), args)
        return total_loss(agent, sampler.batch(draws), noise, uniform, args)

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
        noise.normal_(generator=generator)
        uniform.uniform_(-1, 1, generator=generator)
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
