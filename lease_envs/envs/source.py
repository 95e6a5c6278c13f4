"""What the single and the vector env both take from a build."""

from typing import Any

import numpy as np

from lease_envs.envs.world import Outcome
from lease_envs.errors import LeaseError
from lease_envs.models.arrays import Array
from lease_envs.store.build import Build, open_build


def build_for_env(name: str, fingerprint: str | None, uncertainty_penalty: float) -> Build:
    if not 0 <= uncertainty_penalty <= 1e6:
        raise LeaseError(
            f"uncertainty_penalty is {uncertainty_penalty}. Pass a number from 0 to 1e6."
        )
    return open_build(name, fingerprint)


def check_actions(actions: Array, shape: tuple[int, ...]) -> None:
    if tuple(actions.shape) != shape:
        raise LeaseError(f"The action has shape {tuple(actions.shape)}. Pass shape {shape}.")
    # Looking at a tensor's values would make the host wait for the GPU.
    if isinstance(actions, np.ndarray) and not np.isfinite(actions).all():
        raise LeaseError("The action holds NaN or infinity. Check the policy that made it.")


def uncertainties(outcome: Outcome) -> dict[str, Any]:
    return {
        "dynamics_uncertainty": outcome.dynamics_uncertainty,
        "reward_uncertainty": outcome.reward_uncertainty,
    }
