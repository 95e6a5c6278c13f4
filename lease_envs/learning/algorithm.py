"""The part of a build that learns the reward, refines it, and measures it."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from lease_envs.base.errors import LeaseWarning
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pairs import Preferences, SegmentPairs
from lease_envs.learning.cloning import clone_behaviour
from lease_envs.learning.refinement import Update, generate_pairs, label_and_select, update_reward
from lease_envs.learning.rewards import trust
from lease_envs.learning.rewards.fitting import pretrain
from lease_envs.learning.rewards.reward import Reward
from lease_envs.learning.rewards.trust import accuracy, correlation, log_loss
from lease_envs.learning.settings import Settings
from lease_envs.learning.world import WorldModel


@dataclass(frozen=True)
class Refined:
    selected: Reward
    update: Update | None
    """None where no pairs were generated."""
    results: dict[str, Any]


def cloned_rollouts(world: WorldModel, data: Transitions, settings: Settings) -> SegmentPairs:
    rng = settings.stream("rollouts")
    policy, horizon = clone_behaviour(data, settings.cloning_steps, rng), settings.selection.horizon
    return generate_pairs(world, data, policy, settings.generated_pairs, horizon, rng)


def out_of_fold(
    data: Transitions, labelled: SegmentPairs, generated: SegmentPairs | None, settings: Settings
) -> dict[str, np.ndarray]:
    """Each label's probability under rewards fitted without it: the `pretrained` one, and the
    `refined` one if there are generated pairs. Empty if the labels cannot be split."""
    found: dict[str, np.ndarray] = {}
    masks = list(trust.folds(labelled.labels, settings.folds, settings.stream("folds")))
    for held_out in tqdm(masks, "Cross-validation", unit="fold", mininterval=1) if masks else ():
        train = labelled[~held_out]
        rewards = {"pretrained": (reward := pretrain(data, train, settings))}
        if generated is not None:
            rewards["refined"] = update_reward(reward, data, train, generated, settings).reward
        for which, reward in rewards.items():
            probabilities = found.setdefault(which, np.empty(len(labelled)))
            probabilities[held_out] = reward.probabilities(labelled[held_out])
    return found


def refine(
    pretrained: Reward,
    data: Transitions,
    preferences: Preferences,
    generated: SegmentPairs | None,
    settings: Settings,
) -> Refined:
    """Update the reward from `generated`, and choose between it and the pretrained one."""
    labelled, update = preferences.segments(data), None
    record: dict[str, Any] = {"pairs_made": 0, "pairs_dropped": 0, "pairs_kept": 0}
    if generated is not None:
        update = update_reward(pretrained, data, labelled, generated, settings)
        update.warn_if_empty()
        record = dict(update.record)
    checked = settings.check_refinement and settings.model == "bayesian" and record["pairs_kept"]
    probabilities = out_of_fold(data, labelled, generated if checked else None, settings)
    scores = {
        k: trust.cross_validation_record(p, labelled.labels) for k, p in probabilities.items()
    }
    hurts = "refined" in scores and scores["refined"]["log_loss"] > scores["pretrained"]["log_loss"]
    selected = pretrained if update is None or hurts else update.reward
    record["selected"] = "pretrained" if selected is pretrained else "refined"
    record["rejected_by_cross_validation"] = hurts
    results: dict[str, Any] = {"refinement": record, "cross_validation": scores}
    if scores:
        score = scores["pretrained"]
        results["suspected_mistakes"] = trust.suspected_mistakes(
            probabilities["pretrained"], preferences, data
        )
        if not score["better_than_chance"]:
            warnings.warn(
                "The labels predict each other no better than chance: cross-validated accuracy "
                f"{score['accuracy']:.2f}, 95% interval {score['interval'][0]:.2f} to "
                f"{score['interval'][1]:.2f}. Do not trust this reward. Give more labels, or check "
                "that they follow one rule which the observations can show.",
                LeaseWarning,
                stacklevel=2,
            )
    return Refined(selected, update, results)


def measure(
    rewards: dict[str, Reward], data: Transitions, test: Preferences, settings: Settings
) -> dict[str, Any]:
    """Score the `pretrained`, `refined` and `selected` rewards. Nothing is chosen by this."""
    selected = rewards["selected"]
    results: dict[str, Any] = {
        "main_inputs": trust.main_inputs(selected, data, settings.stream("inputs"))
    }
    if len(test):
        pairs = test.segments(data)
        probabilities = {which: reward.probabilities(pairs) for which, reward in rewards.items()}
        _, kept = label_and_select(rewards["pretrained"], pairs, settings)
        results["held_out"] = {
            "accuracy": {k: accuracy(p, test.labels) for k, p in probabilities.items()},
            "log_loss": {k: log_loss(p, test.labels) for k, p in probabilities.items()},
            "pseudo_label_accuracy": accuracy(probabilities["pretrained"][kept], test.labels[kept]),
        }
    if data.rewards is not None:
        results["true_reward_correlation"] = {
            which: correlation(reward, data, data.rewards) for which, reward in rewards.items()
        }
    return results
