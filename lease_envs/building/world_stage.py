"""The part of a build that needs no labels: the dynamics and the termination rule."""

import contextlib
from dataclasses import asdict
from typing import Any

from lease_envs.building.recipe import Recipe
from lease_envs.errors import LeaseError
from lease_envs.files import fingerprint
from lease_envs.models.dynamics import Dynamics
from lease_envs.models.dynamics_training import fit_dynamics
from lease_envs.models.termination import Termination
from lease_envs.models.termination_training import fit_termination
from lease_envs.store.build import read_build
from lease_envs.store.folders import build_names


def obtain_dynamics(name: str, recipe: Recipe) -> tuple[Dynamics, dict[str, Any]]:
    """Train the dynamics, unless the store holds them.

    The build being replaced passes on its own if the data and their settings are unchanged.
    Another build does if the seed is the same too, when training would only repeat it.
    """
    settings = recipe.settings
    own = {key: value for key, value in asdict(settings).items() if key.startswith("dynamics_")}
    key = fingerprint(recipe.data.fingerprint, own)
    for other in sorted(build_names(), key=lambda other: other != name):
        with contextlib.suppress(LeaseError):  # An unreadable build has nothing to pass on.
            build = read_build(other)
            record = build.manifest["results"]["dynamics"]
            if record["key"] == key and (other == name or record["seed"] == settings.seed):
                return build.dynamics, record
    dynamics, record = fit_dynamics(recipe.data, settings, settings.stream("dynamics"))
    return dynamics, record | {"key": key, "seed": settings.seed}


def obtain_termination(
    recipe: Recipe, dynamics: Dynamics
) -> tuple[Termination | None, dict[str, Any]]:
    if recipe.task is not None:
        return None, {"rule": "task"}
    return fit_termination(recipe.data, dynamics, recipe.settings.stream("termination"))
