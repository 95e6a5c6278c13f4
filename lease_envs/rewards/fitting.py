"""Fitting either reward model to labels, and choosing its inputs."""

import math
from dataclasses import replace

import numpy as np

from lease_envs.base.arrays import moments
from lease_envs.base.errors import LeaseError
from lease_envs.data.features import Feature, Features
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.imagined import NO_IMAGINED, ImaginedLabels
from lease_envs.feedback.preferences import Preferences, SegmentPairs
from lease_envs.identify.roles import find_roles
from lease_envs.rewards import bayesian
from lease_envs.rewards.endings import TRANSFORMS, find_ending
from lease_envs.rewards.metrics import feature_shares, log_loss, with_mistakes
from lease_envs.rewards.relations import products, stated_features, with_changes, with_relations
from lease_envs.rewards.reward import NetworkModel, Reward, RewardModel
from lease_envs.settings import Settings

MIN_RELATION_SHARE = 0.05
"""A derived input is kept only if it accounts for this share of the reward's variation."""
MIN_RELATION_GAIN = 0.025
"""The derived inputs together must also lower the held-out loss by this many nats a label."""
RELATION_FOLDS = 5
RELATION_ROWS = 1_000_000
STRETCH = 1000


def fit_reward(
    data: Transitions,
    preferences: Preferences,
    seed: int = 0,
    model: str = "bayesian",
    **settings: object,
) -> Reward:
    """Learn a reward from labels alone, without a transition model or a stored build.

    Args:
        data: The logs.
        preferences: Labels on those logs, as `load_preferences` returns them.
        seed: Seeds the fit.
        model: `bayesian`, or `paper` for the paper's ensemble of networks.
        **settings: Any of the reward settings of `build`.

    Returns:
        A function from raw observations [N, O] and actions [N, A] to rewards [N].

    Raises:
        LeaseError: If the labels are of other data, or none of them prefers one clip to another.

    Examples:
        >>> built = lease_envs.load_build("tank")
        >>> reward = fit_reward(built.data, built.preferences)
        >>> bool(reward([60, 60], [50]) > reward([45, 60], [50]))
        True
    """
    resolved = Settings().updated(seed=seed, model=model, **settings).for_task(None)
    labels = preferences.on(data)
    if resolved.structure == "found":
        data = find_roles(data)
    features = choose_features(data, labels, resolved)
    states = data.with_past(features.channels.memory)
    reward = pretrain(states, labels.segments(states), resolved, features)
    if resolved.reward.reward_transform is None:
        reason = find_ending(states, reward, labels).reason
        reward = reward.transformed(states, TRANSFORMS[reason])
    return reward


def choose_features(
    data: Transitions,
    labels: Preferences,
    settings: Settings,
    imagined: ImaginedLabels = NO_IMAGINED,
) -> Features:
    """Choose the reward's inputs.

    Among many derived inputs some fit by chance, so they are kept only if they improve the held-out
    loss. If a kept input is a change over time, the returned channels have a memory of at least one
    step.
    """
    stated = stated_features(data.channels)
    if settings.structure == "stated" or settings.reward.model == "paper":
        return stated
    stated = _with_product(stated, data, imagined.after(labels.segments(data), data), settings)
    may_remember = data.channels.memory != 0 and not data.discrete and data.holds_past(1)
    data, labels = thinned(data, labels)
    states = data.with_past(int(may_remember))
    every = with_relations(states)
    every = replace(every, listed=tuple(dict.fromkeys([*stated.listed, *every.listed])))
    every = with_changes(states, every) if states.has_past else every
    pairs = imagined.after(labels.segments(states), states)
    reward = pretrain(states, pairs, settings, every)
    shares = feature_shares(reward, states, settings.stream("inputs"))
    asked = [
        feature
        for feature, share in zip(every.listed, shares, strict=True)
        if feature not in stated.listed and share > MIN_RELATION_SHARE
    ]
    if len(imagined):
        # A policy is smoother than noisy logs, and a failed check must not reward chatter.
        asked = [f for f in asked if f.kind != "travel" or not _rises_with(reward, states, f)]
    if not asked:
        return stated
    alternatives = every, replace(stated, channels=states.channels)
    with_them, without = (
        _held_out_loss(states, pairs, settings, features) for features in alternatives
    )
    if not with_them < without - MIN_RELATION_GAIN:
        return stated
    chosen = Features(data.channels, (*stated.listed, *asked))
    if chosen.needs_past and not data.channels.memory:
        return replace(chosen, channels=states.channels)
    return chosen


def _with_product(
    stated: Features, data: Transitions, pairs: SegmentPairs, settings: Settings
) -> Features:
    """Add the product that the labels weigh most, if it predicts held-out ones better.

    A product is nearly collinear with its factors, so it cannot be held to the larger gain that
    other derived inputs must show.
    """
    if not (candidates := products(data)):
        return stated
    every = replace(stated, listed=(*stated.listed, *candidates))
    reward = pretrain(data, pairs, settings, every)
    shares = feature_shares(reward, data, settings.stream("inputs"))[len(stated) :]
    if max(shares) < MIN_RELATION_SHARE:
        return stated
    chosen = replace(stated, listed=(*stated.listed, candidates[np.argmax(shares)]))
    with_it, without = (_held_out_loss(data, pairs, settings, f) for f in (chosen, stated))
    return chosen if with_it < without else stated


def thinned(
    data: Transitions, labels: Preferences, rows: int = RELATION_ROWS
) -> tuple[Transitions, Preferences]:
    """Subsample the logs to about `rows` steps, in stretches, keeping every labelled clip.

    Adding a history to all of very long logs would double a build's peak memory.
    """
    kept = np.arange(len(data)) // STRETCH % math.ceil(len(data) / rows) == 0
    labelled = np.append(labels.first, labels.second)
    kept[labelled] = True
    kept[np.maximum(labelled - 1, 0)] = True
    part = data.only(kept)
    places = np.cumsum(kept) - 1
    return part, replace(labels, first=places[labels.first], second=places[labels.second])


def _rises_with(reward: Reward, states: Transitions, feature: Feature) -> bool:
    assert reward.features is not None
    inputs = reward.model_inputs(states.inputs(states.spread_rows(2000)))
    without = inputs.copy()
    without[:, reward.features.listed.index(feature)] = 0
    return bool(reward.model.mean(inputs).mean() > reward.model.mean(without).mean())


def _held_out_loss(
    states: Transitions, pairs: SegmentPairs, settings: Settings, features: Features
) -> float:
    folds = settings.stream("relations").permutation(len(pairs)) % RELATION_FOLDS
    losses = []
    for fold in range(RELATION_FOLDS):
        train = pairs[folds != fold]
        test = pairs[folds == fold]
        if train.informative and test.informative:
            reward = pretrain(states, train, settings, features)
            answers = with_mistakes(reward.probabilities(test), reward.mistake_rate)
            losses.append(log_loss(answers, test.comparisons().labels))
    return float(np.mean(losses)) if losses else np.inf


def check_labels(labelled: Preferences | SegmentPairs) -> None:
    if not len(labelled):
        raise LeaseError("There are no labels to learn from. Answer some pairs first or second.")
    if labelled.informative:
        return
    if labelled.graded.any():
        raise LeaseError(
            f"None of the {len(labelled)} labels puts one clip above another. Add clips that are "
            "rated differently, such as failures beside successes."
        )
    raise LeaseError(
        f"All {len(labelled)} labels are ties, which say nothing about what is better. "
        "Answer some pairs first or second."
    )


def pretrain(
    data: Transitions,
    pairs: SegmentPairs,
    settings: Settings,
    features: Features,
    device: str = "cpu",
) -> Reward:
    """Fit the reward to the labels: line 3 of Algorithm 1. Only the paper's networks use
    `device`."""
    check_labels(pairs)
    rng = settings.stream("reward")
    model: RewardModel
    if settings.reward.model == "paper":
        from lease_envs.rewards import networks  # Only this model needs torch.

        scalers = moments(features(data.inputs(data.spread_rows(200_000))))
        model = networks.pretrain(_seen(pairs, features), scalers, settings.reward, rng, device)
    else:
        model = bayesian.pretrain(data, features, pairs, rng)
    if data.discrete:
        model = replace(model, action_count=np.array(data.actions.shape[1:], np.int64))
    return Reward(model, features=features).transformed(data, settings.reward.reward_transform)


def refit(
    pretrained: Reward,
    *,
    data: Transitions,
    labelled: SegmentPairs,
    selected: SegmentPairs,
    settings: Settings,
    device: str = "cpu",
) -> Reward:
    """Refit the paper's reward to the labelled and the selected pairs: line 11 of Algorithm 1."""
    from lease_envs.rewards import networks

    assert isinstance(pretrained.model, NetworkModel)
    features = pretrained.features or Features.plain(data.channels)
    model = networks.refit(
        pretrained.model,
        labelled=_seen(labelled, features),
        selected=_seen(selected, features),
        settings=settings.reward,
        rng=settings.stream("refit"),
        device=device,
    )
    return replace(pretrained, model=model).transformed(data, settings.reward.reward_transform)


def _seen(pairs: SegmentPairs, features: Features) -> SegmentPairs:
    return replace(pairs, first=features(pairs.first), second=features(pairs.second))
