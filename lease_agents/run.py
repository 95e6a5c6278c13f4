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
from lease_agents.results import (
    EVALUATION_SEED,
    Result,
    closing_lines,
    estimate_record,
    new_result,
)
from lease_envs import (
    LeaseError,
    LeaseWarning,
    Policy,
    Refiner,
    RunFolder,
    TrainingSet,
    evaluate,
    make_scorer,
    optional_module,
    progress,
)


class Run:
    """One run of an agent. Entering it claims its folder and, with `args.resume`, restores `parts`.

    Args:
        agent: The agent's name.
        args: Its settings.
        training_set: What it trains on.
        parts: Everything with a `state_dict`, by name: networks, optimiser and so on.
        generator: The source of all of training's random numbers.
        policy: Returns the current policy in its stored form.
        refiner: The reward's refiner, if the run has one.
    """

    def __init__(
        self,
        agent: str,
        args: flags.RunArgs,
        training_set: TrainingSet,
        *,
        parts: Mapping[str, Any],
        generator: torch.Generator,
        policy: Callable[[], Policy],
        refiner: Refiner | None = None,
    ) -> None:
        self.agent = agent
        self.args = args
        self.training_set = training_set
        self.generator = generator
        self.device = generator.device
        self.policy = policy
        self.refiner = refiner
        self.build_to_save: str | None = vars(args).get("save_build")
        self.parts = {**parts, **({"refiner": refiner} if refiner else {})}
        self.scorer = make_scorer(self.training_set, args.eval_env_id, args.eval_episodes)
        self.step = 0
        self.wandb_id = uuid.uuid4().hex
        self.evaluations: list[dict[str, float]] = []
        self.saved_build: str | None = None
        self.gains: list[dict[str, Any]] = []
        self.wandb = optional_module("wandb", "wandb") if args.wandb_project else None

    def __enter__(self) -> Self:
        args = self.args
        if args.resume is not None:
            self._restore(args.resume)
        if self.build_to_save and self.build_to_save != self.saved_build:
            Refiner.check_name(self.build_to_save)
        self.rewards()  # Every refusal comes before a folder is made.
        name = f"{self.agent}-{self.training_set.dataset.id}-seed{args.seed}"
        with ExitStack() as stack:
            self.files = stack.enter_context(RunFolder.claim(args.run_folder, args.resume, name))
            self.folder = self.files.path
            self._save()
            self.writer = stack.enter_context(
                SummaryWriter(str(self.folder), purge_step=self.step + 1)
            )
            if self.wandb is not None:
                self.wandb.init(
                    project=args.wandb_project,
                    dir=self.folder,
                    id=self.wandb_id,
                    resume="allow",
                    config=flags.stored_settings(args),
                )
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
        """Return the rewards to start training on: the dataset's, the control's or the
        refiner's."""
        if self.refiner is not None:
            return self.refiner.rewards()
        return self.training_set.rewards(vars(self.args).get("control"), self.args.seed)

    def _restore(self, folder: Path) -> None:
        state = RunFolder(folder).read_checkpoint(self.agent)
        flags.check_same_run(self.args, state["settings"])
        if not self.training_set.has_fingerprint(state["data"]):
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
        self.step = state["step"]
        self.evaluations = state["evaluations"]
        self.saved_build = state["saved_build"]
        self.wandb_id = state["wandb"]

    def _save(self) -> Result:
        policy = self.policy()
        done = self.step == self.args.steps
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
        self.files.write_checkpoint(state)
        result = new_result(self.agent, self.folder, self.args, self.training_set, self.device)
        result["refinement"] = self.refiner.record if self.refiner else None
        result["step"] = self.step
        if self.gains:
            result["gains"] = self.gains
        result["evaluations"] = self.evaluations
        if final := self.evaluations[-self.args.final_evaluations :] if done else []:
            result["return"] = float(np.mean([e["return"] for e in final]))
            result["logged_return"] = self.training_set.logged_return
            result["score"] = (
                float(np.mean([e["score"] for e in final])) if "score" in final[0] else None
            )
        self.files.write_policy(policy, result, self.training_set.fingerprint)
        return result

    def steps(self) -> Iterator[int]:
        """Yield the numbers, counted from 1, of the updates that remain in this launch."""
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
        self.step = step
        args = self.args
        saves = step % args.checkpoint_every == 0
        evaluates = step == args.steps or step % args.eval_every == 0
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
        args = self.args
        done = self.step == args.steps
        result = self._save()
        if done and self.refiner and self.build_to_save and self.build_to_save != self.saved_build:
            self.refiner.save(self.build_to_save)
            self.saved_build = self.build_to_save
            self._save()
            print(f"The refined reward is now the build {self.saved_build}.")
        if done and args.eval_episodes and self.scorer is None and self.training_set.provenance:
            try:
                build = self.training_set.require_build("An estimate")
                found = evaluate(build, {"run": self.policy()}, device=str(self.device))
                result["estimate"] = estimate_record(found["run"], found)
                self.files.write_policy(self.policy(), result, self.training_set.fingerprint)
            except LeaseError as error:
                warnings.warn(f"There is no estimate. {error}", LeaseWarning, stacklevel=2)
        print(*closing_lines(result, done), sep="\n")
        return result
