"""The commands that judge and deploy policies. Each imports its work only when it runs."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import tyro

from lease_envs.apps.build_commands import Name, ReadFlags
from lease_envs.base.errors import LeaseError
from lease_envs.data.options import ReadOptions

Positional = tyro.conf.Positional


@dataclass
class Evaluate:
    """Estimate, without a simulator, whether runs beat the logs. Or judge a real trial."""

    name: Name
    """The build whose reward and logs they are judged by."""
    folders: Annotated[tuple[Path, ...], Positional, tyro.conf.arg(metavar="RUN...")] = ()
    """Run folders or policy files."""
    trial: tuple[str, ...] = ()
    """Logs of a controller's real episodes, to compare with the build's. They are read alike."""
    seed: int = 0
    """Seeds the imagined episodes."""
    device: str | None = None
    """The torch device. By default CUDA where present, else the CPU."""
    read: ReadFlags = field(default_factory=ReadOptions)

    def run(self) -> None:
        from lease_envs.builds.evaluation import evaluate, trial

        if not (self.folders or self.trial) or self.seed < 0:
            raise LeaseError(
                "Name one or more run folders after the build, or logs with --trial, and a --seed "
                "of 0 or more."
            )
        if self.read != ReadOptions() and not self.trial:
            raise LeaseError("The flags for reading logs go with --trial. Leave them out.")
        if self.folders:
            runs = {str(folder): folder for folder in self.folders}
            print(evaluate(self.name, runs, seed=self.seed, device=self.device))
        if self.trial:
            print(trial(self.name, self.trial, self.read))


@dataclass
class Deploy:
    """Write a run's policy as one ONNX file, from raw observations to actions."""

    folder: Annotated[Path, Positional, tyro.conf.arg(metavar="RUN")]
    """A run folder or a policy file."""
    output: Annotated[Path, Positional, tyro.conf.arg(metavar="FILE.onnx")]
    """The file to write."""
    force: bool = False
    """Write it even if its run was stopped, its reward is in doubt, or it is found worse."""

    def run(self) -> None:
        from lease_envs.builds.checks import tally_of_run
        from lease_envs.builds.doubts import doubts_of_run
        from lease_envs.integrations.onnx import write_onnx
        from lease_envs.learning.policies.policy import load_policy

        policy = replace(load_policy(self.folder), doubts=tuple(doubts_of_run(self.folder)))
        if policy.doubts and not self.force:
            raise LeaseError(
                f"{self.folder} is not safe to deploy. {' '.join(policy.doubts)} To write it all "
                "the same, add --force."
            )
        write_onnx(policy, self.output)
        gives = "actions and familiarity" if policy.coverage else "actions"
        width = len(policy.observation_names)
        print(f"Wrote {self.output}. It maps observations [N, {width}] to {gives}.")
        print(tally_of_run(self.folder) or "Nobody has checked it: see `lease label --check`.")
        if size := policy.state_size:
            print(f"It also takes state [N, {size}]: zeros at first, and then its last next_state.")


COMMANDS = {"evaluate": Evaluate, "deploy": Deploy}
