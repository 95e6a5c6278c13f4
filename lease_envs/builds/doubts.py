"""What speaks against deploying a run's policy."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any

from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import find_build
from lease_envs.builds.checks import tally_of_run
from lease_envs.learning.judging.estimates import WORSE
from lease_envs.learning.policies.files import POLICY_FILE, policy_file
from lease_envs.learning.policies.policy import load_policy


def doubts_of_result(result: Mapping[str, Any]) -> Iterator[str]:
    """From what a run's result.json holds. An agent writes them into its policy file."""
    settings = result["settings"]
    unchosen = result["agent"] == "improve" and "chosen" not in result
    if unchosen or result["step"] < settings.get("steps", 0):
        yield "The run was stopped before its end. Go on with --resume."
    if control := settings.get("control"):
        yield f"It is a control run, on the {control} reward."
    if (result.get("estimate") or {}).get("verdict") == WORSE:
        yield f"The judge finds it {WORSE}."
    if (made := result.get("build")) and (doubt := _reward_doubt(made)):
        yield doubt


def _reward_doubt(made: Mapping[str, Any]) -> str:
    """A dataset of format 1 does not say, so its build is asked."""
    if "doubt" in made:
        return made["doubt"]
    build = find_build(made["build"])
    return build.reward_doubt if build and build.fingerprint == made["fingerprint"] else ""


def doubts_of_run(path: str | PathLike[str]) -> list[str]:
    """Those in the policy file, and a failed check. Before format 3, only the result beside it
    could tell."""
    doubts = [*load_policy(path).doubts]
    if (file := policy_file(path)).name == POLICY_FILE:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, LeaseError):
            doubts += doubts_of_result(json.loads(file.with_name("result.json").read_bytes()))
    if (tally := tally_of_run(path)) and tally.verdict == WORSE:
        doubts.append(str(tally))
    return [*dict.fromkeys(doubts)]
