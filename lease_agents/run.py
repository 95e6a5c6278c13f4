"""The bookkeeping around a training loop: progress, logs, evaluations, checkpoints, results."""

import math
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from lease_agents import flags
from lease_agents.checkpoints import claim_folder, read_checkpoint, write_checkpoint
from lease_agents.data import TrainingData
from lease_agents.results import (
    EVALUATION_SEED,
    Result,
    closing_lines,
    estimate_record,
    new_result,
    write_result,
)
from lease_envs import LeaseError, LeaseWarning, Policy, Refiner, evaluate, make_scorer, progress


class Run:
    """One run of an agent. Entering it claims its folder and, with `args.resume`, restores `parts`.

    Args:
        parts: Everything with a `state_dict`, by name: networks, optimiser and so on.
        generator: The source of all of training's random numbers.
        policy: Gives the current policy in its stored form.
    """

    def __init__(
        self,
        agent: str,
        args: flags.RunArgs,
        data: TrainingData,
        parts: Mapping[str, Any],
        generator: torch.Generator,
        refiner: Refiner | None,
        policy: Callable[[], Policy],
    ) -> None:
        self.agent, self.args, self.device, self.policy = agent, args, data.device, policy
        self.training_set, self.generator, self.refiner = data.training_set, generator, refiner
        self.parts = {**parts, **({"refiner": refiner} if refiner else {})}
        self.scorer = make_scorer(self.training_set, args.eval_env_id, args.eval_episodes)
        self.step, self.wandb_id = 0, uuid.uuid4().hex
        self.evaluations: list[dict[str, float]] = []
        self.saved_build: str | None = None
        self.wandb = _import_wandb() if args.wandb_project else None

    def __enter__(self) -> Self:
        args = self.args
        if args.resume is not None:
            self._restore(args.resume)
        if args.save_build and args.save_build != self.saved_build:
            Refiner.check_name(args.save_build)
        self.rewards()  # Every refusal comes before a folder is made.
        name = f"{self.agent}-{self.training_set.dataset.id}-seed{args.seed}"
        with ExitStack() as stack:
            self.folder = stack.enter_context(claim_folder(args.run_folder, args.resume, name))
            self._save()
            self.writer = stack.enter_context(
                SummaryWriter(str(self.folder), purge_step=self.step + 1)
            )
            if self.wandb is not None:
                self.wandb.init(
                    project=args.wandb_project, dir=self.folder, id=self.wandb_id, resume="allow",
                    config=flags.stored_settings(args),
                )  # fmt: skip
                stack.callback(self.wandb.finish)
            self._open = stack.pop_all()
        print(self.training_set)
        print(
            f"Run: {self.agent}, preset {vars(args)['preset']}, on {self.device}, in {self.folder}"
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def rewards(self) -> np.ndarray:
        """What to start on: the dataset's rewards, the control's or the refiner's."""
        if self.refiner is not None:
            return self.refiner.rewards()
        return self.training_set.rewards(vars(self.args).get("control"), self.args.seed)

    def _restore(self, folder: Path) -> None:
        state = read_checkpoint(folder, self.agent)
        flags.check_same_run(self.args, state["settings"])
        if state["data"] != self.training_set.fingerprint:
            raise LeaseError(
                f"{self.training_set.dataset.id} has changed since the run in {folder} began: "
                "their fingerprints differ. Restore that build, or start a new run."
            )
        if state["device"] != self.device.type:
            raise LeaseError(
                f"The run's random stream belongs to {state['device']}. Resume it with "
                f"--device {state['device']}."
            )
        for name, part in self.parts.items():
            part.load_state_dict(state["parts"][name])
        self.generator.set_state(state["generator"])
        self.step, self.evaluations = state["step"], state["evaluations"]
        self.saved_build, self.wandb_id = state["saved_build"], state.get("wandb", self.wandb_id)

    def _save(self) -> Result:
        policy, done = self.policy(), self.step == self.args.steps
        state = {
            "agent": self.agent,
            "settings": flags.stored_settings(self.args),
            "data": self.training_set.fingerprint,
            "device": self.device.type,
            "step": self.step,
            "evaluations": self.evaluations,
            "saved_build": self.saved_build,
            "wandb": self.wandb_id,
            "generator": self.generator.get_state(),
            "parts": {name: part.state_dict() for name, part in self.parts.items()},
        }
        write_checkpoint(self.folder, state)
        policy.save(self.folder, data=self.training_set.fingerprint)
        result = new_result(self.agent, self.folder, self.args, self.training_set, self.device)
        result["refinement"] = self.refiner.record if self.refiner else None
        result["step"], result["evaluations"] = self.step, self.evaluations
        if final := self.evaluations[-self.args.final_evaluations :] if done else []:
            result["return"] = float(np.mean([e["return"] for e in final]))
            result["score"] = (
                float(np.mean([e["score"] for e in final])) if "score" in final[0] else None
            )
        return write_result(result)

    def steps(self) -> Iterator[int]:
        """The numbers, from 1, of the updates that remain in this launch."""
        total = self.args.steps
        remaining = range(self.step + 1, min(total, self.args.stop_after or total) + 1)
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
        if evaluates and self.scorer is not None:
            scores = self.scorer(self.policy(), EVALUATION_SEED + 1000 * args.seed)
            self.evaluations.append({"step": step, **scores})
            self._log("eval", scores)
            self.progress.set_postfix(scores, refresh=False)
        if saves:
            self._save()

    def finish(self) -> Result:
        """Save, and print the result. The last line is the score or, failing that, an estimate."""
        args, refiner, done = self.args, self.refiner, self.step == self.args.steps
        result = self._save()
        if done and refiner and args.save_build and args.save_build != self.saved_build:
            refiner.save(args.save_build)
            self.saved_build = args.save_build
            self._save()
            print(f"The refined reward is now the build {args.save_build}.")
        if done and args.eval_episodes and self.scorer is None and self.training_set.provenance:
            try:
                name = self.training_set.require_build("An estimate").name
                found = evaluate(
                    name, {"run": self.policy()}, seed=args.seed, device=str(self.device)
                )
                result["estimate"] = estimate_record(found["run"], found)
                write_result(result)
            except LeaseError as error:
                warnings.warn(f"There is no estimate. {error}", LeaseWarning, stacklevel=2)
        print(*closing_lines(result, done), sep="\n")
        return result


def _import_wandb() -> Any:
    try:
        import wandb
    except ImportError as error:
        raise LeaseError("--wandb-project needs Weights & Biases: pip install wandb") from error
    return wandb
