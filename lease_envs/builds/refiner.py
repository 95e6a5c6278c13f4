"""Algorithm 1's loop for any agent: rollouts of its current policy, then one refit of the
reward."""

import dataclasses
from copy import deepcopy
from dataclasses import asdict
from typing import TypedDict

import numpy as np
import torch

from lease_envs.algorithm import generate_pairs
from lease_envs.base.arrays import from_named_arrays, named_arrays
from lease_envs.base.devices import choose_device, seeded
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint, locked
from lease_envs.base.options import Value, check_choice
from lease_envs.builds.build import Build
from lease_envs.builds.export import check_id_is_free, export_dataset
from lease_envs.builds.learning import transform_of
from lease_envs.builds.making import load_or_build, open_with_guide
from lease_envs.builds.names import build_folder
from lease_envs.builds.store import write_build
from lease_envs.data.transitions import Act
from lease_envs.rewards.cross_validation import measure
from lease_envs.rewards.refinement import (
    RefinementRecord,
    unlabelled,
    update_reward,
    warn_of_unrefined_reward,
)
from lease_envs.rewards.reward import Reward
from lease_envs.settings import GENERIC_SELECTION, Settings
from lease_envs.tasks.table import TASKS

ROUNDS = 10
"""The generated pairs are gathered in this many equal rounds."""


def check_name_is_free(name: str, replace: bool = False) -> None:
    """Refuse a name under which a run's refined reward cannot be saved."""
    if name in TASKS or (build_folder(name).exists() and not replace):
        raise LeaseError(f"The name {name} is taken by a task or a build. Choose another.")
    check_id_is_free(name)


def save_refined(
    name: str,
    base: Build,
    *,
    reward: Reward,
    settings: Settings,
    record: RefinementRecord,
    overrides: list[str],
    replace: bool,
) -> Build:
    """Store `base` under a new name, with the reward that a run refined."""
    files = {stem: base.arrays(stem) for stem in base.manifest["files"] if stem != "verdicts"}
    files["reward_selected"] = dict(named_arrays(reward.model))
    data = dataclasses.replace(base.states, rewards=base.true_rewards)
    contents = deepcopy(base.manifest)
    rewards = {"pretrained": base.pretrained, "refined": reward, "selected": reward}
    results = contents["results"]
    results.update(measure(results, rewards, data, base.test_preferences, settings))
    results["refinement"] = record | {"during_a_run_on": base.name}
    results["refinement"]["selected"] = "refined" if record["pairs_kept"] else "pretrained"
    results["cross_validation"].pop("refined", None)
    contents["inputs_fingerprint"] = fingerprint(base.fingerprint, settings.flat())
    # The run's seed drew only the rollouts. The labels and the models came from the build's.
    contents["settings"] = settings.flat()
    contents["settings"]["seed"] = base.settings.seed
    contents["overrides"] = overrides
    contents["transforms"]["selected"] = transform_of(reward)
    with locked(build_folder(name)):
        check_name_is_free(name, replace)
        export_dataset(write_build(name, contents, files))
    return open_with_guide(name, "cpu")


class RefinerState(TypedDict):
    rounds: list[torch.Tensor]
    record: RefinementRecord | None
    model: dict[str, torch.Tensor]
    transform: tuple[float, float]


class Refiner:
    """Refines a build's reward while an agent trains, as the paper's Algorithm 1 does.

    Start the agent on `rewards()`, and call `step` after each update. Rollouts are gathered early
    in training, and then the reward is refitted once. The refiner has its own random streams, and
    leaves torch's as it found them.

    Only the paper's reward model is refined. The Bayesian one stays as it is, with a warning.

    Args:
        name: A build, or its name.
        total_steps: How many updates the agent will make.
        agent: `iql` or `cql`: whose column of Table II applies, unless the build overrode it.
        seed: Seeds the rollouts and the refit.
        gather_share: The share of training over which rollouts are gathered.
        device: Where the reward networks are refitted.
        **settings: Any of the refinement settings of `build`, such as `horizon`.

    Attributes:
        reward: The current reward, a function of observations and actions.
        record: None until the refit, and then the numbers of pairs made, dropped and kept.

    Raises:
        LeaseError: If a setting is invalid.
    """

    def __init__(
        self,
        name: str | Build,
        total_steps: int,
        *,
        agent: str = "iql",
        seed: int = 0,
        gather_share: float = 0.25,
        device: str = "cpu",
        **settings: Value,
    ) -> None:
        check_choice("agent", agent, ("cql", "iql"))
        if total_steps < 1 or not 0 < gather_share <= 1:
            raise LeaseError("Pass total_steps of 1 or more, and a gather_share within (0, 1].")
        self._build = build = load_or_build(name)
        given = {key: value for key, value in settings.items() if value is not None}
        column = asdict(getattr(build.task, agent)) if build.task else {}
        overridden = {*build.manifest["overrides"], *given}
        self._overrides = [key for key in asdict(GENERIC_SELECTION) if key in overridden]
        column = {key: value for key, value in column.items() if key not in self._overrides}
        self.settings = build.settings.updated(seed=seed, **column | given)
        if self.settings.reward.model != "paper":
            warn_of_unrefined_reward()
        self.reward: Reward = build.pretrained
        # Read now, so that replacing the build while an agent trains takes nothing away.
        self.channels = build.channels
        self._data = build.states
        self._world = build.world
        self._labels = build.preferences
        self._imagined = build.imagined_labels
        self.record: RefinementRecord | None = None
        self.update_step = max(1, round(gather_share * total_steps))
        self._rounds: list[np.ndarray] = []
        self._device = str(choose_device(device))

    def rewards(self) -> np.ndarray:
        """Compute the current reward on the logs.

        Returns:
            [N]: the reward of each step of the build's Minari dataset, in its order.
        """
        data = self._data
        return dataclasses.replace(self._world, reward=self.reward).logged_rewards(data)[
            data.complete
        ]

    def step(self, step: int, policy: Act) -> np.ndarray | None:
        """Gather any rollouts that are due, and refit the reward once all are there.

        Args:
            step: The number of updates that the agent has made.
            policy: Maps the env's observations [N, O] to sampled raw actions [N, A].

        Returns:
            The new `rewards()` at the one step that refits, and None at every other.
        """
        if self.record is not None or self.settings.refining.refinement == "fewer":
            return None
        if self.settings.reward.model != "paper":
            if step < self.update_step:
                return None
            self.record = RefinementRecord(pairs_made=0, pairs_dropped=0, pairs_kept=0)
            return self.rewards()
        rounds = min(ROUNDS, self.settings.refining.generated_pairs)
        while len(self._rounds) < min(rounds, step * rounds // self.update_step):
            self._gather(policy)
        if len(self._rounds) < rounds:
            return None
        generated = unlabelled(*np.concatenate(self._rounds, axis=1))
        labelled = self._imagined.after(self._labels.segments(self._data), self._data)
        update = update_reward(
            self.reward,
            data=self._data,
            labelled=labelled,
            generated=generated,
            settings=self.settings,
            device=self._device,
        )
        update.warn_if_empty()
        self.reward = update.reward
        self.record = update.record
        self._rounds = []
        return self.rewards()

    def _gather(self, policy: Act) -> None:
        done = len(self._rounds)
        settings = self.settings
        rng = settings.stream(f"rollouts {done}")
        count = len(range(done, settings.refining.generated_pairs, ROUNDS))
        with seeded(int(rng.integers(2**63))), torch.no_grad():
            starts = rng.integers(len(self._data), size=2 * count)
            pairs = generate_pairs(
                self._world,
                self._data,
                policy,
                starts=starts,
                horizon=settings.selection.horizon,
                rng=rng,
            )
        self._rounds.append(np.stack([pairs.first, pairs.second]))

    check_name = staticmethod(check_name_is_free)

    def save(self, name: str, replace: bool = False) -> None:
        """Store the refined reward as a new build, with the same logs and transition model.

        Args:
            name: The new build's name.
            replace: Overwrite a build of that name.

        Raises:
            LeaseError: If the reward has not been refitted yet, or the name is taken.
        """
        if self.record is None:
            raise LeaseError(
                f"There is no refined reward to save before step {self.update_step}, nor from a "
                "build with --refinement fewer."
            )
        save_refined(
            name,
            self._build,
            reward=self.reward,
            settings=self.settings,
            record=self.record,
            overrides=self._overrides,
            replace=replace,
        )

    def state_dict(self) -> RefinerState:
        """Collect the refiner's state, for a checkpoint.

        Returns:
            Tensors and plain values only, which `torch.load(weights_only=True)` reads back.
        """
        return {
            "rounds": [torch.from_numpy(pairs) for pairs in self._rounds],
            "record": self.record,
            "model": {key: torch.tensor(array) for key, array in named_arrays(self.reward.model)},
            "transform": (self.reward.scale, self.reward.offset),
        }

    def load_state_dict(self, state: RefinerState) -> None:
        """Restore the refiner from a checkpoint.

        Args:
            state: What `state_dict` returned.
        """
        self._rounds = [pairs.numpy() for pairs in state["rounds"]]
        self.record = state["record"]
        arrays = {key: tensor.numpy() for key, tensor in state["model"].items()}
        model = from_named_arrays(type(self.reward.model), arrays)
        scale, offset = state["transform"]
        self.reward = dataclasses.replace(self.reward, model=model, scale=scale, offset=offset)
