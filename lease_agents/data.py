"""An agent's training data: a Minari dataset as tensors on the device, and how to sample it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import minari
import numpy as np
import torch
from torch import Tensor

from lease_envs import LeaseError, load_dataset
from lease_envs.base.arrays import moments
from lease_envs.base.files import fingerprint, require_known_format
from lease_envs.builds.build import Build, find_build
from lease_envs.builds.export import DATASET_FORMAT, PROVENANCE_KEY, dataset_exists, export_dataset
from lease_envs.builds.loading import open_build
from lease_envs.builds.names import dataset_id, name_of_env
from lease_envs.data.minari_reader import open_id
from lease_envs.learning.policy import Policy
from lease_envs.learning.rewards.reward import scale_and_offset
from lease_envs.tasks.table import TASKS, Task


class Batch(NamedTuple):
    """Observations are standardised and actions lie in [-1, 1]."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    continues: Tensor
    """0 where the episode terminated, else 1. A time limit does not end the value."""


@dataclass(frozen=True)
class Source:
    """The Minari dataset of a run, and the build that it came from, if any."""

    dataset: minari.MinariDataset

    @cached_property
    def provenance(self) -> dict[str, Any]:
        made = self.dataset.storage.metadata.get(PROVENANCE_KEY, {})
        require_known_format(made.get("format", 0), DATASET_FORMAT, self.dataset.storage.data_path)
        return made

    @property
    def task(self) -> Task | None:
        return TASKS.get(self.provenance.get("task", ""))

    def require_build(self, flag: str) -> Build:
        if not self.provenance:
            raise LeaseError(
                f"{flag} needs a build, and {self.dataset.id} did not come from one. "
                f"Pass --env-id LEASE-NAME, or turn {flag} off."
            )
        return open_build(self.provenance["build"], self.provenance["fingerprint"])

    def __str__(self) -> str:
        if not (made := self.provenance):
            return f"Data: {self.dataset.id}, with its own rewards."
        settings = made["settings"]
        return (
            f"Data: {self.dataset.id}, source {made['source']} ({made['data']['origin']}).\n"
            f"Reward: {settings['model']} model, transform {settings['reward_transform']}, from "
            f"{made['labels']['count']} labels ({made['labels']['origin']})."
        )


def open_source(env_id: str | None, minari_id: str | None) -> Source:
    if (env_id is None) == (minari_id is None):
        raise LeaseError(
            "Name the data with exactly one of --env-id (such as LEASE-hopper-medium-expert) and "
            "--dataset-id (a Minari id)."
        )
    if env_id is not None:
        build = open_build(name_of_env(env_id))
        if not dataset_exists(build.name):
            export_dataset(build)
        minari_id = dataset_id(build.name)
    source = Source(open_id(str(minari_id)))
    made = source.provenance
    if env_id is not None:
        open_build(build.name, made.get("fingerprint", "none"))
    elif made and find_build(made["build"]):
        open_build(made["build"], made["fingerprint"])
    return source


def control_rewards(control: str, source: Source, seed: int) -> np.ndarray:
    """What a control run trains on in place of the dataset's rewards."""
    steps = source.dataset.total_steps
    if control == "constant":
        return np.ones(steps, np.float32)
    if control == "random":
        return np.random.default_rng(seed).random(steps, np.float32)
    build = source.require_build("--control true")
    if (rewards := build.true_rewards) is None:
        raise LeaseError(f"The data of {build.name} had no rewards. Choose another --control.")
    # The agents' settings suit the learned reward's scale; on another, the control would lose.
    scale, offset = scale_and_offset(rewards, source.provenance["settings"]["reward_transform"])
    return rewards[build.data.complete] * scale + offset


def episode_weights(rewards: np.ndarray, starts: np.ndarray, temperature: float) -> np.ndarray:
    """exp(return / temperature) for each episode, with the returns scaled to [0, 1].

    Returns are summed after subtracting the data's mean reward. Preferences leave a reward's
    offset free, and without this a positive offset would favour long episodes, whatever was taught.
    """
    centred = rewards.astype(np.float64) - rewards.mean(dtype=np.float64)
    returns = np.add.reduceat(centred, starts)
    return np.exp((returns - returns.max()) / max(np.ptp(returns), 1e-9) / temperature)


class TrainingData:
    """`weighting` is the temperature of `episode_weights`, or None to draw all steps alike."""

    def __init__(self, source: Source, weighting: float | None, device: torch.device) -> None:
        data = load_dataset(source.dataset)
        if data.rewards is None and not source.provenance:
            raise LeaseError(
                f"{source.dataset.id} has no rewards. Learn some with `lease build NAME --dataset "
                f"{source.dataset.id} --labels FILE`, then train on --env-id LEASE-NAME."
            )
        rewards = np.zeros(len(data), np.float32) if data.rewards is None else data.rewards
        self.fingerprint = fingerprint(data.fingerprint, rewards)
        self.observation_size, self.action_size = data.observations.shape[1], data.actions.shape[1]
        self._mean, self._std = moments(data.observations[data.spread_rows(1_000_000)])
        self._low, self._high = data.action_low, data.action_high
        self._starts, self._lengths = data.episode_starts, data.episode_lengths
        self._weighting, self.device = weighting, device
        self._steps = Batch(
            self.standardise(data.observations),
            self._tensor((data.actions - self._low) / (self._high - self._low) * 2 - 1),
            self._tensor(np.zeros(len(data))),
            self.standardise(data.next_observations),
            self._tensor(~data.terminations),
        )
        self._cumulative = torch.zeros(len(data), dtype=torch.float64, device=device)
        self.set_rewards(rewards)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.device)

    def standardise(self, observations: np.ndarray) -> Tensor:
        return self._tensor((observations - self._mean) / self._std)

    def raw_actions(self, actions: Tensor) -> np.ndarray:
        """From [-1, 1] to the data's own units."""
        return self._low + (actions.cpu().numpy() + 1) / 2 * (self._high - self._low)

    def set_rewards(self, rewards: np.ndarray) -> None:
        """Copy in new rewards and the sampling weights that follow from them, in place."""
        weights = np.ones(len(self._starts))
        if self._weighting is not None:
            weights = episode_weights(rewards, self._starts, self._weighting)
        cumulative = np.repeat(weights, self._lengths).cumsum()
        self._cumulative.copy_(torch.from_numpy(cumulative / cumulative[-1]))
        self._steps.rewards.copy_(torch.from_numpy(rewards))

    def batch(self, uniform: Tensor) -> Batch:
        """The steps that draws from [0, 1) choose, in float64 so that no row is out of reach."""
        rows = torch.searchsorted(self._cumulative, uniform, right=True)
        return Batch(*(column.index_select(0, rows) for column in self._steps))

    def policy(self, actor: Any) -> Policy:
        """The stored form of a stack of one network whose first outputs, through tanh, act."""
        layers = [
            (weight[0].T.detach().cpu().numpy(), bias[0, 0].detach().cpu().numpy())
            for weight, bias in zip(actor.weights, actor.biases, strict=True)
        ]
        weight, bias = layers.pop()
        layers.append((weight[: self.action_size], bias[: self.action_size]))
        return Policy(layers, self._mean, self._std, self._low, self._high)
