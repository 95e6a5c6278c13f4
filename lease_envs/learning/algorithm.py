"""Algorithm 1 of the paper, with a cloned policy in the agent's place."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pairs import Preferences
from lease_envs.learning.cloning import clone_behaviour, fit_imitator
from lease_envs.learning.devices import CPU
from lease_envs.learning.dynamics import Dynamics, DynamicsRecord, Termination, TerminationRecord
from lease_envs.learning.dynamics_training import fit_dynamics, fit_termination
from lease_envs.learning.episodes import calibrate, horizon_of
from lease_envs.learning.refinement import Update, generate_pairs, update_reward
from lease_envs.learning.rewards.fitting import pretrain
from lease_envs.learning.rewards.reward import Reward
from lease_envs.learning.settings import Settings
from lease_envs.learning.validation import RewardResults, choose_reward
from lease_envs.learning.world import WorldModel
from lease_envs.tasks.table import Task, never_ends


@dataclass(frozen=True)
class Learned:
    dynamics: tuple[Dynamics, DynamicsRecord]
    termination: tuple[Termination | None, TerminationRecord]
    pretrained: Reward
    update: Update | None
    selected: Reward
    results: RewardResults


def lease(
    data: Transitions,
    preferences: Preferences,
    settings: Settings,
    task: Task | None = None,
    dynamics: tuple[Dynamics, DynamicsRecord] | None = None,
    device: torch.device = CPU,
) -> Learned:
    """`dynamics` is a model that has been trained on this data already."""
    # Line 2: train the transition ensemble (Eq. 4).
    model, record = dynamics or fit_dynamics(data, settings.dynamics, settings.seed, device)
    ending: tuple[Termination | None, TerminationRecord] = None, {"rule": "task"}
    if task is None:
        rng, steps = settings.stream("termination"), settings.dynamics.termination_steps
        ending = fit_termination(data, model, rng, steps)
    rule = task.robot.terminated if task else ending[0] or never_ends

    # Line 3: pretrain the reward on the labelled pairs (Eq. 3).
    pretrained = pretrain(data, labelled := preferences.segments(data), settings, str(device))

    world = WorldModel(model, pretrained, rule, data.action_low, data.action_high)
    if dynamics is None and settings.dynamics.dynamics_calibration and data.terminations.any():
        world, record = _calibrated(world, record, data, settings, device)  # Ours, not the paper's.

    generated = update = None
    if (refining := settings.refining).refinement != "fewer":
        # Lines 5 to 7: roll out unlabelled pairs in the transition model.
        rng, horizon = settings.stream("rollouts"), settings.selection.horizon
        policy = clone_behaviour(data, refining.cloning_steps, rng, device)
        generated = generate_pairs(world, data, policy, refining.generated_pairs, horizon, rng)

        # Lines 8 to 12: pseudo-label them, select (Eq. 8), and refit the reward once (Eq. 9).
        update = update_reward(pretrained, data, labelled, generated, settings, str(device))
        update.warn_if_empty()

    # Line 13, training the policy, is an agent's. `Refiner` runs lines 5 to 12 inside its loop.
    selected, results = choose_reward(
        pretrained, update, data, preferences, generated, settings, str(device)
    )
    return Learned((world.dynamics, record), ending, pretrained, update, selected, results)


def _calibrated(
    world: WorldModel,
    record: DynamicsRecord,
    data: Transitions,
    settings: Settings,
    device: torch.device,
) -> tuple[WorldModel, DynamicsRecord]:
    rng, episodes = settings.stream("calibration"), np.arange(len(data.episode_ends))
    imitator = fit_imitator(data, settings.refining.cloning_steps, rng, device)
    horizon = horizon_of(data, settings.max_episode_steps or int(data.episode_lengths.max()))
    scale = calibrate(world, imitator, episodes, horizon, "lengths", rng, device)
    dynamics = replace(world.dynamics, noise_scale=np.array([scale], np.float32))
    return replace(world, dynamics=dynamics), record | {"noise_scale": scale}
