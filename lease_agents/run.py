"""The bookkeeping around a training loop: progress, logs, evaluations, checkpoints, results."""

import json
import math
import platform
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from lease_agents import flags
from lease_agents.checkpoints import new_run_folder, read_checkpoint, write_checkpoint
from lease_agents.data import TrainingData
from lease_agents.evaluation import make_evaluator
from lease_envs import (
    LeaseError,
    Policy,
    Refiner,
    progress,
    write_atomically,
)

RESULT_FILE = "result.json"
EVALUATION_SEED = 1_000_000


class Run:
    """One run of an agent. With `args.resume`, making it restores everything that it is given.

    Args:
        networks: All of the agent's networks. Its `actor` becomes the saved policy.
        generator: The source of all of training's random numbers.

    Attributes:
        rewards: What to start on: the dataset's, the control's or the refiner's.
    """

    def __init__(
        self,
        agent: str,
        args: flags.RunArgs,
        data: TrainingData,
        networks: nn.Module,
        optimiser: torch.optim.Optimizer,
        generator: torch.Generator,
        refiner: Refiner | None,
    ) -> None:
        self.agent, self.args, self.data = agent, args, data
        self.training_set = training_set = data.training_set
        self.actor = networks.actor
        self.parts: dict[str, Any] = {"networks": networks, "optimiser": optimiser}
        self.parts |= {"refiner": refiner} if refiner else {}
        self.generator, self.refiner = generator, refiner
        self.evaluator = make_evaluator(training_set, args.eval_env_id, args.eval_episodes)
        self.step = 0
        self.evaluations: list[dict[str, float]] = []
        self.saved_build: str | None = None
        self.wandb = _import_wandb() if args.wandb_project else None
        if args.resume is not None:
            self._restore(Path(args.resume))
        if args.save_build and args.save_build != self.saved_build:
            Refiner.check_name(args.save_build)
        own = training_set.rewards(args.control, args.seed)
        self.rewards = refiner.rewards() if refiner else own
        if args.resume is None:
            name = f"{agent}-{training_set.dataset.id}-seed{args.seed}".replace("/", "-")
            self.folder = new_run_folder(args.run_folder, name)
            self._save()
        self.writer = SummaryWriter(str(self.folder), purge_step=self.step + 1)
        if self.wandb is not None:
            settings = flags.stored_settings(args)
            self.wandb.init(project=args.wandb_project, dir=self.folder, config=settings)
        print(training_set)
        print(f"Run: {agent}, preset {args.preset}, on {data.device}, in {self.folder}")

    def _restore(self, folder: Path) -> None:
        state = read_checkpoint(folder, self.agent)
        flags.check_same_run(self.args, state["settings"])
        if state["data"] != self.training_set.fingerprint:
            raise LeaseError(
                f"{self.training_set.dataset.id} has changed since the run in {folder} began: "
                "their fingerprints differ. Restore that build, or start a new run."
            )
        if state["device"] != self.data.device.type:
            raise LeaseError(
                f"The run's random stream belongs to {state['device']}. Resume it with "
                f"--device {state['device']}."
            )
        for name, part in self.parts.items():
            part.load_state_dict(state["parts"][name])
        self.generator.set_state(state["generator"])
        self.folder, self.step, self.evaluations = folder, state["step"], state["evaluations"]
        self.saved_build = state["saved_build"]

    def _save(self) -> None:
        state = {
            "agent": self.agent,
            "settings": flags.stored_settings(self.args),
            "data": self.training_set.fingerprint,
            "device": self.data.device.type,
            "step": self.step,
            "evaluations": self.evaluations,
            "saved_build": self.saved_build,
            "generator": self.generator.get_state(),
            "parts": {name: part.state_dict() for name, part in self.parts.items()},
        }
        write_checkpoint(self.folder, state)
        Policy.from_network(self.actor, self.data.logs).save(
            self.folder, data=self.training_set.fingerprint
        )

    def steps(self) -> Iterator[int]:
        """The numbers, from 1, of the updates that remain in this launch."""
        total = self.args.steps
        last = min(total, self.args.stop_after or total)
        remaining = range(self.step + 1, last + 1)
        self.progress = progress(remaining, self.agent.upper(), initial=self.step, total=total)
        yield from self.progress

    def _log(self, group: str, values: Mapping[str, float]) -> None:
        values = {f"{group}/{key}": value for key, value in values.items()}
        for key, value in values.items():
            self.writer.add_scalar(key, value, self.step)
        if self.wandb is not None:
            self.wandb.log(values, step=self.step)

    def after_update(self, step: int, metrics: Mapping[str, Tensor]) -> None:
        """Log, evaluate and save when due. Only then does the host wait for the device."""
        self.step, args = step, self.args
        last, saves = step == args.steps, step % args.checkpoint_every == 0
        evaluates = last or step % args.eval_every == 0
        if evaluates or saves or step % args.log_every == 0 or step == args.stop_after:
            values = {key: float(value) for key, value in metrics.items()}
            if not all(map(math.isfinite, values.values())):
                raise LeaseError(f"Training diverged by step {step}. Lower the learning rates.")
            self._log("train", values)
        if evaluates and self.evaluator is not None:
            scores = self.evaluator(
                Policy.from_network(self.actor, self.data.logs), EVALUATION_SEED + 1000 * args.seed
            )
            self.evaluations.append({"step": step, **scores})
            self._log("eval", scores)
            self.progress.set_postfix(scores, refresh=False)
        if saves:
            self._save()

    def finish(self) -> dict[str, Any]:
        """Save, and print the result. The last line is the score."""
        args, refiner, done = self.args, self.refiner, self.step == self.args.steps
        self._save()
        if done and refiner and args.save_build and args.save_build != self.saved_build:
            refiner.save(args.save_build)
            self.saved_build = args.save_build
            self._save()
            print(f"The refined reward is now the build {args.save_build}.")
        self.writer.close()
        if self.wandb is not None:
            self.wandb.finish()
        final = self.evaluations[-args.final_evaluations :] if done else []
        result = {
            "agent": self.agent,
            "folder": str(self.folder),
            "settings": flags.stored_settings(args),
            "dataset": self.training_set.dataset.id,
            "build": self.training_set.provenance,
            "refinement": refiner.record if refiner else None,
            "versions": {name: version(name) for name in ("lease-rl", "torch")},
            "machine": f"{platform.machine()}, {self.data.device}",
            "step": self.step,
            "evaluations": self.evaluations,
            **{
                key: float(np.mean([e[key] for e in final])) if final and key in final[0] else None
                for key in ("return", "score")
            },
        }
        write_atomically(self.folder / RESULT_FILE, json.dumps(result, indent=2).encode())
        print(*_closing_lines(result, done), sep="\n")
        return result


def _closing_lines(result: dict[str, Any], done: bool) -> Iterator[str]:
    if control := result["settings"]["control"]:
        yield f"This was a control run on the {control} reward, not the dataset's."
    if record := result["refinement"]:
        yield f"Refinement kept {record['pairs_kept']:,} of {record['pairs_made']:,} pairs."
    yield f"Policy: lease_envs.load_policy({result['folder']!r})"
    if not done:
        yield f"Stopped after step {result['step']}. Go on with --resume {result['folder']}"
    elif result["return"] is None:
        yield "Not evaluated: no simulator was run. --eval-env-id names one."
    else:
        yield f"Mean return: {result['return']:.1f}"
        if result["score"] is not None:
            yield f"Normalised score: {result['score']:.1f}"


def _import_wandb() -> Any:
    try:
        import wandb
    except ImportError as error:
        raise LeaseError("--wandb-project needs Weights & Biases: pip install wandb") from error
    return wandb
