"""Algorithm 1 of the paper, with a cloned policy in the agent's place."""

from dataclasses import dataclass

from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pairs import Preferences
from lease_envs.learning.cloning import clone_behaviour
from lease_envs.learning.dynamics import Dynamics, DynamicsRecord, Termination, TerminationRecord
from lease_envs.learning.dynamics_training import fit_dynamics, fit_termination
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
) -> Learned:
    """`dynamics` is a model that has been trained on this data already."""
    # Line 2: train the transition ensemble (Eq. 4).
    dynamics = dynamics or fit_dynamics(data, settings.dynamics, settings.seed)
    ending: tuple[Termination | None, TerminationRecord] = None, {"rule": "task"}
    ending = ending if task else fit_termination(data, dynamics[0], settings.stream("termination"))
    rule = task.robot.terminated if task else ending[0] or never_ends

    # Line 3: pretrain the reward on the labelled pairs (Eq. 3).
    pretrained = pretrain(data, labelled := preferences.segments(data), settings)

    generated = update = None
    if (refining := settings.refining).refinement != "fewer":
        # Lines 5 to 7: roll out unlabelled pairs in the transition model.
        world = WorldModel(dynamics[0], pretrained, rule, data.action_low, data.action_high)
        rng, horizon = settings.stream("rollouts"), settings.selection.horizon
        policy = clone_behaviour(data, refining.cloning_steps, rng)
        generated = generate_pairs(world, data, policy, refining.generated_pairs, horizon, rng)

        # Lines 8 to 12: pseudo-label them, select (Eq. 8), and refit the reward once (Eq. 9).
        update = update_reward(pretrained, data, labelled, generated, settings)
        update.warn_if_empty()

    # Line 13, training the policy, is an agent's. `Refiner` runs lines 5 to 12 inside its loop.
    selected, results = choose_reward(pretrained, update, data, preferences, generated, settings)
    return Learned(dynamics, ending, pretrained, update, selected, results)
