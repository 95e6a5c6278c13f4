"""A run's folder: its checkpoint, its result.json and its policy, written and read in one place."""

import io
import itertools
import json
import pickle
import shlex
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import locked, require_known_format, write_atomically
from lease_envs.data.stepping import NO_ROW
from lease_envs.evaluation.blind_check import tally_of_run
from lease_envs.evaluation.estimates import EstimateEvidence
from lease_envs.evaluation.verdict import (
    JUDGED_WORSE,
    NOT_SHOWN,
    Evidence,
    Obstacle,
    Verdict,
    decide,
)
from lease_envs.policies.policy import Policy, read_policy
from lease_envs.policies.policy_file import POLICY_FILE, policy_file
from lease_envs.runs.findings import read_findings

CHECKPOINT_FILE = "checkpoint.pt"
CHECKPOINT_FORMAT = 1
RESULT_FILE = "result.json"
_OUTPUTS = (POLICY_FILE, RESULT_FILE, "candidates.csv")
_GAIN_SIGNS = {Verdict.BETTER: 1, Verdict.WORSE: -1}


@dataclass(frozen=True)
class RunFolder:
    """The folder of one training run. Every file in it is replaced atomically.

    Args:
        path: The folder. It need not exist yet.

    Examples:
        >>> with RunFolder.claim(Path("runs/mine"), None, "mine") as run:
        ...     run.write_checkpoint({"agent": "mine", "step": 10})
        >>> run.read_checkpoint("mine")["step"]
        10
    """

    path: Path

    @classmethod
    @contextmanager
    def claim(cls, chosen: Path | None, resume: Path | None, default_name: str) -> Iterator[Self]:
        """Lock a folder for one run, so that no other process writes to it meanwhile.

        Args:
            chosen: The folder for a new run, or None for a new folder under `runs/`.
            resume: The folder of a run to continue. It takes precedence over `chosen`.
            default_name: The name of a new folder under `runs/`. A number is added if it is taken.

        Yields:
            The locked folder.

        Raises:
            LeaseError: If another process holds the folder, or a new run would overwrite a file.
        """
        folder = resume or chosen or _new_folder(default_name.replace("/", "-"))
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(folder / "run", wait=False))
            except LeaseError:
                raise LeaseError(
                    f"Another process is training in {folder}. Wait, or choose another "
                    "--run-folder."
                ) from None
            if resume is None:
                _require_unused(folder)
            yield cls(folder)

    @property
    def has_checkpoint(self) -> bool:
        """Whether the folder holds a run that can be resumed."""
        return (self.path / CHECKPOINT_FILE).exists()

    def write_checkpoint(self, state: Mapping[str, Any]) -> None:
        """Store what is needed to resume the run.

        Args:
            state: Tensors and plain values. The key `agent` must name the agent.
        """
        import torch  # Running a stored policy needs no torch.

        content = io.BytesIO()
        torch.save({"format": CHECKPOINT_FORMAT, **state}, content)
        write_atomically(self.path / CHECKPOINT_FILE, content.getvalue())

    def read_checkpoint(self, agent: str | None = None) -> dict[str, Any]:
        """Load the checkpoint through torch's allow-list of tensors and plain values.

        Args:
            agent: The agent that must have written it, or None to accept any.

        Returns:
            The state that `write_checkpoint` was given, with its tensors on the CPU.

        Raises:
            LeaseError: If it is missing, damaged, from a newer release or from another agent.
        """
        import torch

        path = self.path / CHECKPOINT_FILE
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            require_known_format(state["format"], CHECKPOINT_FORMAT, path)
        except (OSError, EOFError, RuntimeError, LookupError, pickle.PickleError) as error:
            raise LeaseError(
                f"{path} is missing, damaged or not a checkpoint of ours. Pass --resume the folder "
                "that a run printed."
            ) from error
        if agent not in (None, state["agent"]):
            raise LeaseError(
                f"{self.path} holds a run of {state['agent']}. Resume it with that agent."
            )
        return _upgraded_checkpoint(state)

    def write_result(self, result: Mapping[str, Any]) -> None:
        """Store result.json.

        Args:
            result: JSON values, as docs/formats.md describes them.
        """
        write_atomically(self.path / RESULT_FILE, json.dumps(result, indent=2).encode())

    def read_result(self) -> dict[str, Any] | None:
        """Load result.json.

        Returns:
            What `write_result` was given, or None if the run has not written a result.

        Raises:
            LeaseError: If the file cannot be read as JSON.
        """
        if not (path := self.path / RESULT_FILE).exists():
            return None
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise LeaseError(
                f"Cannot read a result from {self.path} ({error}). Pass the folder that a run "
                "printed."
            ) from error

    def write_policy(self, policy: Policy, result: Mapping[str, Any], data: str) -> None:
        """Store the policy with the reasons against deploying it, and then the result.

        Args:
            policy: The run's current policy.
            result: What result.json is to hold.
            data: The fingerprint of the training set.
        """
        replace(policy, doubts=doubts_of_result(result)).save(self.path, data=data)
        self.write_result(result)


def _new_folder(name: str) -> Path:
    for attempt in itertools.count(1):
        folder = Path("runs") / (name if attempt == 1 else f"{name}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def _require_unused(folder: Path) -> None:
    if (folder / CHECKPOINT_FILE).exists():
        raise LeaseError(
            f"{folder} holds a run already. Continue it with --resume {shlex.quote(str(folder))}, "
            "or choose another --run-folder."
        )
    if taken := [name for name in _OUTPUTS if (folder / name).exists()]:
        raise LeaseError(
            f"{folder} holds a {taken[0]}, which a run would overwrite. Move it, or choose "
            "another --run-folder."
        )


def _upgraded_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """Add what earlier releases did not store: a W&B id, and the envs' rows in the logs."""
    state.setdefault("wandb", uuid4().hex)
    envs = state.get("parts", {}).get("envs")
    if envs is not None and "rows" not in envs:
        envs["rows"] = envs["steps"].new_full(envs["steps"].shape, NO_ROW)
    return state


def _evidence_of_result(result: Mapping[str, Any]) -> Evidence:
    settings = result["settings"]
    problems = []
    has_not_chosen = result["agent"] == "improve" and "chosen" not in result
    if has_not_chosen or result["step"] < settings.get("steps", 0):
        problems.append("The run was stopped before its end. Go on with --resume.")
    if control := settings.get("control"):
        problems.append(f"It is a control run, on the {control} reward.")

    provenance = result.get("build") or {"doubt": ""}
    if "doubt" not in provenance:  # Importing builds is slow, and only older results need them.
        from lease_envs.builds.export import upgraded_provenance

        provenance = upgraded_provenance(provenance)
    estimate = result.get("estimate") or {}
    real, logged = result.get("return"), result.get("logged_return")
    evidence = Evidence(
        reward_problem=provenance["doubt"],
        run_problems=tuple(problems),
        real_sign=int(real is not None and (logged is None or real > logged)),
    )
    implied: EstimateEvidence = {
        "gain_sign": _GAIN_SIGNS.get(estimate.get("verdict", ""), 0),
        "obstacle": "",
        "problem": estimate.get("reason", ""),
    }
    return _with_estimate(evidence, estimate.get("evidence", implied))


def _with_estimate(evidence: Evidence, stored: EstimateEvidence) -> Evidence:
    return replace(
        evidence,
        gain_sign=stored["gain_sign"],
        obstacle=Obstacle.__members__.get(stored["obstacle"]),
        estimate_problem=stored["problem"],
    )


def evidence_of_run(run_folder: str | PathLike[str], stored_doubts: tuple[str, ...]) -> Evidence:
    """Collect what is on record for a policy: in its file, its result, its checks and its findings.

    A bare policy file without doubts is its author's own, and nothing is asked of it.
    """
    file = policy_file(run_folder)
    evidence = Evidence(
        gain_sign=-(JUDGED_WORSE in stored_doubts),
        real_sign=int(not {JUDGED_WORSE, NOT_SHOWN} & {*stored_doubts}),
    )
    if file.name == POLICY_FILE:
        # A user's own agent may write a result.json of another shape.
        with suppress(LeaseError, KeyError, TypeError, AttributeError):
            evidence = _evidence_of_result(RunFolder(file.parent).read_result() or {})
    lasting = [doubt for doubt in stored_doubts if doubt not in (JUDGED_WORSE, NOT_SHOWN)]
    problems = [*lasting, *evidence.run_problems]
    try:
        findings = read_findings(run_folder)
        if "estimate" in findings:
            evidence = _with_estimate(evidence, findings["estimate"])
        if "trial" in findings:
            evidence = replace(evidence, real_sign=_GAIN_SIGNS.get(findings["trial"], 0))
        if tally := tally_of_run(run_folder):
            evidence = tally.added_to(evidence)
    except LeaseError as error:  # What cannot be read may have been a failure.
        problems.append(str(error))
    return replace(evidence, run_problems=tuple(dict.fromkeys(problems)))


def doubts_of_result(result: Mapping[str, Any]) -> tuple[str, ...]:
    """List the reasons not to deploy a run, for the `doubts` of its policy.

    Args:
        result: What the run's result.json holds.

    Returns:
        One sentence for each reason: the run was stopped, it is a control run, its reward is not
        to be trusted, or nothing shows that it beats the present controller.

    Examples:
        >>> doubts_of_result({"agent": "iql", "step": 5, "settings": {"steps": 10}})
        ('The run was stopped before its end. Go on with --resume.',)
    """
    return decide(_evidence_of_result(result)).doubts


def load_policy(run_folder: str | PathLike[str]) -> Policy:
    """Load the policy that an agent saved.

    Args:
        run_folder: The run's folder, or the path of a policy file.

    Returns:
        The policy. Its `doubts` are those that remain after its result, its blind checks, and what
        `lease evaluate` has recorded.

    Raises:
        LeaseError: If the policy file is missing, damaged, not finite or from a newer release.

    Examples:
        >>> lease_envs.load_build("tank").guide.save("guide.safetensors")
        >>> policy = load_policy("guide.safetensors")
        >>> policy.reset()
        >>> policy({"PV": 50.0, "SP": 60.0}).shape
        (1,)
    """
    policy = read_policy(run_folder)
    return replace(policy, doubts=decide(evidence_of_run(run_folder, policy.doubts)).doubts)
