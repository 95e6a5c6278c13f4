"""Describing builds in words, for `lease show`, `lease list` and the report."""

from collections.abc import Iterator

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import home
from lease_envs.base.text import aligned, lease_command
from lease_envs.builds.build import Build, load_build
from lease_envs.builds.export import is_exported
from lease_envs.builds.names import build_names, dataset_id, env_id
from lease_envs.data.channels import TARGET
from lease_envs.data.features import KINDS
from lease_envs.data.summary import describe_roles
from lease_envs.feedback.preferences import PAIR, RANKING, RATING, SUCCESS
from lease_envs.rewards.endings import BY_LABELS
from lease_envs.rewards.label_errors import Suspect, SuspectGrade
from lease_envs.rewards.refinement import RefinementRecord
from lease_envs.tasks.table import TASKS

MIN_SHARE = 0.01
MAX_MAIN_INPUTS = 6

GOOD_ACCURACY = 0.75
"""A reward is called good if the interval of its cross-validated accuracy lies above this."""


def _stages(values: dict[str, float | None]) -> str:
    words = {"pretrained": "before refinement", "refined": "after"}
    if "refined" not in values and values["pretrained"] is not None:
        return f"{values['pretrained']:.3f}"
    found = [f"{values[k]:.3f} {word}" for k, word in words.items() if values.get(k) is not None]
    return ", ".join(found) or "not defined"


def _refinement(record: RefinementRecord, method: str) -> str:

    return (
        f"{method}: {record['pairs_made']:,} pairs made, {record['pairs_dropped']:,} dropped, "
        f"{record['pairs_kept']:,} kept; using the {record['selected']} reward"
    )


def _labels(build: Build) -> str:
    record = build.manifest["labels"]
    scales = build.preferences.label_kinds
    if (scales == PAIR).all():
        return f"{record['count']:,} with {record['ties']} ties"
    counts = np.bincount(scales, minlength=RANKING)
    kinds = {
        f"pairs with {record['ties']} ties": counts[PAIR],
        "ratings": counts[RATING],
        "success flags": counts[SUCCESS],
        f"clips in {len(counts) - RANKING:,} rankings": counts[RANKING:].sum(),
    }
    return ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)


def _structure(build: Build) -> Iterator[tuple[str, str]]:
    for sentence in describe_roles(build.channels):
        yield "Channel", sentence
    if steps := build.channels.memory:
        found = "" if "memory" in build.channels.settled else " (found; see --memory)"
        yield "Memory", f"an observation also holds the last {steps} step{'s' * (steps > 1)}{found}"
    if build.piece_length:
        yield "Long runs", f"cut into pieces of {build.piece_length} steps (see --episode-length)"
    reason, source = build.ending
    if reason == "unknown":
        yield "Ends", "nothing says why episodes end, so no policy gains by its length (see --ends)"
    elif reason != "none":
        words = "successes and failures" if reason == "both" else reason
        yield "Ends", f"in {words}, by {source}" + " (see --ends)" * (source == BY_LABELS)


def facts(build: Build) -> Iterator[tuple[str, str]]:
    """Yield what the build is made from and what it learned, as headings and sentences."""
    manifest = build.manifest
    settings = build.settings
    data = manifest["data"]
    labels = manifest["labels"]
    results = manifest["results"]
    dynamics = results["dynamics"]
    transform = manifest["transforms"]["selected"]
    yield "Task", manifest["task"] or "none, so no simulator and no normalised score"
    yield "Source", f"{manifest['source']} ({data['origin']})"
    yield "Data", f"{data['steps']:,} steps in {data['episodes']:,} episodes"
    least, median, greatest = np.quantile(build.data.episode_lengths, [0, 0.5, 1])
    yield "Episode length", f"{least:,.0f} to {greatest:,.0f} steps, with a median of {median:,.0f}"
    yield from _structure(build)
    for problem in build.problems:
        yield problem.kind.capitalize(), str(problem)
    yield "Labels", f"{_labels(build)} ({labels['origin']})"
    if labels["imagined"]:
        yield (
            "Predictions",
            f"{labels['imagined']} answers on imagined episodes are among its labels",
        )
    errors = (
        f"{dynamics['held_out_error']:.4g} "
        f"(guessing no change gives {dynamics['no_change_error']:.4g})"
    )
    useless = dynamics["held_out_error"] >= dynamics["no_change_error"]
    verdict = ": the model is no better than guessing no change" * useless
    yield "Model error", f"on held-out steps {errors}{verdict}"
    if (ending := results["termination"])["rule"] == "learned":
        found = ending["ends_found"]
        false = ending["false_ends_per_step"]
        yield (
            "Termination",
            (f"learned; detects {found:.0%} of logged ends; false ends in {false:.2%} of steps"),
        )
    formula = f"{transform['scale']:.4g} x output {transform['offset']:+.4g}"
    yield (
        "Reward",
        f"{settings.reward.model} model; transform {settings.reward.reward_transform}: {formula}",
    )
    if results["refinement"]["pairs_made"]:
        yield "Refinement", _refinement(results["refinement"], settings.refining.method)
    if held_out := results.get("held_out"):
        count = (
            f"{labels['held_out']:,} {'labels' if build.test_preferences.graded.any() else 'pairs'}"
        )
        yield "Held-out accuracy", f"{_stages(held_out['accuracy'])} ({count})"
    if score := results["cross_validation"].get("pretrained"):
        low, high = score["interval"]
        verdict = "" if score["better_than_chance"] else ": no better than chance"
        interval = f"95% interval {low:.2f} to {high:.2f}"
        interval += f" (worth {score['independent']:.0f} independent pairs)"
        yield "Cross-validation", f"accuracy {score['accuracy']:.2f}, {interval}{verdict}"
    else:
        yield "Cross-validation", build.reward_doubt
    if correlations := results.get("true_reward_correlation"):
        yield "True reward", f"correlation {_stages(correlations)}"
    shares = main_features(build).items()
    inputs = (f"{feature_title(build, column)} {share:.0%}" for column, share in shares)
    yield "Main inputs", ", ".join(inputs) or "none"


def _place(row: Suspect | SuspectGrade) -> str:
    return f"{row['file']} line {row['line']}" if "line" in row else f"label {row['index'] + 1}"


def describe_suspect(row: Suspect) -> str:
    first = f"episode {row['first_episode']} step {row['first_start']}"
    second = f"episode {row['second_episode']} step {row['second_start']}"
    return (
        f"{_place(row)} ({first} against {second}) says {row['preferred']}; "
        f"the other labels give that answer a probability of {row['probability']:.0%}"
    )


def describe_suspect_grade(row: SuspectGrade) -> str:
    found = "worse" if row["too"] == "high" else "better"
    return (
        f"{_place(row)} (episode {row['episode']} step {row['start']}) says {row['kind']} "
        f"{row['given']:g}; the others find the clip {found}"
    )


def describe(build: Build) -> str:
    results = build.manifest["results"]
    suspects = [
        *map(describe_suspect, results.get("suspected_mistakes", [])),
        *map(describe_suspect_grade, results.get("suspected_grades", [])),
    ]
    export = lease_command("export", build.name)
    missing = "" if is_exported(build) else f" (missing or stale: run `{export}`)"
    rows = [
        ("Env", env_id(build.name)),
        ("Dataset", dataset_id(build.name) + missing),
        ("Folder", str(build.folder)),
        *facts(build),
        *(("Likely mistake", text) for text in suspects if can_flag_mistakes(build)),
    ]
    return "\n".join(f"{heading:<18} {text}" for heading, text in rows)


def listing() -> str:
    """Return a table with a line for each build, and for each task that has none."""
    built = build_names()
    rows = [("NAME", "TASK", "SOURCE", "LABELS", "REWARD", "STATE")]
    for name in built:
        try:
            build = load_build(name)
        except LeaseError:
            rows.append(
                (name, "-", "-", "-", "-", f"unreadable: see `{lease_command('show', name)}`")
            )
            continue
        manifest = build.manifest
        state = "built" if is_exported(build) else "built, needs `lease export`"
        count = str(manifest["labels"]["count"])
        model = build.settings.reward.model
        rows.append((name, manifest["task"] or "-", manifest["source"], count, model, state))
    for name, task in TASKS.items():
        if name not in built:
            rows.append((name, name, task.default_source, "-", "-", "not built"))
    return "\n".join([*aligned(rows), "", f"Builds are kept in {home() / 'builds'}."])


def main_features(build: Build) -> dict[int, float]:
    """Return the importance of each of the reward's main inputs. Discrete actions count as one
    input."""
    kinds = [feature.kind for feature in build.reward_features.listed]
    shares: dict[int, float] = {}
    for row in build.manifest["results"]["main_inputs"]:
        column = row["column"]
        if build.discrete and kinds[column] == "action":
            column = kinds.index("action")
        shares[column] = shares.get(column, 0) + row["share"]
    ranked = sorted(shares.items(), key=lambda item: -item[1])[:MAX_MAIN_INPUTS]
    return {column: share for column, share in ranked if share >= MIN_SHARE}


def feature_title(build: Build, column: int) -> str:
    is_choice = build.discrete and build.reward_features.listed[column].kind == "action"
    return "the action" if is_choice else build.reward_features.names[column]


def main_inputs(build: Build) -> list[int]:
    """List the channels that the reward's main inputs are derived from."""
    columns = []
    for place in main_features(build):
        kind, column, other = build.reward_features.listed[place]
        columns.append(column + len(build.channels.readings) * KINDS[kind].of_action)
        columns += [other] if other != TARGET and "{other}" in KINDS[kind].title else []
    return [*dict.fromkeys(columns)]


def can_flag_mistakes(build: Build) -> bool:
    """Return whether the reward is good enough for a label that contradicts it to be a likely
    mistake."""
    score = build.manifest["results"]["cross_validation"].get("pretrained")
    return bool(score and score["better_than_chance"] and score["accuracy"] >= GOOD_ACCURACY)
