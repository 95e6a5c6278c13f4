"""Shadow mode: replaying real logs through a policy, to see where it would have acted otherwise."""

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.text import aligned, with_unit
from lease_envs.builds.build import Build
from lease_envs.builds.making import load_or_build
from lease_envs.builds.updating import read_new_logs
from lease_envs.data.options import ReadOptions
from lease_envs.data.sources import DatasetLike
from lease_envs.data.transitions import Transitions, one_hot
from lease_envs.policies.policy import Policy, read_policy
from lease_envs.runs.policy_adapters import columns_by_name

MOMENTS = 5
APART = 30
"""The largest differences that are listed lie at least this many steps apart."""


@dataclass(frozen=True, eq=False)
class Shadow:
    """What a policy would have done on some real logs. Printing it gives a summary.

    Attributes:
        logs: The logs.
        actions: [N, A]: its action at each step, given that the logged ones were applied before.
        familiarity: [N]: its `familiarity` at each step.
    """

    logs: Transitions
    actions: np.ndarray
    familiarity: np.ndarray

    def _moments(self) -> Iterator[tuple[str, ...]]:
        logs = self.logs
        gaps = abs(self.actions - logs.actions) / (logs.action_high - logs.action_low)
        for _ in range(MOMENTS):
            row, column = map(int, np.unravel_index(gaps.argmax(), gaps.shape))
            if not gaps[row, column]:
                return
            gaps[max(row - APART, 0) : row + APART] = 0
            values = (f"{each[row, column]:.4g}" for each in (logs.actions, self.actions))
            yield *map(str, logs.place(row)), logs.action_names[column], *values

    def __str__(self) -> str:
        gaps = abs(self.actions - self.logs.actions)
        rows = [
            (action.name, *(with_unit(f"{x:.3g}", action.unit) for x in (own.mean(), own.max())))
            for action, own in zip(self.logs.channels.actions, gaps.T, strict=True)
        ]
        lines = [
            *aligned([("ACTION", "MEAN DIFFERENCE", "LARGEST DIFFERENCE"), *rows]),
            "",
            *aligned([("EPISODE", "STEP", "ACTION", "LOGGED", "THE POLICY"), *self._moments()]),
            "",
            f"Its familiarity is below 0.5 at {np.mean(self.familiarity < 0.5):.2%} of the "
            f"{len(self.logs):,} steps.",
            "Each step starts from the logged state. So this shows how the policy differs, and not "
            "whether it is better.",
        ]
        return "\n".join(lines)


def shadow(
    name: str | Build,
    policy: Policy | str | PathLike[str],
    dataset: DatasetLike,
    read: ReadOptions | None = None,
) -> Shadow:
    """Replay real logs through a policy. No model takes part.

    Args:
        name: A build, or its name. The logs are read as its own were.
        policy: A policy, or a run's folder.
        dataset: The logs, in any form that `load_dataset` takes.
        read: How to read them, where that differs from the build's logs.

    Returns:
        The policy's actions beside the logged ones.

    Raises:
        LeaseError: If the logs cannot be read, or the policy has other channels.

    Examples:
        >>> shadow("tank", lease_envs.load_build("tank").guide, "tank.csv").actions.shape
        (3000, 1)
    """
    build = load_or_build(name)
    if isinstance(policy, str | PathLike):
        policy = read_policy(policy)
    if not isinstance(policy, Policy) or policy.channels.discrete != build.discrete:
        raise LeaseError("Shadow mode needs a run's folder or a Policy, with the build's actions.")
    logs = read_new_logs(build, dataset, read or ReadOptions())
    own = logs.channels
    readings = logs.readings[
        :, columns_by_name(policy.observation_names, own.reading_names, "observations")
    ]
    applied = logs.actions[:, columns_by_name(policy.action_names, own.action_names, "actions")]
    actions = np.zeros_like(applied)
    familiarity = np.ones(len(logs), np.float32)
    firsts = np.flatnonzero(logs.ages == 0)
    lasts = np.append(firsts[1:], len(logs)) - 1
    policy.reset()
    for age in range(logs.ages.max() + 1):
        rows = np.minimum(firsts + age, lasts)
        is_running = firsts + age <= lasts
        # Nothing is logged before a run's first step, so its own action stands in.
        before = None if build.discrete else applied[rows - bool(age)]
        chosen = policy(readings[rows], applied=before)
        chosen = one_hot(chosen, applied.shape[1]) if build.discrete else chosen
        actions[rows[is_running]] = chosen[is_running]
        if policy.coverage is not None:
            familiarity[rows[is_running]] = policy.familiarity(readings[rows])[is_running]
    policy.reset()
    order = columns_by_name(own.action_names, policy.action_names, "actions")
    return Shadow(logs, actions[:, order], familiarity)
