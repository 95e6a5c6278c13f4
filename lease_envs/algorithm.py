"""Algorithm 1 of the paper, in the paper's order, with a clone of the logs in the agent's place."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from lease_envs.base.devices import CPU
from lease_envs.data.features import Features
from lease_envs.data.stepping import Stepper
from lease_envs.data.transitions import Act, Transitions
from lease_envs.dynamics.ensemble import Dynamics, DynamicsRecord, Fitted
from lease_envs.dynamics.termination import Ends, TerminationRecord
from lease_envs.dynamics.termination_training import fit_ends
from lease_envs.dynamics.training import fit_dynamics
from lease_envs.dynamics.world_model import WorldModel
from lease_envs.evaluation.judge import evaluation_ensemble_plan
from lease_envs.evaluation.rollouts import calibrate, judged_length
from lease_envs.feedback.imagined import NO_IMAGINED, ImaginedLabels
from lease_envs.feedback.preferences import Preferences, SegmentPairs
from lease_envs.policies.cloning import fit_imitator
from lease_envs.rewards.cross_validation import RewardResults, cross_validate, validation_results
from lease_envs.rewards.endings import TRANSFORMS, Ending, find_ending
from lease_envs.rewards.fitting import pretrain
from lease_envs.rewards.refinement import (
    Update,
    unlabelled,
    update_reward,
)
from lease_envs.rewards.reward import Reward
from lease_envs.settings import Settings
from lease_envs.tasks.table import Task


@dataclass(frozen=True, kw_only=True)
class Learned:
    """Everything that a build learns."""

    world: WorldModel
    """The world model, with the reward that is in use."""
    settings: Settings
    """The settings, with the reward's transform filled in."""
    ending: Ending
    pretrained: Reward
    update: Update | None
    dynamics_record: DynamicsRecord
    evaluation_ensemble: Dynamics | None
    """The judge's transition ensemble."""
    termination_record: TerminationRecord
    results: RewardResults


def lease(
    data: Transitions,
    preferences: Preferences,
    settings: Settings,
    *,
    features: Features,
    imagined: ImaginedLabels = NO_IMAGINED,
    task: Task | None = None,
    trained: Fitted | None = None,
    with_judge: bool = True,
    device: torch.device = CPU,
) -> Learned:
    """Learn the transition model, the reward and the termination rule.

    `data` must have its history, and `features` are the reward's inputs. `trained` is a transition
    model of this very data, to be used in place of a new one. Unless `with_judge` is set, the
    judge's model is left for its first use.
    """
    longest = settings.max_episode_steps
    assert longest is not None

    # Line 2: train the transition ensemble (Eq. 4). The judge's trains in the same pass.
    dynamics, record, evaluation_ensemble = trained or fit_dynamics(
        data,
        settings.dynamics,
        settings.seed,
        device,
        evaluation_ensemble_plan(settings, data.channels) if with_judge else None,
    )

    # Line 3: pretrain the reward on the labelled pairs (Eq. 3).
    labelled = imagined.after(preferences.segments(data), data)
    pretrained = pretrain(data, labelled, settings, features, str(device))

    # Our addition: the reason for terminations gives the reward its sign, and a rule predicts them.
    ending = find_ending(data, pretrained, preferences, settings.reward.reward_transform)
    settings = settings.filled(reward_transform=TRANSFORMS[ending.reason])
    pretrained = pretrained.transformed(data, settings.reward.reward_transform)
    world = WorldModel(
        stepper=Stepper.of(data),
        dynamics=dynamics,
        reward=pretrained,
        ends=Ends(Features.of_readings(data.channels), reason=ending.reason, longest=longest),
        action_low=data.action_low,
        action_high=data.action_high,
    ).with_dynamics(dynamics, data)
    termination: TerminationRecord = {"rule": "task"}
    if task is None:
        steps = settings.dynamics.termination_steps
        ends, termination = fit_ends(data, world, steps, settings.stream("termination"))
    else:
        ends = replace(world.ends, rule=task.robot.terminated)
    world = replace(world, ends=ends)

    # Our addition: scale the model's noise until a clone's episodes are as long as the logged ones.
    refining = settings.refining
    calibrates = (
        settings.dynamics.dynamics_calibration
        and data.terminations.any()
        and dynamics.noise_scale is None
        and dynamics.replays is None
    )
    rng = settings.stream("calibration")
    refines = settings.reward.model == "paper" and refining.refinement not in (None, "fewer")
    if calibrates or refines:
        assert refining.cloning_steps
        imitator = fit_imitator(data, refining.cloning_steps, rng, device)
    if calibrates:
        episodes = np.arange(len(data.episode_ends))
        length = judged_length(data, ends.longest)
        scale = calibrate(
            world, imitator, episodes, length=length, by="lengths", rng=rng, device=device
        )
        world = replace(
            world, dynamics=replace(dynamics, noise_scale=np.array([scale], np.float32))
        )
        record = record | {"noise_scale": scale}

    update = None
    if refines:
        # Lines 5 to 7: roll out unlabelled pairs in the transition model.
        rng = settings.stream("rollouts")
        starts = rng.integers(len(data), size=2 * refining.generated_pairs)
        styles = data.episode_of_row[starts]
        generated = generate_pairs(
            world,
            data,
            lambda observations: imitator(observations, styles, rng),
            starts=starts,
            horizon=settings.selection.horizon,
            rng=rng,
        )

        # Lines 8 to 12: pseudo-label them, select (Eq. 8), and refit the reward once (Eq. 9).
        update = update_reward(
            pretrained,
            data=data,
            labelled=labelled,
            generated=generated,
            settings=settings,
            device=str(device),
        )
        update.warn_if_empty()

    # Line 13, training the policy, is an agent's. `Refiner` runs lines 5 to 12 inside its loop.
    selected = update.reward if update else pretrained

    # Our addition: cross-validate the reward on the labels.
    validation = cross_validate(
        data,
        preferences,
        features=features,
        settings=settings,
        imagined=imagined,
        device=str(device),
    )
    results = validation_results(validation, data, preferences, update)
    return Learned(
        world=replace(world, reward=selected),
        settings=settings,
        ending=ending,
        pretrained=pretrained,
        update=update,
        dynamics_record=record,
        evaluation_ensemble=evaluation_ensemble,
        termination_record=termination,
        results=results,
    )


def generate_pairs(
    world: WorldModel,
    data: Transitions,
    act: Act,
    *,
    starts: np.ndarray,
    horizon: int,
    rng: np.random.Generator,
) -> SegmentPairs:
    """Roll out from the logged rows `starts`, and pair the first half with the second.

    A pair is dropped if either rollout terminates or leaves the model's bounds.
    """
    count = len(starts) // 2
    found = world.rollout(data.observations[starts], act, horizon, rng, starts)
    kept = (found.in_bounds & ~found.terminations).reshape(2, count, horizon).all(axis=(0, 2))
    inputs = np.concatenate([found.observations[:, :-1], found.actions], axis=-1)
    first, second = inputs.reshape(2, count, horizon, -1)[:, kept]
    return unlabelled(first, second)
