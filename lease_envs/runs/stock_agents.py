"""Converting a stable-baselines3 agent from the guided env to a stored policy."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch

from lease_envs.base.errors import LeaseError, warn
from lease_envs.builds.build import Build
from lease_envs.builds.making import load_or_build
from lease_envs.policies.networks import ACTIVATIONS, Layers
from lease_envs.policies.policy import Policy
from lease_envs.runs.evaluation import evaluate, evaluator
from lease_envs.runs.policy_adapters import adapt_policy, guide_of, is_standardised

SHARES = (0.0, 0.25, 0.5, 1.0)
"""The shares of an agent's corrections that are compared, from the guide alone to all of them."""
SELECTION_SEED = 1
"""It seeds the rollouts by which a share is chosen. The verdict comes from others."""
PROBES = 256
TOLERANCE = 1e-3
"""The copy may differ from the agent by this share of an action's range."""


def _actor_layers(policy: Any) -> Layers:
    """List the linear layers that lead from an observation to the deterministic action."""
    if hasattr(policy, "actor"):
        parts = [getattr(policy.actor, name, None) for name in ("latent_pi", "mu")]
    else:
        parts = [policy.mlp_extractor.policy_net, policy.action_net]
    modules = (module for part in parts if part is not None for module in part.modules())
    linear = (module for module in modules if isinstance(module, torch.nn.Linear))
    return [(m.weight.numpy(force=True).copy(), m.bias.numpy(force=True).copy()) for m in linear]


def _copies(agent: Any, guide: Policy) -> Iterator[Policy]:
    """Yield the guide with the agent's layers, under each activation and squashing function."""
    layers = _actor_layers(agent.policy)
    inputs = [weight.shape[1] for weight, _ in layers]
    if inputs == [*agent.observation_space.shape, *(len(bias) for _, bias in layers[:-1])]:
        weight, bias = layers[0]
        layers[0] = weight * guide.guided_scale, bias  # A stored correction takes unscaled inputs.
        for activation, squash in product(ACTIVATIONS, ("clip", "tanh")):
            yield replace(
                guide, correction=layers, correction_activation=activation, correction_squash=squash
            )


def _safest(build: Build, policy: Policy, device: str | None) -> Policy:
    """Keep as much of the agent's correction as the judge supports."""
    assert policy.reach is not None
    scaled = {f"{share:.0%}": replace(policy, reach=share * policy.reach) for share in SHARES}
    estimates = evaluator(build, seed=SELECTION_SEED, device=device)(scaled)
    kept, *others = estimates
    guide = estimates[kept]
    for share in others:
        if estimates[share].surely_beats(guide) and estimates[share].beats(estimates[kept]):
            kept = share
    if kept != others[-1]:
        warn(
            f"The policy applies {kept} of the agent's corrections to the guide, because the judge "
            "finds no more of them clearly better. Train for longer, or pass safeguard=False."
        )
    return scaled[kept]


def to_policy(
    name: str | Build, agent: Any, *, safeguard: bool = True, device: str | None = None
) -> Policy:
    """Turn a stable-baselines3 agent from a build's guided env into a policy, and judge it.

    The policy takes raw readings, keeps its own history, and needs neither torch nor the build.

    Args:
        name: The build that the agent was trained on, or its name.
        agent: A model with an `MlpPolicy`, such as PPO, A2C, SAC, TD3 or DDPG.
        safeguard: Scale the agent's corrections down, with a warning, if the judge finds that
            better. An agent that has learned nothing then gives the guide. Without it, the policy
            acts exactly as the agent does.
        device: The torch device for the judge. By default CUDA where present.

    Returns:
        The policy, for `evaluate`, `Policy.save` and `lease deploy`. Unless the judge finds it
        better than the logs, its `doubts` say so.

    Raises:
        LeaseError: If the agent is from another env, or the policy format cannot hold it.

    Examples:
        >>> from stable_baselines3 import PPO
        >>> agent = PPO("MlpPolicy", gymnasium.make("LEASE-tank-v0", guided=True))
        >>> to_policy("tank", agent, safeguard=False)({"PV": 50.0, "SP": 60.0}).shape
        (1,)
    """
    build = load_or_build(name)
    if not (hasattr(agent, "get_env") and is_standardised(agent)):
        raise LeaseError(
            "Only a stable-baselines3 agent from the guided env can be converted. Train it in "
            f'gymnasium.make("LEASE-{build.name}-v0", guided=True), without wrappers.'
        )
    observations = build.states.observations[build.states.spread_rows(PROBES)]
    expected = adapt_policy("to convert", agent, build)(observations)
    guide = guide_of(agent, build)
    assert guide is not None
    unit = 1 if build.discrete else guide.action_high - guide.action_low

    def error(copy: Policy) -> float:
        return float(np.max(abs(copy.act(observations) - expected) / unit))

    policy = min(_copies(agent, guide), key=error, default=None)
    if policy is None or not error(policy) <= TOLERANCE:
        raise LeaseError(
            "The policy format cannot hold this agent. It holds a chain of linear layers with one "
            f"activation between them: {', '.join(ACTIVATIONS)}. Train an MlpPolicy without "
            "wrappers such as VecNormalize, since the guided env standardises its observations."
        )
    policy = _safest(build, policy, device) if safeguard else policy
    estimate = evaluate(build, {"agent": policy}, device=device)["agent"]
    return replace(policy, doubts=estimate.decision.doubts)
