"""The report's advice: whether to trust the reward and the model, what to deploy, and what is
next."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lease_envs.base.text import lease_command, rounded
from lease_envs.builds.build import Build
from lease_envs.builds.names import env_id
from lease_envs.builds.summary import GOOD_ACCURACY
from lease_envs.evaluation.blind_check import Tally
from lease_envs.evaluation.estimates import Estimate, Estimates
from lease_envs.evaluation.verdict import JUDGED_WORSE, NOT_SHOWN, CheckOutcome, Verdict
from lease_envs.identify.diagnosis import TOO_SHORT, describe_support
from lease_envs.tasks.table import TASKS

GOOD_REACH = 10

NO_RESET = 1e30
"""A result gives this as the reset time of a loop without integral action. JSON has no infinity."""
KEEP = "Keep the present controller"


@dataclass(frozen=True)
class Advice:
    """One box at the top of the report. It only words what `evaluation.verdict` has decided."""

    level: Literal["good", "doubt", "bad", "next"]
    headline: str
    reason: str
    command: str = ""
    details: tuple[str, ...] = ()


def on_reward(build: Build) -> Advice:
    """Say how far to trust the reward, from the user's labels alone and never from true rewards."""
    score = build.manifest["results"]["cross_validation"].get("pretrained")
    if score is None:
        return Advice(
            "doubt",
            "This reward is not validated",
            "Its labels were not cross-validated: there are too few, or --folds was 0.",
        )
    low, high = score["interval"]
    record = (
        f"It predicts {score['accuracy']:.0%} of the labels that it was not fitted to (95% "
        f"interval {low:.0%} to {high:.0%})"
    )
    if not score["better_than_chance"]:
        return Advice("bad", "Do not trust this reward", f"{record}, which could be chance.")
    if low < GOOD_ACCURACY:
        why = "That beats chance. More labels may raise it, or a channel that the logs lack."
        return Advice("doubt", "Use this reward with care", f"{record}. {why}")
    return Advice("good", "You can trust this reward on logs like these", f"{record}.")


def on_model(build: Build, judges_problem: str = "") -> Advice:
    """Say how far to trust the model. It is distrusted exactly where no verdict rests on it.

    `judges_problem` is why the judge's own model failed its validation, if it did.
    """
    model, still = errors = build.horizon_errors
    steps = errors.reach
    if blocking := tuple(problem.finding for problem in build.problems if problem.blocks):
        why = "However well it predicts these logs, they do not show what another action would do."
        return Advice("bad", "Do not trust this model", why, details=blocking)
    if build.model_doubt:
        return Advice("bad", "Do not trust this model", build.model_doubt)
    if judges_problem:
        return Advice("doubt", "Do not rely on the model's estimates", judges_problem)
    if errors.problem:
        return Advice("doubt", "Use this model with care", errors.problem)
    lead = "its error stays under half that of guessing that nothing changes"
    if build.world.residuals is not None and steps < min(GOOD_REACH, len(model)):
        share = model.sum() / still.sum()
        why = (
            f"Over {len(model)} held-out steps its error is {share:.0%} of that of guessing that "
            "nothing changes. It takes the rest for disturbances, and replays them."
        )
        return Advice("good", "You can trust this model on logs like these", why)
    if not steps:
        why = "On held-out episodes it is little better than guessing that nothing changes."
        return Advice("doubt", "Use this model with care", why)
    span = f"{'at least' if steps == len(model) else 'about'} {steps} step{'s' * (steps > 1)}"
    why = f"When held-out episodes are replayed, {lead} for that long. New actions may fare worse."
    if steps < min(GOOD_REACH, len(model)):
        return Advice("doubt", f"Trust this model for only {span}", why)
    return Advice("good", f"You can trust this model for {span}", why)


def on_logs(build: Build) -> list[Advice]:
    """Say what the logs can support. A task's logs are not diagnosed."""
    if build.task:
        return []
    details = tuple(map(str, problems := build.problems))
    if any(problem.blocks for problem in problems):
        headline = "These logs cannot support a new controller yet"
        return [Advice("bad", headline, "The logs show this:", details=details)]
    support = describe_support(build.data, problems)
    if problems:
        return [Advice("doubt", "Look at these channels", support, details=details)]
    if support == TOO_SHORT:
        return [Advice("doubt", "These logs may not support a new controller", support)]
    return [Advice("good", "These logs can support a new controller", support)]


def in_order(boxes: Sequence[Advice]) -> list[Advice]:
    """Put the gravest findings first, so that the headline is never kinder than a box below it."""
    return sorted(boxes, key=lambda box: ("bad", "doubt", "good", "next").index(box.level))


def after_check(name: str, run: str, tally: Tally) -> str:
    """Say what to do once a run's blind check has finished. Each command has its own line."""
    report = lease_command("report", name, "--runs", run)
    if tally.outcome is CheckOutcome.PASSED:
        return f"Next, see whether anything else speaks against deploying it:\n{report}"
    if name in TASKS:
        return f"Keep the present controller. The report says what else to try:\n{report}"
    lead = "Keep the present controller. Let the reward learn from these answers, and train again:"
    return f"{lead}\n{_learn_again(name, [run])}"


def _learn_again(name: str, runs: Sequence[str]) -> str:
    update = lease_command("build", name, "--update", "--labels", *runs)
    return f"{update}\npython -m lease_agents.improve --env-id {env_id(name)}"


def _plan_test(build: Build) -> str:
    """Suggest a test of each actuator that needs one, by a twentieth of its range."""
    names = {name for problem in build.problems if problem.blocks for name in problem.channels}
    actions = [a for a in build.channels.actions if a.name in names or not (names or a.terms)]
    sizes = (f"{a.name}={((a.high or 0) - (a.low or 0)) / 20:.1g}" for a in actions)
    return lease_command("plan-test", build.name, "--size", *sizes)


def next_step(build: Build, reward: Advice, model: Advice, trained: bool = False) -> Advice:
    label = f"lease label {build.name}"
    train = "python -m lease_agents.iql --env-id "
    train += env_id(build.name)
    if model.level == "bad" and not (build.task or build.discrete):
        why = "More labels would not mend the model. A short test of the plant would."
        return Advice("next", "Next: test the plant", why, _plan_test(build))
    if reward.level == "bad":
        why = (
            "If your answers are consistent, the logs may lack a channel that you judge by: add "
            "it, or name a set point with --setpoints. Else give more. Do not train on it yet."
        )
        return Advice("next", "Next: see that the logs show what you judge by", why, label)
    if reward.level == "doubt" and build.name not in TASKS:
        why = "Look at the reward's main inputs below first: it may lack a channel."
        return Advice("next", "Next: give more labels", why, label)
    if model.level != "good":
        why = "That needs only the reward. For the env, log more episodes or more channels first."
        return Advice("next", "Next: train on the logs, not in the model", why, train)
    improve = train.replace(".iql", ".improve", 1)
    if trained:
        why = "Or log more episodes: the judge can tell more from them."
        return Advice("next", "Next: train for longer", why, f"{improve} --minutes 30")
    why = "First check below that the best clips are ones that you would choose."
    return Advice("next", "Next: train a policy", why, improve)


def _gains(found: Estimate, logs: Estimate) -> Iterator[str]:
    """Describe a policy's gains and costs, in the user's units wherever the channels give any."""
    for title, logged in logs.measures.items():
        yield f"{title}: {logged.amount} in the logs, {found.measures[title].amount} with it."
    for title, (measure, change) in found.worst_case.items():
        present = next(c for c in found.changed if c.title == change).present_errors[title]
        yield (
            f"{title} on the worst of the changed plants, with {change}: {present.amount} with the "
            f"present controller, {measure.amount} with it."
        )
    if all(measure.kind in ("travel", "move", "length") for measure in logs.measures.values()):
        yield f"Learned return: {logs.value:,.1f} in the logs, {found.value:,.1f} with it."


def on_runs(build: Build, estimates: Estimates | None, findings: Sequence[Advice] = ()) -> Advice:
    """Say which run to deploy, if any. `estimates` are by run folder, and their order does not
    matter. `findings` are the boxes below this one."""
    if not estimates:
        return Advice("doubt", KEEP, "None of these runs could be judged on this build.")
    better = [run for run, found in estimates.items() if found.decision.recommended]
    if not better:
        return _keep(build, estimates)
    passed = {run for run in better if estimates[run].evidence.check is CheckOutcome.PASSED}
    run = max(passed or better, key=lambda run: (estimates[run].value, run))
    commands = lease_command("deploy", run, "policy.onnx")
    headline, reason = f"Deploy {run}", estimates[run].check
    if not passed:
        commands = f"{lease_command('label', build.name, '--check', run)}\n{commands}"
        headline = f"Check {run}, then deploy it"
        reason = "The check takes a few minutes, and catches a wrong reward."
    cautions = [f"“{box.headline}”" for box in findings if box.level == "doubt"]
    if cautions:
        reason += f" The gain is shown in spite of {' and '.join(cautions)} below."
    gains = tuple(_gains(estimates[run], estimates.logs))
    level: Literal["doubt", "good"] = "doubt" if cautions else "good"
    return Advice(level, headline, f"{reason} The model estimates:", commands, gains)


def _keep(build: Build, estimates: Estimates) -> Advice:
    runs = sorted(estimates)
    remarks = tuple(
        " ".join(dict.fromkeys([f"{run}: {estimates[run].verdict}.", *_against(run, estimates)]))
        for run in runs
    )
    reason = "No run is shown to be both better than the logs and safe to deploy."
    command = ""
    informative = CheckOutcome.FAILED, CheckOutcome.UNDECIDED
    learnable = [run for run in runs if estimates[run].evidence.check in informative]
    unchecked = [run for run in runs if _worth_checking(estimates[run])]
    if learnable and build.name not in TASKS:
        reason += " Let the reward learn from the check, and train again."
        command = _learn_again(build.name, learnable)
    elif unchecked and not build.reward_doubt:
        reason += " A blind check can settle what the reward cannot."
        best = max(unchecked, key=lambda run: estimates[run].value)
        command = lease_command("label", build.name, "--check", best)
    return Advice("doubt", KEEP, reason, command, remarks)


def _against(run: str, estimates: Estimates) -> list[str]:
    found = estimates[run]
    doubts = (doubt for doubt in found.decision.doubts if doubt not in (NOT_SHOWN, JUDGED_WORSE))
    unsaid = (doubt for doubt in doubts if doubt not in found.reason)
    return [*filter(None, [found.check, found.reason, found.obstacle, *unsaid])]


def _worth_checking(found: Estimate) -> bool:
    is_open = found.evidence.check in (None, CheckOutcome.UNFINISHED)
    obstacle = found.evidence.obstacle
    can_help = not found.evidence.estimate_problem and (not obstacle or obstacle.is_for_a_check)
    return is_open and found.verdict is Verdict.CANNOT_TELL and can_help


def describe_gains(loops: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield the lines that give each PID loop's settings, beside those of the present loop.

    Args:
        loops: The `gains` of a run's result.

    Yields:
        The lines.
    """
    yield (
        "PID settings in the standard form, with the error taken as set point minus reading, and "
        "the derivative on the reading with a filter of a tenth of its time:"
    )
    for loop in loops:
        yield f"{loop['action']} controls {loop['reading']}."
        titles = "gain", "reset time", "derivative time"
        units = loop["gain_unit"], loop["time_unit"], loop["time_unit"]
        for index, (title, unit) in enumerate(zip(titles, units, strict=True)):
            present = ""
            if loop["present"]:
                value = loop["present"][index]
                present = " (now none)" if value >= NO_RESET else f" (now about {rounded(value)})"
            yield f"  {title}: {loop['tuned'][index]:.4g} {unit}{present}"
        for name, gain in loop["feedforward"].items():
            yield f"  feedforward: {gain:.4g} for each unit of {name}"
        if not loop["present"]:
            yield "  No one PID explains the logged moves, so the present settings are not known."
