"""The policy that every agent ends with, run with NumPy alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os import PathLike
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lease_envs.base.arrays import Array, namespace
from lease_envs.base.errors import LeaseError
from lease_envs.base.options import check_choice
from lease_envs.data.channels import Channels
from lease_envs.data.features import Features
from lease_envs.data.limits import within_max_change
from lease_envs.data.memory import Memory
from lease_envs.data.observations import as_rows
from lease_envs.data.transitions import Transitions
from lease_envs.policies import policy_file
from lease_envs.policies.chunking import Chunking
from lease_envs.policies.familiarity import Coverage
from lease_envs.policies.networks import ACTIVATIONS, Layers, layers_of, outputs
from lease_envs.policies.remembering import Remembering, state_size

Observations = ArrayLike | Mapping[str, ArrayLike]
LARGEST_READING = 1e18
"""A sensor that gives more is as broken as one that gives NaN."""
LARGEST_INPUT = 1e4
"""In standard deviations. No sum in the network can then overflow."""


@dataclass(frozen=True, kw_only=True)
class Policy:
    """A deterministic network from the plant's readings to actions, in the data's own units."""

    channels: Channels
    layers: Layers
    observation_mean: Array
    """With `observation_std`, what standardises the network's inputs."""
    observation_std: Array
    action_low: Array
    action_high: Array
    derived: bool = False
    """Whether those inputs are the observation's derived features, or the observation itself."""
    squash: str = "tanh"
    """How outputs become actions. `tanh` and `clip` bring them into [-1, 1], which is then scaled
    to the bounds; `argmax` picks a discrete action."""
    activation: str = "relu"
    reach: Array | None = None
    """[A]: how far a correction of 1 moves the squashed output, or a discrete action's logit."""
    correction: Layers | None = None
    """A second network, whose outputs are clipped to [-1, 1] and applied as corrections."""
    chunking: Chunking | None = None
    """With it, the outputs are a plan of several actions, and are not squashed."""
    coverage: Coverage | None = None
    usual_readings: np.ndarray | None = None
    """What the ONNX file puts in a broken sensor's place."""
    holds_logged_rows: bool = False
    """Format 2 told its coverage by logged rows."""
    doubts: tuple[str, ...] = ()
    """Why it is not safe to deploy."""

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("squash", self.squash, ("tanh", "clip", "argmax"))

    @classmethod
    def from_network(
        cls,
        network: Any,
        data: Transitions,
        squash: str = "tanh",
        derived: bool = False,
        chunking: Chunking | None = None,
    ) -> Self:
        """The stored form of a torch actor, checked against the actor on logged observations.

        `network` takes observations standardised by `data.observation_moments`, or if `derived`,
        `data.standardised(observations)`. Its first outputs are the actions before `squash`, or
        the logits of discrete ones. It is made of `torch.nn.Linear` layers, or is a stack of one
        in `weights` [1, in, out] and `biases`. With `chunking`, they are its `offsets`, in a row.
        """
        bare = cls.from_layers([], data, squash=squash, derived=derived)
        if chunking is not None and not bare.memory.steps:
            raise LeaseError("Action chunks need a past. Train on `data.with_past(1)`.")
        size = len(data.action_low) * (chunking.steps if chunking else 1)
        layers, activation = layers_of(network, bare._probes(data), size)
        return replace(bare, layers=layers, activation=activation, chunking=chunking)

    @classmethod
    def from_layers(
        cls, layers: Layers, data: Transitions, *, squash: str = "tanh", derived: bool = False
    ) -> Self:
        channels = data.channels
        if not (data.has_past or derived):  # The network was given no past.
            channels = replace(channels, memory=None)
            if channels.limits_changes:
                raise LeaseError("--max-change needs a past. Train on `data.with_past()`.")
        mean, std = data.feature_moments if derived else data.observation_moments
        return cls(
            channels=channels,
            layers=layers,
            observation_mean=mean,
            observation_std=std,
            action_low=data.action_low,
            action_high=data.action_high,
            derived=derived,
            squash="argmax" if data.discrete else squash,
            coverage=Coverage.of(data),
            usual_readings=data.observation_moments[0][: len(channels.readings)],
        )

    def with_correction(self, network: Any, data: Transitions) -> Self:
        """This policy under an agent from the guided env. `network` takes `self.inputs`."""
        layers, activation = layers_of(network, self._probes(data), len(data.action_low))
        if self.reach is None or activation != self.activation:
            raise LeaseError(f"Correct a build's `guide`, with a {self.activation} network.")
        return replace(self, correction=layers)

    def _probes(self, data: Transitions) -> np.ndarray:
        return self.inputs(data.with_past(self.memory.steps).observations[data.spread_rows(64)])

    @property
    def observation_names(self) -> tuple[str, ...]:
        return self.channels.reading_names

    @property
    def action_names(self) -> tuple[str, ...]:
        return self.channels.action_names

    @cached_property
    def memory(self) -> Memory:
        return Memory(self.channels)

    @cached_property
    def _features(self) -> Features:
        return Features.for_policy(self.channels)

    @cached_property
    def reading_features(self) -> Features:
        """What its coverage is told in."""
        return Features.of_readings(self.channels)

    @cached_property
    def _past(self) -> Remembering:
        return Remembering(self.act, self.channels, self.chunking)

    @property
    def state_size(self) -> int:
        """Of the ONNX file's `state`: the past, and then any queue of actions. 0 if it has none."""
        queue = self.chunking.queue_size if self.chunking else 0
        return state_size(self.memory) + queue if self.memory.steps else 0

    def reset(self) -> None:
        """Call it when an episode begins. It does nothing for a policy without memory."""
        self._past.reset()

    def __call__(
        self, observations: Observations, corrections: ArrayLike | None = None
    ) -> np.ndarray:
        """Readings [..., O], or dicts of them by name, to actions [..., A] or indices [...].

        A policy with memory keeps it for each row. It also takes the env's observations, which
        hold their own past. A build's `guide` takes a guided agent's outputs as `corrections`.
        """
        x = as_rows(observations, self.channels)
        leading = x.shape[:-1]
        if not (sound := abs(x) < LARGEST_READING).all():
            name = self.memory.names[np.argwhere(~sound)[0, -1]]
            raise LeaseError(f"The policy got NaN or infinity in {name}. Check that sensor.")
        moves = None
        if corrections is not None:
            moves = np.asarray(corrections, np.float32)
            expected = (*leading, len(self.action_low))
            if self.reach is None or moves.shape != expected or not np.isfinite(moves).all():
                raise LeaseError(
                    f"Only a build's guide takes corrections, and they must be finite, of shape "
                    f"{expected}. These have shape {moves.shape}."
                )
            moves = moves.reshape(-1, expected[-1])
        actions = self._past.step(x.reshape(-1, x.shape[-1]), partial(self.act, corrections=moves))
        return actions.reshape(leading + actions.shape[1:])[()]

    def inputs(self, observations: Array) -> Array:
        """The networks' inputs, from the env's observations."""
        values = self._features(observations) if self.derived else observations
        standardised = (values - self.observation_mean) / self.observation_std
        return standardised.clip(-LARGEST_INPUT, LARGEST_INPUT)

    def act(self, observations: Array, corrections: Array | None = None) -> Array:
        """The env's observations [N, O] to actions, without checks, on arrays or on tensors.
        With `chunking`, to plans."""
        xp = namespace(observations)
        x = self.inputs(observations)
        y = outputs(self.layers, self.activation, x)
        if self.chunking is not None:
            return self.chunking.plans(self.channels, observations, y)
        if self.squash == "tanh":
            y = xp.tanh(y)
        if corrections is None and self.correction is not None:
            corrections = outputs(self.correction, self.activation, x)
        if corrections is not None:
            y = y + corrections.clip(-1, 1) * self.reach
        if self.squash == "argmax":
            return y.argmax(-1)
        actions = (y + 1) / 2 * (self.action_high - self.action_low) + self.action_low
        actions = actions.clip(self.action_low, self.action_high)
        return within_max_change(self.memory, observations, actions)

    def convert(self, convert: Callable[[Array], Array]) -> Self:
        """The same clone on other arrays, such as tensors on a GPU, for `act`."""
        names = ("observation_mean", "observation_std", "action_low", "action_high", "reach")
        layers = [(convert(weight), convert(bias)) for weight, bias in self.layers]
        return replace(self, layers=layers, **{n: convert(getattr(self, n)) for n in names})

    def familiarity(self, observations: Observations) -> np.ndarray:
        """[...]: from about 1 amid the logs towards 0. Below 0.5, the policy has left its data:
        only one logged step in a hundred is as unusual. A broken sensor gives 0."""
        if self.coverage is None:
            raise LeaseError(
                "This policy was saved without the extent of its data. Run its agent with "
                "--resume and the run's folder, which saves it again."
            )
        x = as_rows(observations, self.channels)
        readings = x.reshape(-1, x.shape[-1])[:, : len(self.channels.readings)]
        sound = abs(readings) < LARGEST_READING
        found = self.coverage.familiarity(self.reading_features(np.where(sound, readings, 0)))
        return (found * sound.all(axis=1)).reshape(x.shape[:-1])

    def without_logged_rows(self) -> Self:
        if self.coverage is None or not self.holds_logged_rows:
            return self
        return replace(self, coverage=self.coverage.blurred(), holds_logged_rows=False)

    def save(self, path: str | PathLike[str], **provenance: str) -> None:
        """Write to a file, or into a run's folder."""
        policy_file.write(vars(self.without_logged_rows()), path, provenance)


def read_policy(run_folder: str | PathLike[str]) -> Policy:
    """The policy that an agent saved in `run_folder`. The policy file's own path works too."""
    return Policy(**policy_file.read(run_folder))
