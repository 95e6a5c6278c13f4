"""What an agent trains on: a Minari dataset, and the build that it came from, if any."""

from dataclasses import dataclass, replace
from functools import cached_property

import minari
import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint, require_known_format
from lease_envs.builds import names
from lease_envs.builds.build import Build, find_build, load_build
from lease_envs.builds.export import (
    DATASET_FORMAT,
    dataset_exists,
    export_dataset,
    upgraded_provenance,
)
from lease_envs.builds.making import load_or_build
from lease_envs.builds.manifest import Provenance
from lease_envs.data.loading import load_dataset
from lease_envs.data.readers.minari import PROVENANCE_KEY, open_id
from lease_envs.data.transitions import Transitions
from lease_envs.rewards.reward import scale_and_offset
from lease_envs.tasks.table import TASKS, Task


@dataclass(frozen=True)
class TrainingSet:
    """What an agent trains on. Get one from `load_training_set`.

    Attributes:
        dataset: The Minari dataset.
        provenance: What the dataset says of the build that it came from, or None.
        build: That build, if it was named by its env. The steps are then read from it directly.
    """

    dataset: minari.MinariDataset
    provenance: Provenance | None
    build: Build | None = None

    @property
    def task(self) -> Task | None:
        """The build's task, if it has one."""
        return TASKS.get(self.provenance["task"] or "") if self.provenance else None

    @property
    def transform(self) -> str | None:
        """The build's `--reward-transform`."""
        return str(self.provenance["settings"]["reward_transform"]) if self.provenance else None

    @cached_property
    def data(self) -> Transitions:
        """The steps with their rewards, and with their history if the build has a memory."""
        if self.build is not None:
            states = self.build.states
            rewarded = replace(states, rewards=self.build.world.logged_rewards(states))
            return rewarded.only(states.complete)
        data = load_dataset(self.dataset).with_past()
        if data.rewards is None and not self.provenance:
            raise LeaseError(
                f"{self.dataset.id} has no rewards. Learn some with `lease build NAME --dataset "
                f"{self.dataset.id} --labels FILE`, then train on --env-id LEASE-NAME."
            )
        return data

    @cached_property
    def fingerprint(self) -> str:
        """A hash that identifies the steps and their rewards."""
        if self.build is not None:
            return self.build.fingerprint
        return fingerprint(self.data.fingerprint, self.rewards())

    def has_fingerprint(self, stored: object) -> bool:
        """Return whether a run's stored fingerprint is of this data, named by its env or by its
        dataset."""
        return stored == self.fingerprint or stored == replace(self, build=None).fingerprint

    @property
    def reward_doubt(self) -> str:
        """Why the build's reward is not to be trusted. Empty for any other dataset."""
        return self.provenance["doubt"] if self.provenance else ""

    @cached_property
    def logged_return(self) -> float | None:
        """The logs' mean true return, if it is known. A real score must exceed it to count."""
        made = self.provenance
        build = self.build or (made and find_build(made["build"]))
        if not build or (rewards := build.true_rewards) is None or build.piece_length:
            return None  # The return of a long run cannot be compared with an episode's.
        return float(rewards.sum(dtype=float)) / build.manifest["data"]["episodes"]

    def require_build(self, flag: str) -> Build:
        """Open the build that the dataset came from.

        Args:
            flag: The feature that needs it, for the error message.

        Returns:
            The build.

        Raises:
            LeaseError: If the dataset did not come from a build, or that build has been replaced.
        """
        if not self.provenance:
            raise LeaseError(
                f"{flag} needs a build, and {self.dataset.id} did not come from one. "
                f"Pass --env-id LEASE-NAME, or turn {flag} off."
            )
        return self.build or load_build(self.provenance["build"], self.provenance["fingerprint"])

    def rewards(self, control: str | None = None, seed: int = 0) -> np.ndarray:
        """Return the rewards to train on.

        Args:
            control: None for the dataset's rewards, or `constant`, `random` or `true` for a
                control.
            seed: Seeds the random control.

        Returns:
            [N]: the reward of each step of `data`.

        Raises:
            LeaseError: If `true` is asked for, and the source had no rewards.
        """
        steps = len(data := self.data)
        if control is None:
            return np.zeros(steps, np.float32) if data.rewards is None else data.rewards
        sign = -1 if self.transform == "negative" else 1  # It decides whether ending is good.
        if control == "constant":
            return np.full(steps, sign, np.float32)
        if control == "random":
            return sign * np.random.default_rng(seed).random(steps, np.float32)
        build = self.require_build("--control true")
        if (rewards := build.true_rewards) is None:
            raise LeaseError(f"The data of {build.name} had no rewards. Choose another --control.")
        # The agents' settings suit the learned reward's scale; on another, the control would lose.
        scale, offset = scale_and_offset(rewards, build.settings.reward.reward_transform)
        return rewards[build.data.complete] * scale + offset

    def __str__(self) -> str:
        if not (made := self.provenance):
            return f"Data: {self.dataset.id}, with its own rewards."
        settings = made["settings"]
        doubt = f"{self.reward_doubt}\n" if self.reward_doubt else ""
        return (
            f"{doubt}Data: {self.dataset.id}, source {made['source']} ({made['data']['origin']}).\n"
            f"Reward: {settings['model']} model, transform {settings['reward_transform']}, from "
            f"{made['labels']['count']} labels ({made['labels']['origin']})."
        )


def load_training_set(env_id: str | None = None, dataset_id: str | None = None) -> TrainingSet:
    """Load what an agent is to train on. Pass exactly one of the two ids.

    Args:
        env_id: A LEASE env, for its relabelled dataset. A task is built on first use.
        dataset_id: Any Minari dataset, which is downloaded if it is not in the store.

    Returns:
        The training set.

    Raises:
        LeaseError: If the dataset cannot be found, or does not match its build.

    Examples:
        >>> load_training_set("LEASE-tank").dataset.id
        'lease/tank-v0'
    """
    if (env_id is None) == (dataset_id is None):
        raise LeaseError(
            "Name the data with exactly one of --env-id (such as LEASE-hopper-medium-expert) and "
            "--dataset-id (a Minari id)."
        )
    if env_id is not None:
        build = load_or_build(names.name_of_env(env_id))
        if not dataset_exists(build.name):
            export_dataset(build)
        dataset_id = names.dataset_id(build.name)
    dataset = open_id(str(dataset_id))
    made = dataset.storage.metadata.get(PROVENANCE_KEY)
    require_known_format(made["format"] if made else 0, DATASET_FORMAT, dataset.storage.data_path)
    made = made and upgraded_provenance(made)
    if env_id is not None:
        return TrainingSet(
            dataset, made, load_build(build.name, made["fingerprint"] if made else "none")
        )
    if made and find_build(made["build"]):
        load_build(made["build"], made["fingerprint"])
    return TrainingSet(dataset, made)
