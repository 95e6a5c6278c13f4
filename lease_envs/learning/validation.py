"""Cross-validating a reward on its labels, and measuring it on held-out ones."""

from typing import NamedTuple, Required

import numpy as np
from typing_extensions import TypedDict

from lease_envs.base.console import progress
from lease_envs.base.errors import warn
from lease_envs.data.features import Features
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.imagined import NO_IMAGINED, ImaginedLabels
from lease_envs.feedback.pairs import Preferences, SegmentPairs
from lease_envs.learning.refinement import (
    RefinementRecord,
    Update,
    label_and_select,
    update_reward,
)
from lease_envs.learning.rewards import folds, trust
from lease_envs.learning.rewards.fitting import pretrain
from lease_envs.learning.rewards.reward import Reward
from lease_envs.learning.rewards.trust import accuracy, correlation, log_loss
from lease_envs.learning.settings import Settings


class HeldOut(TypedDict):
    """The first two are by reward: `pretrained`, `refined` and `selected`."""

    accuracy: dict[str, float | None]
    log_loss: dict[str, float]
    pseudo_label_accuracy: float | None


class RewardResults(TypedDict, total=False):
    refinement: Required[RefinementRecord]
    cross_validation: Required[dict[str, trust.Score]]
    suspected_mistakes: list[trust.Suspect]
    suspected_grades: list[trust.SuspectGrade]
    main_inputs: list[trust.InputShare]
    held_out: HeldOut
    true_reward_correlation: dict[str, float | None]


class CrossValidation(NamedTuple):
    scores: dict[str, trust.Score]
    """Of the `pretrained` reward, and of the `refined` one if there are generated pairs. Empty if
    the labels cannot be split."""
    probabilities: np.ndarray
    """[2, Q]: of each comparison, under the pretrained rewards that were fitted without its first
    clip's episode, and without its second's. NaN where nothing was left to fit."""


def cross_validate(
    data: Transitions,
    preferences: Preferences,
    *,
    features: Features,
    generated: SegmentPairs | None,
    settings: Settings,
    imagined: ImaginedLabels = NO_IMAGINED,
    device: str = "cpu",
) -> CrossValidation:
    """A fold's rewards are fitted to the labels that touch none of its episodes. The `imagined`
    ones are all of one policy, and so predict each other too easily: they only train."""
    labelled = preferences.segments(data)
    first, second, labels = preferences.comparisons()
    units = folds.clip_units(preferences, data)
    dealt = folds.deal(preferences, units, settings.reward.folds, settings.stream("folds"))
    sides = np.stack([dealt[0, first], dealt[1, second]])
    clear = np.full(sides.shape, np.nan)
    answers: dict[str, np.ndarray] = {}
    usable = [f for f in np.unique(dealt) if preferences[(dealt != f).all(axis=0)].informative]
    for fold in progress(usable, "Cross-validation", "fold") if usable else ():
        train = imagined.after(labelled[(dealt != fold).all(axis=0)], data)
        rewards = {"pretrained": (reward := pretrain(data, train, settings, features, device))}
        if generated is not None:
            rewards["refined"] = update_reward(
                reward, data=data, labelled=train, generated=generated, settings=settings
            ).reward
        for which, reward in rewards.items():
            probabilities = reward.probabilities(labelled)
            said = trust.with_mistakes(probabilities, reward.mistake_rate)
            answers[which] = np.where(sides == fold, said, answers.get(which, np.nan))
            if which == "pretrained":
                clear = np.where(sides == fold, probabilities, clear)
    ends = np.stack([units[0, first], units[1, second]])
    apart = sides[0] == sides[1]
    scores = {
        which: trust.cross_validation_record((np.fmin(*p) + np.fmax(*p)) / 2, labels, ends, apart)
        for which, p in answers.items()
        if not np.isnan(p).all()
    }
    if scores and apart.sum() < folds.ENOUGH_TESTS:
        said = (np.fmin(*answers["pretrained"]) + np.fmax(*answers["pretrained"])) / 2
        for held in folds.further_folds(units, dealt[0] != dealt[1]):
            train = labelled[~held[units].any(axis=0)]
            if train.informative:
                reward = pretrain(data, imagined.after(train, data), settings, features, device)
                fresh = held[ends].all(axis=0) & ~apart
                said[fresh] = trust.with_mistakes(
                    reward.probabilities(labelled), reward.mistake_rate
                )[fresh]
                apart |= fresh
        wider = trust.cross_validation_record(said, labels, ends, apart)
        # The loss stays that of the first folds, on which the refined reward is scored too.
        scores["pretrained"] = wider | {"log_loss": scores["pretrained"]["log_loss"]}
    return CrossValidation(scores, clear)


def choose_reward(
    pretrained: Reward,
    update: Update | None,
    *,
    data: Transitions,
    preferences: Preferences,
    generated: SegmentPairs | None,
    settings: Settings,
    imagined: ImaginedLabels = NO_IMAGINED,
    device: str = "cpu",
) -> tuple[Reward, RewardResults]:
    """The updated reward, unless cross-validation finds it worse than the pretrained one."""
    record = RefinementRecord(pairs_made=0, pairs_dropped=0, pairs_kept=0)
    record = update.record.copy() if update else record
    checked = (
        settings.refining.check_refinement
        and settings.reward.model == "bayesian"
        and record["pairs_kept"]
    )
    scores, probabilities = cross_validate(
        data,
        preferences,
        features=pretrained.features or Features.plain(data.channels),
        generated=generated if checked else None,
        settings=settings,
        imagined=imagined,
        device=device,
    )
    hurts = "refined" in scores and scores["refined"]["log_loss"] > scores["pretrained"]["log_loss"]
    selected = pretrained if update is None or hurts else update.reward
    record["selected"] = "pretrained" if selected is pretrained else "refined"
    record["rejected_by_cross_validation"] = hurts
    results: RewardResults = {"refinement": record, "cross_validation": scores}
    if scores:
        score = scores["pretrained"]
        results["suspected_mistakes"] = trust.suspected_mistakes(probabilities, preferences, data)
        if preferences.graded.any():
            results["suspected_grades"] = trust.suspected_grades(probabilities, preferences, data)
        if not score["better_than_chance"]:
            warn(
                "The labels predict each other no better than chance: cross-validated accuracy "
                f"{score['accuracy']:.2f}, 95% interval {score['interval'][0]:.2f} to "
                f"{score['interval'][1]:.2f}. Do not trust this reward. Give more labels; if they "
                "are consistent, the logs may lack a channel that you judge by."
            )
    return selected, results


def measure(
    results: RewardResults,
    rewards: dict[str, Reward],
    data: Transitions,
    test: Preferences,
    settings: Settings,
) -> RewardResults:
    """`results` with the scores of `rewards` added. Nothing is chosen by them."""
    results = results.copy()
    results["main_inputs"] = trust.main_inputs(rewards["selected"], data, settings.stream("inputs"))
    if len(labels := test.comparisons().labels):
        pairs = test.segments(data)
        probabilities = {which: reward.probabilities(pairs) for which, reward in rewards.items()}
        _, kept = label_and_select(rewards["pretrained"], pairs, settings)
        results["held_out"] = {
            "accuracy": {k: accuracy(p, labels) for k, p in probabilities.items()},
            "log_loss": {k: log_loss(p, labels) for k, p in probabilities.items()},
            "pseudo_label_accuracy": accuracy(probabilities["pretrained"][kept], labels[kept]),
        }
    if data.rewards is not None:
        results["true_reward_correlation"] = {
            which: correlation(reward, data, data.rewards) for which, reward in rewards.items()
        }
    return results
