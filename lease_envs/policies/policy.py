"""The stored policy that every agent ends with. It runs on NumPy alone."""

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
from lease_envs.data.limits import allowed_actions
from lease_envs.data.memory import Memory
from lease_envs.data.observations import as_rows
from lease_envs.data.transitions import Transitions
from lease_envs.policies import policy_file
from lease_envs.policies.chunking import Chunking
from lease_envs.policies.familiarity import Coverage
from lease_envs.policies.integral_action import IntegralAction
from lease_envs.policies.monitor import Monitor
from lease_envs.policies.networks import ACTIVATIONS, Layers, layers_of, outputs
from lease_envs.policies.remembering import LARGEST_READING, Controller, Remembering

Observations = ArrayLike | Mapping[str, ArrayLike]
LARGEST_INPUT = 1e4
"""Standardised inputs are clipped to this, so that no sum in the network can overflow."""


@dataclass(frozen=True, kw_only=True)
class Policy:
    """A deterministic controller from the plant's readings to actions, in the data's own units.

    Get one from `load_policy`, `Build.guide` or `Policy.from_network`. Call `reset` whenever an
    episode begins.

    Attributes:
        channels: The names, roles and limits of its readings and actions.
        layers: Each layer's weight [out, in] and bias [out].
        observation_mean: The mean that standardises the network's inputs.
        observation_std: Their standard deviation.
        action_low: [A]: the actions' lower limits.
        action_high: [A]: the actions' upper limits.
        derived: Whether those inputs are derived features, rather than the observation itself.
        squash: How outputs become actions. `tanh` and `clip` bring them into [-1, 1], which is then
            scaled to the limits. `argmax` picks a discrete action.
        activation: `relu`, `tanh` or `silu`.
        reach: [A]: how far a correction of 1 moves the squashed output, or a discrete logit.
        guided_scale: The factor on `guided_observations`. Only a guided env's guide has one.
        correction: A residual network, whose outputs are brought into [-1, 1] and scaled by
            `reach`. It takes the same inputs as `layers`, or the wider, unscaled form of
            `guided_observations`.
        correction_activation: That network's activation, if it is not `activation`.
        correction_squash: `clip` or `tanh`: how its outputs are brought into [-1, 1].
        chunking: If it is set, the outputs are a plan of several actions, and are not squashed.
        integral_action: If it is set, it turns the changes of the outputs into moves.
        coverage: The reference points of `familiarity`.
        monitor: What lowers `familiarity` when a sensor freezes or the plant changes.
        usual_readings: [O]: what the ONNX file substitutes for a sensor that has no earlier value.
        holds_logged_rows: Whether those points are logged rows, which an export must disguise.
        doubts: The reasons not to deploy it.

    Examples:
        >>> policy = lease_envs.load_build("tank").guide
        >>> policy.reset()
        >>> policy(np.array([[50, 60], [55, 40]])).shape
        (2, 1)
        >>> float(policy.familiarity({"PV": 500, "SP": 60}))
        0.0
    """

    channels: Channels
    layers: Layers
    observation_mean: Array
    observation_std: Array
    action_low: Array
    action_high: Array
    derived: bool = False
    squash: str = "tanh"
    activation: str = "relu"
    reach: Array | None = None
    guided_scale: float | None = None
    correction: Layers | None = None
    correction_activation: str | None = None
    correction_squash: str = "clip"
    chunking: Chunking | None = None
    integral_action: IntegralAction | None = None
    coverage: Coverage | None = None
    monitor: Monitor | None = None
    usual_readings: np.ndarray | None = None
    holds_logged_rows: bool = False
    doubts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("activation", self.correction_activation or self.activation, ACTIVATIONS)
        check_choice("squash", self.squash, ("tanh", "clip", "argmax"))
        check_choice("squash", self.correction_squash, ("tanh", "clip"))

    @classmethod
    def from_network(
        cls,
        network: Any,
        data: Transitions,
        squash: str = "tanh",
        derived: bool = False,
        chunking: Chunking | None = None,
    ) -> Self:
        """Convert a torch actor, and verify the copy against it on logged observations.

        Args:
            network: A chain of `torch.nn.Linear` layers, or an ensemble of one member in `weights`
                [1, in, out] and `biases`. Its first outputs are the actions before `squash`, or the
                logits of discrete ones.
            data: The logs that it was trained on.
            squash: `tanh` or `clip`.
            derived: Whether it takes `data.standardised(observations)`, rather than observations
                that are standardised by `data.observation_moments`.
            chunking: If it is given, the outputs are its flattened `offsets`.

        Returns:
            The policy.

        Raises:
            LeaseError: If the format cannot hold the network, or its weights are not finite.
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
            coverage=Coverage.for_alarms(data),
            monitor=Monitor.of(data.with_past()) if channels.memory else None,
            usual_readings=data.observation_moments[0][: len(channels.readings)],
        )

    def with_correction(self, network: Any, data: Transitions) -> Self:
        """Add a residual network from the guided env. `network` takes `self.inputs`."""
        layers, activation = layers_of(network, self._probes(data), len(data.action_low))
        if self.reach is None or activation != self.activation:
            raise LeaseError(f"Correct a build's `guide`, with a {self.activation} network.")
        return replace(self, correction=layers)

    def _probes(self, data: Transitions) -> np.ndarray:
        return self.inputs(data.with_past(self.memory.steps).observations[data.spread_rows(64)])

    @property
    def observation_names(self) -> tuple[str, ...]:
        """The names of the readings that it takes, in order."""
        return self.channels.reading_names

    @property
    def action_names(self) -> tuple[str, ...]:
        """The names of the actions that it gives, in order."""
        return self.channels.action_names

    @cached_property
    def memory(self) -> Memory:
        return Memory(self.channels)

    @cached_property
    def _features(self) -> Features:
        return Features.for_policy(self.channels)

    @cached_property
    def reading_features(self) -> Features:
        """The features in which familiarity is measured."""
        return Features.of_readings(self.channels)

    @cached_property
    def controller(self) -> Controller:
        return Controller(self.memory, self.chunking, self.integral_action, self.monitor)

    @cached_property
    def _past(self) -> Remembering:
        past = Remembering(self.act, self.channels)
        past.controller = self.controller
        return past

    @property
    def state_size(self) -> int:
        """The width of the ONNX file's `state`, or 0 if it has none."""
        return self.controller.state_size

    def reset(self) -> None:
        """Forget the history. Call it when an episode begins."""
        self._past.reset()

    def __call__(
        self,
        observations: Observations,
        corrections: ArrayLike | None = None,
        *,
        applied: ArrayLike | None = None,
    ) -> np.ndarray:
        """Choose actions. A policy with memory keeps a history for each row.

        Args:
            observations: Readings [..., O], or dicts or a data frame of them by name. The env's
                observations, which hold their own history, work too.
            corrections: [..., A]: a guided agent's outputs. Only a build's `guide` takes them.
            applied: [..., A]: what the actuators really got at the last step, such as under manual
                control. The policy moves on from there. By default its own last actions.

        Returns:
            Actions [..., A] within their limits, or indices [...] of discrete ones.

        Raises:
            LeaseError: If a reading is missing or not finite, or the number of rows has changed
                since the last `reset`.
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
        act = partial(self.act, corrections=moves)
        actions = self._past.step(x.reshape(-1, x.shape[-1]), act, applied)
        return actions.reshape(leading + actions.shape[1:])[()]

    def inputs(self, observations: Array) -> Array:
        """Compute the networks' inputs from the env's observations."""
        values = self._features(observations) if self.derived else observations
        standardised = (values - self.observation_mean) / self.observation_std
        return standardised.clip(-LARGEST_INPUT, LARGEST_INPUT)

    def guided_observations(self, observations: Array) -> Array:
        """Compute what an agent sees in the guided env: `inputs` and this guide's action, scaled.

        Raises:
            LeaseError: If this is not the env's own guide. Another one may have another `reach`.
        """
        if self.guided_scale is None:
            raise LeaseError(
                "Only the guided env's own guide gives its observations and applies its agent's "
                "corrections. Use env.unwrapped.guide for both."
            )
        return self.guided_scale * self._inputs_and_action(observations)

    def _inputs_and_action(self, observations: Array) -> Array:
        """Append this guide's action to `inputs`, and a 0 for each computed channel.

        `inputs` leaves those channels out. With the zeros the result is always wider than
        `observations`, so an agent that is given the wrong one of the two fails.
        """
        xp = namespace(observations)
        x = self.inputs(observations)
        parts = [x, xp.tanh(outputs(self.layers, self.activation, x))]
        if computed := self.channels.computed:
            parts.append(0 * observations[:, computed])
        return xp.concatenate(parts, axis=1)

    def _corrections(self, observations: Array, inputs: Array) -> Array:
        assert self.correction is not None
        if self.correction[0][0].shape[1] > len(self.observation_mean):
            inputs = self._inputs_and_action(observations)
        y = outputs(self.correction, self.correction_activation or self.activation, inputs)
        return namespace(y).tanh(y) if self.correction_squash == "tanh" else y

    def act(self, observations: Array, corrections: Array | None = None) -> Array:
        """Map the env's observations [N, O] to actions.

        Under `chunking` or `integral_action` it gives only what those turn into actions.
        It validates nothing and keeps no state, and it runs on arrays or on tensors.
        """
        xp = namespace(observations)
        x = self.inputs(observations)
        y = outputs(self.layers, self.activation, x)
        if self.chunking is not None:
            return self.chunking.plans(self.channels, observations, y)
        if self.squash == "tanh":
            y = xp.tanh(y)
        if corrections is None and self.correction is not None:
            corrections = self._corrections(observations, x)
        if corrections is not None:
            y = y + corrections.clip(-1, 1) * self.reach
        if self.squash == "argmax":
            return y.argmax(-1)
        actions = (y + 1) / 2 * (self.action_high - self.action_low) + self.action_low
        if self.integral_action is not None:
            return actions
        actions = actions.clip(self.action_low, self.action_high)
        return allowed_actions(self.memory, observations, actions)

    def convert(self, convert: Callable[[Array], Array]) -> Self:
        """Move a guide to another kind of array, such as tensors on a GPU, for `act`."""
        names = ("observation_mean", "observation_std", "action_low", "action_high", "reach")
        layers = [(convert(weight), convert(bias)) for weight, bias in self.layers]
        return replace(self, layers=layers, **{n: convert(getattr(self, n)) for n in names})

    def familiarity(self, observations: Observations) -> np.ndarray:
        """Score how far readings lie within the training data: an out-of-distribution score.

        Args:
            observations: Readings [..., O], in any form that the policy takes.

        Returns:
            [...]: about 1 within the logs, and falling towards 0 outside them. Below 0.5 is an
            alarm, and a reading that is not finite gives 0. For the readings that a plant's policy
            has just acted on, it also falls if a sensor has frozen or the plant has changed.

        Raises:
            LeaseError: If the policy was saved without its reference points.
        """
        if self.coverage is None:
            raise LeaseError(
                "This policy was saved without a record of its training data. Run its agent with "
                "--resume and the run's folder, which saves it again."
            )
        x = as_rows(observations, self.channels)
        readings = x.reshape(-1, x.shape[-1])[:, : len(self.channels.readings)]
        sound = abs(readings) < LARGEST_READING
        found = self.coverage.familiarity(self.reading_features(np.where(sound, readings, 0)))
        return (found * sound.all(axis=1) * self._past.health(readings)).reshape(x.shape[:-1])

    def without_logged_rows(self) -> Self:
        if self.coverage is None or not self.holds_logged_rows:
            return self
        return replace(self, coverage=self.coverage.blurred(), holds_logged_rows=False)

    def save(self, path: str | PathLike[str], **provenance: str) -> None:
        """Store the policy, for `load_policy` and the commands.

        Args:
            path: A file, or a run's folder.
            **provenance: Texts to add to the file's metadata.

        Raises:
            LeaseError: If a weight is not finite.
        """
        policy_file.write(vars(self.without_logged_rows()), path, provenance)


def read_policy(run_folder: str | PathLike[str]) -> Policy:
    """Read a policy file alone. `load_policy` adds the doubts that the rest of its run holds."""
    return Policy(**policy_file.read(run_folder))
