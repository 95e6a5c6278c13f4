"""Which run to deploy, if any."""

import shlex
from collections.abc import Iterator, Mapping

from lease_envs.builds.build import Build
from lease_envs.builds.checks import tally_of_run
from lease_envs.builds.doubts import doubts_of_run
from lease_envs.builds.names import env_id
from lease_envs.builds.verdicts import Verdict
from lease_envs.learning.judging.estimates import BETTER, WORSE, Estimate, Estimates, shown_titles
from lease_envs.tasks.table import TASKS

KEEP = "Keep the present controller"


def _command(*words: str) -> str:
    return shlex.join(["lease", *words])


def _gains(found: Estimate, logs: Estimate) -> Iterator[str]:
    """In the user's units, wherever the channels give any."""
    titles = shown_titles(logs.measures)
    for title in titles:
        yield f"{title}: {logs.measures[title].amount} in the logs, {found.measures[title].amount}"
    if all(logs.measures[title].kind == "travel" for title in titles):
        yield f"Learned return: {logs.value:,.1f} in the logs, {found.value:,.1f}"


def decide(build: Build, estimates: Estimates | None) -> Verdict:
    """`estimates` are by run folder. Neither their order nor their company matters."""
    if not estimates:
        return Verdict("doubt", KEEP, "None of these runs could be judged on this build.")
    tallies = {run: tally_of_run(run) for run in estimates}
    verdicts = {run: t.verdict if t and t.finished else None for run, t in tallies.items()}
    better = [
        run for run in estimates if estimates[run].verdict == BETTER and not doubts_of_run(run)
    ]
    if not better:
        return _keep(build, estimates, verdicts)
    run = max(better, key=lambda run: (verdicts[run] == BETTER, estimates[run].value, run))
    gains = tuple(f"{gain} with it." for gain in _gains(estimates[run], estimates.logs))
    deploy = _command("deploy", run, "policy.onnx")
    if verdicts[run] == BETTER:
        reason = f"{estimates[run].check} The model estimates:"
        return Verdict("good", f"Deploy {run}", reason, deploy, gains)
    reason = "The check takes a few minutes, and catches a wrong reward. The model estimates:"
    commands = f"{_command('label', build.name, '--check', run)}\n{deploy}"
    return Verdict("good", f"Check {run}, then deploy it", reason, commands, gains)


def _keep(build: Build, estimates: Estimates, checks: Mapping[str, str | None]) -> Verdict:
    runs = sorted(estimates)
    remarks = tuple(
        " ".join(dict.fromkeys([f"{run}: {estimates[run].verdict}.", *_against(run, estimates)]))
        for run in runs
    )
    reason = "No run is shown to be both better than the logs and safe to deploy."
    command = ""
    learnable = [run for run in runs if checks[run] not in (None, BETTER)]
    unchecked = [run for run in runs if _worth_checking(estimates[run]) and checks[run] is None]
    if learnable and build.name not in TASKS:
        reason += " Let the reward learn from the check, and train again."
        update = _command("build", build.name, "--update", "--labels", *learnable)
        command = f"{update}\npython -m lease_agents.improve --env-id {env_id(build.name)}"
    elif unchecked and not build.reward_doubt:
        reason += " A blind check can settle what the reward cannot."
        best = max(unchecked, key=lambda run: estimates[run].value)
        command = _command("label", build.name, "--check", best)
    return Verdict("doubt", KEEP, reason, command, remarks)


def _against(run: str, estimates: Estimates) -> list[str]:
    found = estimates[run]
    return [*filter(None, [found.check, found.reason, found.obstacle, *doubts_of_run(run)])]


def _worth_checking(found: Estimate) -> bool:
    return found.model_trusted and found.verdict not in (BETTER, WORSE)
