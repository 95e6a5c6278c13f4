"""Learning what a build holds, and laying it out as a manifest and files."""

import contextlib
import json
from dataclasses import replace

from lease_envs.base.arrays import named_arrays
from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import Build, find_build
from lease_envs.builds.inputs import BuildInputs
from lease_envs.builds.logs import data_files, describe_data
from lease_envs.builds.manifest import Contents, Files, Notes, Transform
from lease_envs.builds.names import build_names
from lease_envs.builds.structure import find_structure, learning_states
from lease_envs.data.transitions import Transitions
from lease_envs.dynamics.ensemble import Fitted, dynamics_key
from lease_envs.dynamics.termination import Classifier
from lease_envs.rewards.cross_validation import measure
from lease_envs.rewards.reward import Reward
from lease_envs.settings import Settings


def transform_of(reward: Reward) -> Transform:
    return {"scale": reward.scale, "offset": reward.offset, "keep_widths": [*reward.keep_widths]}


def places(inputs: BuildInputs) -> Notes:
    notes: Notes = {}
    if given := inputs.read.given():
        notes["read"] = json.loads(json.dumps(given))
    if inputs.location:
        notes["location"] = inputs.location
    if inputs.label_files:
        notes["label_files"] = [str(path) for path in inputs.label_files]
    return notes


def completed(settings: Settings, data: Transitions, piece_length: int | None) -> Settings:
    """Fill in the settings that depend on the logs' structure."""
    limit = piece_length or int(data.episode_lengths.max())
    return settings.for_channels(data.channels).filled(max_episode_steps=limit)


def _stored_dynamics(name: str, states: Transitions, settings: Settings) -> Fitted | None:
    """Find a transition model of the same data and settings in a stored build.

    The build that is being replaced qualifies with any seed. Another build needs the same seed too,
    so that training would only repeat it. The noise calibration depends on the reward, and is not
    reused.
    """
    key = dynamics_key(states, settings.dynamics)
    for other in sorted(build_names(), key=lambda other: other != name):
        with contextlib.suppress(LeaseError):  # An unreadable build has nothing to pass on.
            if (build := find_build(other)) is None:
                continue
            record = build.manifest["results"]["dynamics"].copy()
            if record["key"] == key and (other == name or record["seed"] == settings.seed):
                record.pop("noise_scale", None)
                # The judge's split follows from the seed, and its members must not have seen it.
                evaluation_ensemble = (
                    build.evaluation_ensemble if build.settings.seed == settings.seed else None
                )
                return Fitted(
                    replace(build.dynamics, noise_scale=None), record, evaluation_ensemble
                )
    return None


def learn(
    name: str,
    inputs: BuildInputs,
    *,
    overrides: list[str],
    device: str | None,
    earlier: Build | None = None,
    with_judge: bool = True,
) -> tuple[Contents, Files]:
    """Run Algorithm 1, and return the build's manifest entries and files.

    An `earlier` build that is being updated passes on its transition model, if its logs are
    unchanged.
    """
    from lease_envs.algorithm import lease  # Opening a build needs no torch.
    from lease_envs.base.devices import choose_device

    place = choose_device(device)
    structure = find_structure(inputs.data, inputs.train, inputs.settings, inputs.imagined)
    data = structure.data
    states = learning_states(data, structure.piece_length)
    settings = completed(inputs.settings, data, structure.piece_length)
    trained = None
    if earlier and earlier.has_states_of(data):
        trained = Fitted(
            earlier.dynamics, earlier.manifest["results"]["dynamics"], earlier.evaluation_ensemble
        )
    learned = lease(
        states,
        inputs.train,
        settings,
        features=structure.features,
        imagined=inputs.imagined,
        task=inputs.task,
        trained=trained or _stored_dynamics(name, states, settings),
        with_judge=with_judge,
        device=place,
    )
    world = learned.world
    stored = {"pretrained": learned.pretrained, "selected": world.reward}
    measured = stored | ({"refined": learned.update.reward} if learned.update else {})
    contents: Contents = {
        **replace(inputs, settings=learned.settings).origin(),
        "inputs_fingerprint": inputs.fingerprint,
        "description": describe_data(data),
        **places(inputs),
        "overrides": overrides,
        "max_episode_steps": world.ends.longest,
        "structure": {
            "reward_features": [[*feature] for feature in structure.features.listed],
            "piece_length": structure.piece_length,
            "ending": learned.ending.reason,
            "ending_source": learned.ending.source,
        },
        "transforms": {which: transform_of(reward) for which, reward in stored.items()},
        "results": {
            "dynamics": learned.dynamics_record,
            "termination": learned.termination_record,
            **measure(learned.results, measured, states, inputs.test, learned.settings),
        },
    }
    records = {
        "labels": inputs.train,
        "test_labels": inputs.test,
        "imagined_labels": inputs.imagined if len(inputs.imagined) else None,
        "dynamics": world.dynamics,
        "judge_dynamics": learned.evaluation_ensemble,
        "termination": world.ends.rule if isinstance(world.ends.rule, Classifier) else None,
        "failure": world.ends.failure,
        "verdicts": learned.update.pseudo if learned.update else None,
        **{f"reward_{which}": reward.model for which, reward in stored.items()},
    }
    files = {stem: dict(named_arrays(item)) for stem, item in records.items() if item is not None}
    files |= data_files(data)
    low, high = world.stepper.observation_bounds(states)
    files["env"] = {
        "start_states": states.observations[states.episode_starts],
        "start_rows": states.episode_starts,
        "observation_low": low,
        "observation_high": high,
        "action_low": data.action_low,
        "action_high": data.action_high,
    }
    if data.rewards is not None:
        files["true_rewards"] = {"rewards": data.rewards}
    return contents, files
