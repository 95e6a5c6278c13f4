"""Training a judge: from other random weights, and another split, than the env's own model."""

from dataclasses import replace

import numpy as np
import torch

from lease_envs.data.transitions import Transitions
from lease_envs.learning.judging.episodes import calibrate, judged_length
from lease_envs.learning.judging.judge import Judge
from lease_envs.learning.policies.cloning import fit_imitator
from lease_envs.learning.settings import DynamicsSettings, Settings
from lease_envs.learning.world.dynamics import Dynamics, held_out_episodes
from lease_envs.learning.world.dynamics_training import fit_dynamics
from lease_envs.learning.world.ends import Classifier
from lease_envs.learning.world.ends_training import fit_ends
from lease_envs.learning.world.model import WorldModel

MEMBERS = 3
MAX_STEPS = 3000
MAX_HELD_OUT = 48


def judge_settings(settings: Settings) -> Settings:
    """The default training, at the sizes of the build's own model."""
    own = settings.dynamics
    usual = DynamicsSettings()
    assert own.dynamics_steps
    dynamics = replace(
        usual,
        dynamics_members=MEMBERS,
        dynamics_elites=MEMBERS,
        dynamics_depth=own.dynamics_depth,
        dynamics_width=own.dynamics_width,
        dynamics_unroll=own.dynamics_unroll,
        dynamics_batch_size=own.dynamics_batch_size,
        dynamics_steps=min(own.dynamics_steps, MAX_STEPS),
        dynamics_learning_rate=max(own.dynamics_learning_rate, usual.dynamics_learning_rate),
        termination_steps=own.termination_steps,
    )
    return replace(
        settings, seed=2**32 + settings.seed, dynamics=dynamics
    )  # No build has this seed.


def spare_members(settings: Settings) -> tuple[int, int] | None:
    """The size and the seed of the judge's ensemble, if it can share a pass with the build's."""
    judges = judge_settings(settings)
    alike = replace(settings.dynamics, dynamics_members=MEMBERS, dynamics_elites=MEMBERS)
    return (MEMBERS, judges.seed) if alike == judges.dynamics else None


def fit_judge(
    data: Transitions,
    world: WorldModel,
    settings: Settings,
    device: torch.device,
    spare: Dynamics | None = None,
) -> Judge:
    """`world` gives the reward and the task's rule, and `settings` come from `judge_settings`.
    `spare` are its members, if the build has trained them."""
    rng = settings.stream("judge")
    members = spare or fit_dynamics(data, settings.dynamics, settings.seed, device).dynamics
    world = replace(world, dynamics=members)
    if isinstance(world.ends.rule, Classifier):
        world = replace(
            world, ends=fit_ends(data, world, settings.dynamics.termination_steps, rng)[0]
        )
    held_out = held_out_episodes(data, settings.stream("dynamics"))
    assert settings.refining.cloning_steps
    imitator = fit_imitator(data, 2 * settings.refining.cloning_steps, rng, device)
    length = judged_length(data, world.ends.longest)
    scale = calibrate(
        replace(world, fixed_elites=True),
        imitator,
        np.setdiff1d(np.arange(len(data.episode_ends)), held_out),
        length=length,
        by="returns",
        rng=rng,
        device=device,
    )
    dynamics = replace(world.dynamics, noise_scale=np.array([scale], np.float32))
    return Judge(
        world=replace(world, dynamics=dynamics),
        imitator=imitator,
        held_out=rng.permutation(held_out)[:MAX_HELD_OUT],
        length=length,
    )
