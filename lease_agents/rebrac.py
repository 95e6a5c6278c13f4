"""ReBRAC (Tarasov, Kurenkov, Nikulin and Kolesnikov, 2023), which can mix in model steps.

    python -m lease_agents.rebrac --env-id LEASE-hopper-medium

It is TD3 with a cloning penalty in the actor's loss and the critics' target, and LayerNorm in the
critics. docs/agents.md describes the metrics and the departures from its paper.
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
from gymnasium.vector import AutoresetMode
from torch import Tensor, nn

from lease_agents import acceleration, flags
from lease_agents.data import Batch, TrainingData
from lease_agents.results import Result
from lease_agents.run import Run
from lease_envs import (
    Count,
    LeaseError,
    ModelVectorEnv,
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

AGENT = "rebrac"
DRAWS = 2**53
REFRESH = 50
"""New model steps are generated once in this many updates."""


@dataclass(frozen=True)
class Args:
    """Train ReBRAC offline. `--preset paper` sets the sizes of the ReBRAC paper."""

    env_id: str | None = None
    """A LEASE env, to train on its relabelled dataset. A task is built on first use."""
    dataset_id: str | None = None
    """Any Minari dataset, to train on its own rewards. Pass it in place of --env-id."""
    preset: Literal["fast", "paper"] = "fast"
    """The settings that other flags override."""
    seed: Seed = 0
    """Seeds the networks, the batches and the evaluation episodes."""
    steps: Count = 6000
    """How many updates to make. The `paper` preset takes a million."""

    refine: bool = False
    """Start from the pretrained reward and refine it once, as LEASE does (Algorithm 1)."""
    refinement: Literal["lease", "fresh", "surf"] | None = None
    """Which generated pairs refinement selects. By default as the build did."""
    horizon: Count | None = None
    """How many steps refinement's rollouts have (H). By default the LEASE paper's Table II's."""
    min_confidence: Share | None = None
    """A generated pair needs a confidence above this (kappa_p). By default Table II's."""
    max_uncertainty: Share | None = None
    """A generated pair needs an uncertainty below this (kappa_tau). By default Table II's."""
    save_build: str | None = None
    """Store the refined reward as a build of this name."""
    control: Literal["true", "constant", "random"] | None = None
    """Train on this reward in place of the dataset's, to see what the labels are worth."""

    episode_weighting: bool = True
    """Draw steps from episodes with a high learned return more often."""
    weighting_temperature: Positive = 0.1
    """An episode's weight is exp(return / this), with returns scaled to [0, 1]."""
    batch_size: Count = 256
    """How many logged steps a batch holds."""
    hidden_layers: Count = 2
    """How many hidden layers the actor and each critic have."""
    hidden_units: Count = 256
    """How many units each hidden layer has."""
    actor_learning_rate: Positive = 3e-4
    """Adam's learning rate for the actor."""
    critic_learning_rate: Positive = 1e-3
    """Adam's learning rate for the critics."""
    actor_decay: bool = True
    """Lower the actor's learning rate to 0 along a cosine."""
    discount: Share = 0.99
    """The discount factor (gamma)."""
    target_rate: Share = 0.02
    """The Polyak rate at which the target networks follow the trained ones (tau)."""
    cloning_weight: Weight = 0.05
    """The weight of the squared error from the logged action, relative to a Q value normalised to
    1."""
    critic_cloning_weight: Weight = 0.01
    """The weight of the same error at the next state, which lowers the critics' target."""
    target_noise: Weight = 0.2
    """The standard deviation of the noise on the next action in the critics' target."""
    warm_up: Share = 0.15
    """For this share of the steps the actor only clones, while the critics learn its value."""
    from_guide: bool = True
    """Start the actor from the build's clone of the good episodes, where the sizes agree."""
    model_share: Share = 0.0
    """The share of the critics' batch that consists of one-step rollouts in the build's model."""

    eval_env_id: str | None = None
    """A Gymnasium env to evaluate in, in place of the dataset's simulator."""
    eval_every: Count = 5000
    """Steps between evaluations. The last step is always evaluated."""
    eval_episodes: Annotated[int, Interval(ge=0, le=1000)] = 10
    """Episodes in an evaluation. 0 turns evaluation off."""
    final_evaluations: Count = 1
    """The final score is the mean of this many last evaluations."""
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
        episode_weighting=False,
        batch_size=1024,
        hidden_layers=3,
        actor_learning_rate=1e-3,
        actor_decay=False,
        target_rate=0.005,
        cloning_weight=0.01,
        warm_up=0.0,
        from_guide=False,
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

    def forward(self, x: Tensor, normalise: bool = False, frozen: bool = False) -> Tensor:
        """Map [N, inputs] to [members, N, outputs]. If `frozen`, only `x` gets a gradient."""
        layers = zip(self.weights, self.biases, strict=True)
        *hidden, last = [(w.detach(), b.detach()) if frozen else (w, b) for w, b in layers]
        x = x.to(self.cpu_type if x.is_cpu and self.training else x.dtype).expand(
            len(self.weights[0]), -1, -1
        )
        for weight, bias in hidden:
            x = torch.bmm(x, weight.to(x.dtype)).add_(bias.to(x.dtype)).relu_()
            x = nn.functional.layer_norm(x, x.shape[-1:]) if normalise else x
        weight, bias = last
        # Outputs stay in float32, since bfloat16 cannot tell a value of 100 from 100.4.
        if weight.shape[-1] == 1:  # Faster than a product with one column.
            return (x * weight.mT).sum(-1, keepdim=True) + bias
        return torch.bmm(x.float(), weight).add_(bias)


class Agent(nn.Module):
    """Observations are standardised and actions lie in [-1, 1]."""

    imagined: Tensor

    def __init__(self, observations: int, actions: int, args: Args) -> None:
        super().__init__()
        self.critics = EnsembleMLP(2, observations + actions, 1, args)
        self.actor = EnsembleMLP(1, observations, actions, args)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.unit = 0.1 / max(1 - args.discount, 1e-3)  # So that outputs stay near 10.
        # Model steps, a row each. They are part of the state that a checkpoint keeps.
        self.widths = [observations, actions, 1, observations, 1]
        rows = min(round(args.model_share * args.batch_size), args.batch_size - 1)
        self.register_buffer("imagined", torch.zeros(REFRESH, rows, sum(self.widths)))

    def q(
        self, critics: EnsembleMLP, observations: Tensor, actions: Tensor, frozen: bool = False
    ) -> Tensor:
        """Return both critics' values [2, N]."""
        return critics(torch.cat([observations, actions], -1), True, frozen)[..., 0] * self.unit

    def sample(self, observations: Tensor) -> Tensor:
        actions = self.actor(observations)[0].tanh()
        return (actions + 0.1 * torch.randn_like(actions)).clamp(-1, 1)


def bellman_loss(q: Tensor, next_values: Tensor, batch: Batch, discount: float) -> Tensor:
    """Squared error of both critics [2, N]: averaged over steps, summed over critics."""
    targets = batch.rewards + discount * batch.continues * next_values
    return (q - targets).square().mean(1).sum()


def total_loss(
    agent: Agent,
    batch: Batch,
    next_actions: Tensor,
    noise: Tensor,
    value_weight: Tensor,
    args: Args,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the sum of the losses, each of which reaches only its own network, and the metrics.

    The first rows of `batch` are logged and have `next_actions`. Any others come from the model.
    `noise` [N, A] is standard normal, and `value_weight` is 0 during the warm-up and then 1.
    """
    logged = len(next_actions)
    with torch.no_grad():
        following = agent.target_actor(batch.next_observations)[0].tanh()
        following = (following + (args.target_noise * noise).clamp(-0.5, 0.5)).clamp(-1, 1)
        next_values = agent.q(agent.targets, batch.next_observations, following).amin(0)
        distances = (following[:logged] - next_actions).square().sum(-1)
        next_values[:logged] -= args.critic_cloning_weight * distances
    q = agent.q(agent.critics, batch.observations, batch.actions)
    own = agent.actor(observations := batch.observations[:logged])[0].tanh()
    own_q = agent.q(agent.critics, observations, own, frozen=True).amin(0)
    losses = {
        "critic_loss": bellman_loss(q, next_values, batch, args.discount),
        "actor_loss": -value_weight * own_q.mean() / own_q.detach().abs().mean().clamp(min=1e-6),
        "cloning_loss": args.cloning_weight
        * (own - batch.actions[:logged]).square().sum(-1).mean(),
    }
    metrics = {name: value.detach() for name, value in {**losses, "q": q.mean()}.items()}
    return torch.stack([*losses.values()]).sum(), metrics


class Sampler:
    """Draws logged steps uniformly, or more often from good episodes (Hong et al., 2023)."""

    def __init__(self, data: TrainingData, args: Args) -> None:
        self.data = data
        self.args = args
        self.cumulative = torch.zeros(len(data.logs), dtype=torch.int64, device=data.device)
        following = np.arange(1, len(data.logs) + 1)
        # An episode's last action stands in for its next.
        following[data.logs.episode_ends - 1] -= 1
        self.next_actions = data.steps.actions[following]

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

    def batch(self, draws: Tensor) -> tuple[Batch, Tensor]:
        """Return the steps that whole numbers below `DRAWS` stand for, and the actions after
        them."""
        rows = torch.searchsorted(self.cumulative, draws, right=True)
        batch = Batch(*(column.index_select(0, rows) for column in self.data.steps))
        return batch, self.next_actions.index_select(0, rows)


@torch.no_grad()
def imagine(
    agent: Agent, envs: ModelVectorEnv, data: TrainingData, generator: torch.Generator
) -> None:
    """Refill the agent's buffer of model steps, with its own noisy actions at logged states."""
    low, high = data.tensor(data.logs.action_low), data.tensor(data.logs.action_high)
    seen = data.standardise(envs.state_dict()["states"])
    actions = agent.actor(seen)[0].tanh()
    noise = torch.randn(actions.shape, generator=generator, device=actions.device)
    actions = (actions + 0.2 * noise).clamp(-1, 1)
    _, rewards, ended, _, info = envs.step_tensors(low + (actions + 1) / 2 * (high - low))
    columns = [
        seen,
        actions,
        rewards[:, None],
        data.standardise(info["final_obs"]),
        ~ended[:, None],
    ]
    agent.imagined.copy_(torch.cat(columns, dim=1).view_as(agent.imagined))


def make_update(
    agent: Agent,
    sampler: Sampler,
    args: Args,
    generator: torch.Generator,
    envs: ModelVectorEnv | None = None,
) -> tuple[Callable[[int], dict[str, Tensor]], torch.optim.Optimizer]:
    """Return the function that makes update number `step`, and its optimiser."""
    device = sampler.data.device
    acceleration.keep_freed_memory()
    groups: list[dict[str, Any]] = [
        {"params": agent.actor.parameters()},
        {"params": agent.critics.parameters(), "lr": args.critic_learning_rate},
    ]
    optimiser = torch.optim.Adam(groups, fused=True)
    trained: list[Tensor] = [*agent.critics.parameters(), *agent.actor.parameters()]
    targets: list[Tensor] = [*agent.targets.parameters(), *agent.target_actor.parameters()]
    actor_rate = torch.zeros((), device=device)
    value_weight = torch.zeros((), device=device)
    imagined = torch.zeros_like(agent.imagined[0])
    draws = torch.zeros(args.batch_size - len(imagined), dtype=torch.int64, device=device)
    noise = torch.zeros(args.batch_size, sampler.data.action_size, device=device)

    def losses() -> tuple[Tensor, dict[str, Tensor]]:
        batch, next_actions = sampler.batch(draws)
        if len(imagined):
            pairs = zip(batch, imagined.split(agent.widths, dim=1), strict=True)
            batch = Batch(
                *(torch.cat([old, new.reshape(-1, *old.shape[1:])]) for old, new in pairs)
            )
        return total_loss(agent, batch, next_actions, noise, value_weight, args)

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
            torch._foreach_lerp_(targets, trained, args.target_rate)
        return metrics

    tuned_learn = acceleration.captured(learn, device) if args.capture else learn

    def update(step: int) -> dict[str, Tensor]:
        """What differs between steps is written into fixed tensors, outside the captured graph."""
        decay = (1 + math.cos(math.pi * (step - 1) / args.steps)) / 2 if args.actor_decay else 1
        actor_rate.fill_(args.actor_learning_rate * decay)
        value_weight.fill_(step > args.warm_up * args.steps)
        acceleration.draw(draws, DRAWS, generator)
        noise.normal_(generator=generator)
        if envs is not None and (step - 1) % REFRESH == 0:
            imagine(agent, envs, sampler.data, generator)
        imagined.copy_(agent.imagined[(step - 1) % REFRESH])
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
    if training_set.data.discrete:
        raise LeaseError("ReBRAC needs continuous actions. Use iql, cql or ppo on this data.")
    if args.control and args.model_share:
        raise LeaseError(
            "Model steps have the learned reward. With --control, pass --model-share 0."
        )
    data = TrainingData(training_set, device)
    refiner = None
    envs = None
    if args.refine:
        refiner = Refiner(
            training_set.require_build("--refine"),
            args.steps,
            seed=args.seed,
            refinement=args.refinement,
            horizon=args.horizon,
            min_confidence=args.min_confidence,
            max_uncertainty=args.max_uncertainty,
            device=str(device),
        )

    torch.manual_seed(args.seed)
    agent = Agent(data.observation_size, data.action_size, args).to(device)
    if args.from_guide and not args.control and training_set.provenance:
        layers = training_set.require_build("--from-guide").guidance_on(str(device)).policy.layers
        if [w.T.shape for w, _ in layers] == [w.shape[1:] for w in agent.actor.weights]:
            for actor in (agent.actor, agent.target_actor):
                for (w, b), weight, bias in zip(layers, actor.weights, actor.biases, strict=True):
                    weight.data[0] = data.tensor(w.T)
                    bias.data[0, 0] = data.tensor(b)
    if count := agent.imagined[..., 0].numel():
        envs = ModelVectorEnv(
            training_set.require_build("--model-share"),
            count,
            start="anywhere",
            horizon=1,
            disagreement_penalty=1.0,
            autoreset_mode=AutoresetMode.SAME_STEP,
            device=device,
            precision=args.precision,
        )
        envs.reset_tensors(seed=args.seed)
    generator = torch.Generator(device).manual_seed(int(torch.randint(2**62, ())))
    update, optimiser = make_update(agent, sampler := Sampler(data, args), args, generator, envs)
    parts = {"networks": agent, "optimiser": optimiser, **({"envs": envs} if envs else {})}

    def policy() -> Policy:
        return Policy.from_network(agent.actor, data.logs, derived=True)

    def explore(observations: np.ndarray) -> np.ndarray:
        return data.raw_actions(agent.sample(data.standardise(observations)))

    with Run(
        AGENT, args, training_set, parts=parts, generator=generator, policy=policy, refiner=refiner
    ) as run:
        sampler.set_rewards(run.rewards())
        for step in run.steps():
            if envs and refiner and (step - 1) % REFRESH == 0:
                envs.set_reward(refiner.reward)
            metrics = update(step)
            if refiner is not None and (rewards := refiner.step(step, explore)) is not None:
                sampler.set_rewards(rewards)
            run.after_update(step, metrics)
        return run.finish()


if __name__ == "__main__":
    with plain_errors():
        train(flags.parse(AGENT, PRESETS))
