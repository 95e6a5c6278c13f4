"""Proximal policy optimisation (Schulman et al., 2017) inside a build's guided env.

    python -m lease_agents.ppo --env-id LEASE-hopper-medium

This is residual RL: the actor learns a bounded correction to a clone of the good episodes, in
hundreds of model rollouts at once. docs/agents.md describes the metrics.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from annotated_types import Interval
from gymnasium.vector import AutoresetMode
from torch import Tensor, nn

from lease_agents import acceleration, flags
from lease_agents.data import TrainingData
from lease_agents.results import Result
from lease_agents.run import Run
from lease_envs import (
    Build,
    Count,
    ModelVectorEnv,
    Policy,
    Positive,
    Refiner,
    Reward,
    RunFolder,
    Seed,
    Share,
    TrainingSet,
    Weight,
    choose_device,
    hidden_type,
    load_training_set,
    plain_errors,
)

AGENT = "ppo"


@dataclass(frozen=True)
class Args:
    """Train PPO in the learned model. It never steps a real env."""

    env_id: str | None = None
    """The LEASE env to train in. A task is built on first use."""
    dataset_id: str | None = None
    """A build's Minari dataset, to train in that build's env. Pass it in place of --env-id."""
    preset: Literal["auto", "fast", "bold", "careful"] = "auto"
    """The settings that other flags override. Bold trusts the model, which suits robots that
    cannot fall. Careful keeps to where its members agree, which suits those that can. Auto is
    careful where logged episodes terminate, and fast elsewhere."""
    seed: Seed = 0
    """Seeds the networks, the batches and the evaluation episodes."""
    steps: Count = 120
    """How many rounds to make. A round collects rollouts in the model and then learns from them."""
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
    control: Literal["constant"] | None = None
    """Give every step the same reward, to see what the labels add to merely staying in the data."""

    reach: Positive = 4.0
    """How far the actor may correct the guide, in standard deviations of the guide's action
    residuals."""
    episode_steps: Count = 100
    """How many steps an imagined episode has at most."""
    disagreement_penalty: Weight = 0.3
    """How quickly the reward shrinks where the model's members disagree."""
    reward_caution: Weight = 0.0
    """Lower the reward by this many of its posterior standard deviations."""
    noise: Weight = 1.3
    """Multiplies the model's noise. More makes the policy more robust, up to a point."""
    model_spread: Weight = 1.5
    """Domain randomisation: how far each episode's model lies from the elites' mean, in their
    standard deviations."""
    margin: Weight = 0.4
    """How far to keep from failing states, in standard deviations of the readings."""

    num_envs: Count = 512
    """How many episodes are imagined at once."""
    rollout_steps: Count = 32
    """How many steps each of them takes in a round."""
    epochs: Count = 3
    """How many passes a round makes over its steps."""
    batch_size: Count = 2048
    """How many steps a batch holds."""
    hidden_layers: Count = 2
    """How many hidden layers the actor and the critic have."""
    hidden_units: Count = 128
    """How many units each hidden layer has."""
    learning_rate: Positive = 1e-3
    """Adam's learning rate. It falls linearly to 0."""
    discount: Share = 0.99
    """The discount factor (gamma)."""
    trace_decay: Share = 0.95
    """The lambda of generalised advantage estimation."""
    clip_range: Positive = 0.2
    """PPO's clipping range for the probability ratio (epsilon)."""
    exploration: Positive = 0.5
    """The standard deviation of the sampled corrections at the start of training."""
    final_exploration: Positive = 0.2
    """Their standard deviation at the end. It is small, since the saved policy acts without
    noise."""

    eval_env_id: str | None = None
    """A Gymnasium env to evaluate in, in place of the dataset's simulator."""
    eval_every: Count = 50
    """Rounds between evaluations. The last step is always evaluated."""
    eval_episodes: Annotated[int, Interval(ge=0, le=1000)] = 10
    """Episodes in an evaluation. 0 turns evaluation off."""
    final_evaluations: Count = 1
    """The final score is the mean of this many last evaluations."""
    log_every: Count = 5
    """Rounds between records in TensorBoard."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project."""
    run_folder: Path | None = None
    """Where logs, checkpoint, policy and result go. By default a new folder under runs/."""
    checkpoint_every: Count = 10
    """Rounds between checkpoints."""
    stop_after: Count | None = None
    """Save and stop after this step, to resume later."""
    resume: Path | None = None
    """Continue the run in this folder, with its settings."""
    device: str | None = None
    """The torch device to train on. By default CUDA where present, else the CPU."""
    precision: Literal["auto", "float32"] = "auto"
    """Auto takes TF32 products on CUDA, and bfloat16 hidden layers on CPUs that have it."""
    compile: Literal["auto", "on", "off"] = "auto"
    """Auto uses torch.compile on CUDA, and on the CPU for 50,000 batches or more."""
    capture: bool = True
    """On CUDA, launch each update as one captured graph."""


PRESETS = {
    "auto": Args(),
    "fast": Args(preset="fast"),
    "bold": Args(
        preset="bold",
        steps=280,
        disagreement_penalty=1.0,
        noise=0.5,
        model_spread=0.0,
        margin=0.0,
        rollout_steps=16,
        batch_size=1024,
        learning_rate=3e-3,
        trace_decay=0.9,
    ),
    "careful": Args(
        preset="careful",
        steps=200,
        reach=5.0,
        disagreement_penalty=4.0,
        model_spread=0.7,
        rollout_steps=16,
        batch_size=1024,
        learning_rate=3e-3,
        trace_decay=0.9,
    ),
}
"""The settings of each preset, by name."""


def with_preset(args: Args, build: Build) -> Args:
    """Resolve the preset `auto`. The chosen preset sets every setting left at its default, except
    `steps`."""
    if args.preset != "auto":
        return args
    name = "fast" if build.ending.reason == "none" else "careful"
    if args.resume is not None:
        name = RunFolder(args.resume).read_checkpoint(AGENT)["settings"]["preset"]
    left = [
        key for key, value in vars(args).items() if value == getattr(Args, key) and key != "steps"
    ]
    return replace(args, **{key: getattr(PRESETS[name], key) for key in left})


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
        """[N, inputs] to [members, N, outputs]."""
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
    """The actor, which gives a correction in [-1, 1], and the critic. Both take standardised
    features."""

    deviation: Tensor

    def __init__(
        self, observations: int, actions: int, args: Args, mean_reward: float = 0.0
    ) -> None:
        super().__init__()
        self.actor = EnsembleMLP(1, observations, actions, args)
        self.critic = EnsembleMLP(1, observations, 1, args)
        # The critic learns the value relative to earning the logs' mean reward for ever.
        horizon = 1 / max(1 - args.discount, 1e-3)
        self.baseline = mean_reward * horizon
        self.unit = 0.1 * horizon
        self.register_buffer("deviation", torch.tensor(args.exploration))
        with torch.no_grad():  # Training starts from the clone itself.
            self.actor.weights[-1].zero_(), self.actor.biases[-1].zero_()

    def value(self, observations: Tensor) -> Tensor:
        return self.critic(observations)[0, :, 0] * self.unit + self.baseline


class Batch(NamedTuple):
    observations: Tensor
    corrections: Tensor
    log_densities: Tensor
    advantages: Tensor
    returns: Tensor


def log_density(corrections: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """Return a Gaussian's log-density without its constant, which cancels in a ratio."""
    return -0.5 * ((corrections - mean) / deviation).square().sum(-1)


def advantages_of(errors: Tensor, ended: Tensor, decay: float) -> Tensor:
    """Compute generalised advantage estimates from TD errors and episode ends [T, N]."""
    advantages = torch.empty_like(errors)
    ahead = torch.zeros_like(errors[0])
    for t in reversed(range(len(errors))):
        advantages[t] = ahead = errors[t] + decay * ~ended[t] * ahead
    return advantages


def total_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    mean = agent.actor(batch.observations)[0]
    ratio = (log_density(batch.corrections, mean, agent.deviation) - batch.log_densities).exp()
    held = ratio.clamp(1 - args.clip_range, 1 + args.clip_range)
    losses = {
        "actor_loss": -torch.minimum(ratio * batch.advantages, held * batch.advantages).mean(),
        "bound_loss": (mean.abs() - 1).relu().square().sum(-1).mean(),
        "critic_loss": ((agent.value(batch.observations) - batch.returns) / agent.unit)
        .square()
        .mean(),
    }
    metrics = {name: value.detach() for name, value in losses.items()}
    return torch.stack([*losses.values()]).sum(), metrics


@torch.no_grad()
def gather(
    agent: Agent, envs: ModelVectorEnv, data: TrainingData, args: Args, generator: torch.Generator
) -> tuple[Batch, dict[str, Tensor]]:
    """Collect one round of model steps, and its metrics."""
    assert envs.guide is not None  # The saved policy standardises as its guide does.
    inputs = envs.guide.convert(data.tensor).inputs
    states = envs.state_dict()["states"]
    steps = []
    for _ in range(args.rollout_steps):
        mean = agent.actor(seen := inputs(states))[0]
        noise = torch.randn(mean.shape, generator=generator, device=mean.device)
        corrections = mean + agent.deviation * noise
        states, rewards, terminated, truncated, info = envs.step_tensors(corrections)
        steps.append((seen, corrections, mean, rewards, terminated, truncated, info["final_obs"]))
    seen, corrections, mean, rewards, terminated, truncated, reached = map(
        torch.stack, zip(*steps, strict=True)
    )
    values = agent.value(seen.flatten(0, 1)).view_as(rewards)
    following = agent.value(inputs(reached.flatten(0, 1))).view_as(rewards)
    errors = rewards + args.discount * ~terminated * following - values
    advantages = advantages_of(errors, terminated | truncated, args.discount * args.trace_decay)
    standardised = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    densities = log_density(corrections, mean, agent.deviation)
    columns = (seen, corrections, densities, standardised, values + advantages)
    metrics = {"reward": rewards.mean(), "terminations": terminated.float().mean()}
    return Batch(*(column.flatten(0, 1) for column in columns)), metrics


def make_update(
    agent: Agent, envs: ModelVectorEnv, data: TrainingData, args: Args, generator: torch.Generator
) -> tuple[Callable[[int], dict[str, Tensor]], torch.optim.Optimizer]:
    """Return the function that makes round number `step`, and its optimiser."""
    device = data.device
    count = args.num_envs * args.rollout_steps
    acceleration.keep_freed_memory()
    optimiser = torch.optim.Adam(agent.parameters(), fused=True)
    size = min(args.batch_size, count)
    rate = torch.zeros((), device=device)
    widths = ((data.observation_size,), (data.action_size,), (), (), ())
    batch = Batch(*(torch.zeros(size, *width, device=device) for width in widths))

    def losses() -> tuple[Tensor, dict[str, Tensor]]:
        return total_loss(agent, batch, args)

    batches = args.steps * args.epochs * (count // size)
    tuned_losses = acceleration.compiled(losses, args.compile, batches, device)
    take_step = acceleration.stepper(optimiser, device)

    def learn() -> dict[str, Tensor]:
        optimiser.zero_grad()
        loss, metrics = tuned_losses()
        loss.backward()
        optimiser.param_groups[0]["lr"] = rate
        take_step()
        return metrics

    tuned_learn = acceleration.captured(learn, device) if args.capture else learn

    def update(step: int) -> dict[str, Tensor]:
        left = 1 - (step - 1) / args.steps
        rate.fill_(args.learning_rate * left)
        agent.deviation.fill_(left * args.exploration + (1 - left) * args.final_exploration)
        with acceleration.matrix_products(args.precision, device):
            gathered, metrics = gather(agent, envs, data, args, generator)
            for _ in range(args.epochs):
                order = torch.randperm(count, generator=generator, device=device)
                for rows in order[: count // size * size].view(-1, size):
                    for column, source in zip(batch, gathered, strict=True):
                        torch.index_select(source, 0, rows, out=column)
                    metrics |= tuned_learn()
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
    build = training_set.require_build("PPO")
    args = with_preset(args, build)
    data = TrainingData(training_set, device)
    refiner = None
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

    envs = ModelVectorEnv(
        build,
        args.num_envs,
        guided=True,
        standardise=False,
        reach=args.reach,
        correction_penalty=0.0,
        horizon=args.episode_steps,
        disagreement_penalty=args.disagreement_penalty,
        noise=args.noise,
        model_spread=args.model_spread,
        margin=args.margin,
        max_episode_steps=-1,
        autoreset_mode=AutoresetMode.SAME_STEP,
        device=device,
        precision=args.precision,
    )
    envs.reset_tensors(seed=args.seed)
    guide: Any = envs.guide

    torch.manual_seed(args.seed)
    mean_reward = {"negative": -1.0, "centred": 0.0}.get(str(training_set.transform), 1.0)
    agent = Agent(data.observation_size, data.action_size, args, mean_reward).to(device)
    generator = torch.Generator(device).manual_seed(int(torch.randint(2**62, ())))
    update, optimiser = make_update(agent, envs, data, args, generator)
    parts = {"networks": agent, "optimiser": optimiser, "envs": envs}

    def policy() -> Policy:
        return guide.with_correction(agent.actor, build.states)

    def explore(observations: np.ndarray) -> np.ndarray:
        seen = data.tensor(guide.inputs(observations))
        mean = agent.actor(seen)[0]
        return guide(observations, (mean + agent.deviation * torch.randn_like(mean)).cpu().numpy())

    def pay(reward: Reward) -> None:
        if args.control:
            reward = replace(reward, scale=0.0, offset=float(training_set.rewards(args.control)[0]))
        envs.set_reward(reward.lowered(args.reward_caution))

    with Run(
        AGENT, args, training_set, parts=parts, generator=generator, policy=policy, refiner=refiner
    ) as run:
        pay(refiner.reward if refiner else build.reward)
        for step in run.steps():
            metrics = update(step)
            if refiner is not None and refiner.step(step, explore) is not None:
                pay(refiner.reward)
            run.after_update(step, metrics)
        return run.finish()


if __name__ == "__main__":
    with plain_errors():
        train(flags.parse(AGENT, PRESETS))
