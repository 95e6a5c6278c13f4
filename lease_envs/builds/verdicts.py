"""In plain words: whether to trust the reward, whether to trust the model, and what to do next."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from lease_envs.builds.build import Build
from lease_envs.builds.names import env_id
from lease_envs.tasks.table import TASKS

GOOD_ACCURACY = 0.75
"""The interval of the cross-validated accuracy must lie above this."""
GOOD_REACH = 10


@dataclass(frozen=True)
class Verdict:
    level: Literal["good", "doubt", "bad", "next"]
    headline: str
    reason: str
    command: str = ""
    details: tuple[str, ...] = ()


def on_reward(build: Build) -> Verdict:
    """From the user's labels alone. True rewards and scripted test labels have no say."""
    score = build.manifest["results"]["cross_validation"].get("pretrained")
    if score is None:
        return Verdict(
            "doubt",
            "This reward is unchecked",
            "Its labels were not cross-validated: there are too few, or --folds was 0.",
        )
    low, high = score["interval"]
    record = (
        f"It predicts {score['accuracy']:.0%} of the labels that it was not fitted to (95% "
        f"interval {low:.0%} to {high:.0%})"
    )
    if not score["better_than_chance"]:
        return Verdict("bad", "Do not trust this reward", f"{record}, which could be chance.")
    if low < GOOD_ACCURACY:
        why = "That beats chance. More labels may raise it, or a channel that the logs lack."
        return Verdict("doubt", "Use this reward with care", f"{record}. {why}")
    return Verdict("good", "You can trust this reward on logs like these", f"{record}.")


def suspects_count(build: Build) -> bool:
    """Whether the reward is good enough for a label that contradicts it to be a likely mistake."""
    score = build.manifest["results"]["cross_validation"].get("pretrained")
    return bool(score and score["better_than_chance"] and score["accuracy"] >= GOOD_ACCURACY)


def reach(model: np.ndarray, still: np.ndarray) -> int:
    """For how many steps ahead the model's error stays under half that of guessing no change.

    A gait returns to where it began, so the guess counts with its worst error so far. Sensor noise
    can hide the model's lead in the first steps, so the count ends where a lead is first lost.
    """
    ahead = np.append(model < 0.5 * np.maximum.accumulate(still), False)
    lost = np.flatnonzero(ahead[:-1] & ~ahead[1:])
    return int(lost[0]) + 1 if len(lost) else 0


def on_model(build: Build, model: np.ndarray, still: np.ndarray) -> Verdict:
    """`model` and `still` are the errors by horizon."""
    record = build.manifest["results"]["dynamics"]
    steps = reach(model, still)
    if not record["held_out_error"] < record["no_change_error"]:
        why = "On held-out steps it predicts no better than guessing that nothing changes."
        return Verdict("bad", "Do not trust this model", why)
    lead = "its error stays under half that of guessing that nothing changes"
    if (worse := int((model > still).sum())) > len(model) / 4:
        why = (
            f"When held-out episodes are replayed, it is worse than guessing that nothing changes "
            f"at {worse} of {len(model)} steps."
        )
        return Verdict("doubt" if steps else "bad", "Do not trust this model far", why)
    if not steps:
        why = "On held-out episodes it is little better than guessing that nothing changes."
        return Verdict("doubt", "Use this model with care", why)
    span = f"{'at least' if steps == len(model) else 'about'} {steps} step{'s' * (steps > 1)}"
    why = f"When held-out episodes are replayed, {lead} for that long. New actions may fare worse."
    if steps < min(GOOD_REACH, len(model)):
        return Verdict("doubt", f"Trust this model for only {span}", why)
    return Verdict("good", f"You can trust this model for {span}", why)


def next_step(build: Build, reward: Verdict, model: Verdict, trained: bool = False) -> Verdict:
    label = f"lease label {build.name}"
    train = "python -m lease_agents.iql --env-id "
    train += env_id(build.name)
    if reward.level == "bad":
        why = (
            "If your answers are consistent, the logs may lack a channel that you judge by: add "
            "it, or name a set point with --setpoints. Else give more. Do not train on it yet."
        )
        return Verdict("next", "Next: see that the logs show what you judge by", why, label)
    if reward.level == "doubt" and build.name not in TASKS:
        why = "Look at the reward's main inputs below first: it may lack a channel."
        return Verdict("next", "Next: give more labels", why, label)
    if model.level != "good":
        why = "That needs only the reward. For the env, log more episodes or more channels first."
        return Verdict("next", "Next: train on the logs, not in the model", why, train)
    improve = train.replace(".iql", ".improve", 1)
    if trained:
        why = "Or log more episodes: the judge can tell more from them."
        return Verdict("next", "Next: train for longer", why, f"{improve} --minutes 30")
    why = "First check below that the best clips are ones that you would choose."
    return Verdict("next", "Next: train a policy", why, improve)
